"""Which served models see images, and the limits on the images of a client's request."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.errors import UserError
from raytune_llm.generation.lora import changes_towers
from raytune_llm.models.source import ModelSource
from raytune_llm.openai_api.limits import on_thread

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_IMAGES = 128
# A small file can take a gigabyte and seconds to decode and measure.
_IMAGE_THREADS = ThreadPoolExecutor(4, "images")


async def read_request(read: Callable[[ImageAccess], T], refusal: str | None, max_pixels: int) -> T:
    """Runs `read` in a thread. Requests with images share a few, so text never queues behind them.

    With a `refusal`, no image is decoded.
    """
    try:
        return await on_thread(read, _NoImages())
    except _HasImages:
        if refusal:
            raise UserError(refusal) from None
    access = _RequestImages(max_pixels=max_pixels)
    return await asyncio.wrap_future(_IMAGE_THREADS.submit(copy_context().run, read, access))


class _HasImages(Exception):
    pass


class _NoImages(ImageAccess):
    def load(self, given: Any) -> Image:
        raise _HasImages


@dataclass(frozen=True, kw_only=True)
class _RequestImages(ImageAccess):
    """For one request. It opens no path, fetches no URL, and stops decoding at the limits."""

    max_pixels: int
    _pixels: list[int] = field(default_factory=list)

    def load(self, given: Any) -> Image:
        if len(self._pixels) == MAX_IMAGES:
            raise UserError(f"A request may have {MAX_IMAGES} images at most.")
        image = super().load(given)
        self._pixels.append(image.size[0] * image.size[1])
        if sum(self._pixels) > self.max_pixels:
            raise UserError(
                f"A request's images may have {self.max_pixels:,} pixels in all. Scale them down."
            )
        return image


def with_towers(source: ModelSource, sampler: SamplerSettings | None = None) -> ModelSource:
    """The model with its vision tower, if it can use one. A reward model has no `sampler`."""
    refusal = image_refusal(source, sampler)
    if refusal and source.tokenizer.processor:
        log.warning("%s: %s", source.name, refusal)
    return replace(source, uses_towers=refusal is None)


def image_refusal(source: ModelSource, sampler: SamplerSettings | None = None) -> str | None:
    """The error for an image, in words for a client. None if the model can see it."""
    start = f"The {'reward model' if source.labels else 'model'} takes only text"
    if (processor := source.tokenizer.processor) is None:
        return f"{start}: it has no vision tower."
    if sampler and sampler.infer_backend == "vllm":
        return f"{start} under vLLM. For images, leave `infer_backend` out."
    try:
        processor.load()
    except UserError as error:  # a client is not told the model's folder
        return f"{start}. {str(error).replace(str(processor.repo), 'this model')}"
    return None


def adapters_image_refusal(source: ModelSource, base: ModelSource) -> str | None:
    """The same for adapters on a shared base, all of which get the features of its one tower."""
    own, shared = source.tokenizer.processor, base.tokenizer.processor
    assert own and shared
    start = "The adapter takes only text on a shared base"
    if any(changes_towers(source, adapter) for adapter in source.adapters):
        return (
            f"{start}, because it changes the vision tower or the projector. For images, serve it "
            "by itself, without `adapters` and `adapter_dir`."
        )
    if own.load().image_processor.to_dict() != shared.load().image_processor.to_dict():
        return (
            f"{start}, because it was trained on images of other sizes. Serve it by itself, or set "
            "`image_max_pixels` and the other image options as it was trained."
        )
    return None
