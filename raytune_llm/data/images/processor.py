"""A checkpoint's own processor, which turns an image into placeholder tokens and pixels."""

import json
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from raytune_llm.data.images.processor_classes import processor_loader
from raytune_llm.data.images.processor_files import stored_settings
from raytune_llm.errors import BadRow, UserError, first_line
from raytune_llm.hub.repo import Repo

if TYPE_CHECKING:
    import PIL.Image

# An expansion does not depend on the pixels' values. 0 is PIL's nearest-neighbour resampling.
_CHEAPLY: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "resample": 0}


@dataclass(frozen=True)
class ProcessorSource:
    """It is picklable, and loads nothing until an image comes. Equal ones give equal pixels."""

    repo: Repo
    placeholder_id: int  # the token whose embedding an image's feature replaces
    trust_remote_code: bool = False
    settings: str = ""  # the image processor's, as JSON, in place of those in `repo`

    def load(self) -> Any:
        return _load(self)

    @property
    def image_token(self) -> str:
        """What a chat template writes for an image."""
        return str(self.load().image_token)

    def expansion(self, size: tuple[int, int]) -> str:
        """The text that replaces `image_token`, for an image of that width and height."""
        return _expansion(self, size)

    @property
    def treats_images_apart(self) -> bool:
        """Whether an image's tokens are the same beside another. LLaVA-OneVision's are not."""
        return _treats_images_apart(self)

    def model_inputs(self, picture: "PIL.Image.Image", text: str = "{}") -> dict[str, Any]:
        """The tensors for the model's own forward pass on one row: a text, with the image at {}."""
        return dict(_process(self, picture, text, return_tensors="pt"))


def _process(
    source: ProcessorSource, picture: "PIL.Image.Image", text: str = "{}", **kwargs: Any
) -> Any:
    text = text.format(source.image_token)
    return source.load()(images=[[picture]], text=[text], add_special_tokens=False, **kwargs)


@lru_cache(maxsize=16_384)
def _expansion(source: ProcessorSource, size: tuple[int, int]) -> str:
    import PIL.Image

    processor, blank = source.load(), PIL.Image.new("RGB", size)
    try:
        inputs = _process(source, blank, return_text_replacement_offsets=True, **_CHEAPLY)
    except ValueError as error:  # such as Qwen's, for an aspect ratio over 200
        detail = f"for {size[0]} x {size[1]} pixels, it says: {first_line(error)}"
        raise BadRow("image refused by the processor", detail) from None
    if offsets := inputs.get("text_replacement_offsets"):
        return sys.intern(offsets[0][0]["replacement"])  # many sizes have one long text
    return sys.intern(processor.tokenizer.decode(inputs["input_ids"][0]))


@cache
def _treats_images_apart(source: ProcessorSource) -> bool:
    import PIL.Image

    def placeholders(*sizes: tuple[int, int]) -> int:
        pictures = [PIL.Image.new("RGB", size) for size in sizes]
        text = source.image_token * len(sizes)
        inputs = source.load()(images=[pictures], text=[text], **_CHEAPLY)
        return list(inputs["input_ids"][0]).count(source.placeholder_id)

    wide, small = (1024, 512), (224, 224)
    return placeholders(wide, small) == placeholders(wide) + placeholders(small)


@cache
def _load(source: ProcessorSource) -> Any:
    import transformers

    repo = source.repo
    location, options = repo.location(), repo.options
    options["trust_remote_code"] = source.trust_remote_code
    if not stored_settings(repo):
        raise UserError(
            f"{repo} has no processor files, so it takes only text. Copy the original model's "
            "processor_config.json and preprocessor_config.json there."
        )
    try:
        # torchvision resizes a little differently, and need not be on every node.
        images = transformers.AutoImageProcessor.from_pretrained(location, backend="pil", **options)
        if source.settings:
            images = type(images).from_dict(json.loads(source.settings))
        loader = processor_loader(repo)
        processor = loader.from_pretrained(location, image_processor=images, **options)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"Cannot load the processor of {repo}. {_advice(error)}") from None
    if not getattr(processor, "image_token", None):
        raise UserError(f"The processor of {repo} has no token for an image, so it takes none.")
    return processor


def _advice(error: Exception) -> str:
    if "torchvision" in str(error).lower():
        return "It needs torchvision. Run `pip install torchvision` on every node."
    if "trust_remote_code" in str(error):
        return "It comes with Python code. If you trust its authors, set `trust_remote_code`."
    return first_line(error)
