"""Loading a processor without torchvision, which some want only for what we never use."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import transformers

from raytune_llm.data.images.processor_files import stored_class
from raytune_llm.hub.repo import Repo


def processor_loader(repo: Repo) -> Any:
    """The class whose `from_pretrained` loads the checkpoint's processor."""
    if find_spec("torchvision"):
        return transformers.AutoProcessor
    if (name := stored_class(repo)) == "PixtralProcessor":
        return _pixtral()
    own = getattr(transformers, name, None)
    if own is None or "video_processor" not in own.get_attributes():
        return transformers.AutoProcessor
    return _without_video(own)


def _without_video(own: Any) -> Any:
    """Each real video processor needs torchvision, and so does the check of its class."""
    from transformers.video_processing_utils import VideoProcessorMixin

    class ImagesOnly(own):
        @classmethod
        def from_pretrained(cls, location: str, **kwargs: Any) -> Any:
            unused = VideoProcessorMixin()
            return super().from_pretrained(location, video_processor=unused, **kwargs)

        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            if argument_name != "video_processor":
                super().check_argument_for_proper_class(argument_name, argument)

    return ImagesOnly


def _pixtral() -> Any:
    """Its module imports one function from the torchvision backend, which the PIL backend has too.

    This can go when transformers imports it from there.
    """
    package = "transformers.models.pixtral"
    backend = f"{package}.image_processing_pixtral"
    sys.modules[backend] = import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[backend]
