"""A conversation's images as users' functions and logs get them. Messages there hold only text."""

import base64
import io
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from raytune_llm.data.groups import Message
from raytune_llm.data.images.image import Image
from raytune_llm.errors import UserError

_THUMBNAIL = (224, 224)


def text_only(messages: Sequence[Message]) -> list[Message]:
    """Each image leaves its mark in the content."""
    return [{key: value for key, value in each.items() if key != "images"} for each in messages]


def with_image_names(messages: Sequence[Message]) -> list[Message]:
    """For a log: each image as its size and the start of its digest."""
    return [
        each | {"images": list(map(_name, each["images"]))} if "images" in each else each
        for each in messages
    ]


def thumbnails(messages: Sequence[Message], without: Container[str]) -> dict[str, str]:
    """For a log: a small JPEG of each image, in base64, by the name that the messages give it."""
    images = {_name(image): image for each in messages for image in each.get("images", ())}
    found = {}
    for name, image in images.items():
        if name not in without:
            with suppress(UserError):  # a file that has gone since it was trained on
                picture = image.open()
                picture.thumbnail(_THUMBNAIL)
                picture.save(file := io.BytesIO(), "JPEG")
                found[name] = base64.b64encode(file.getvalue()).decode()
    return found


def _name(image: Image) -> str:
    return f"{image.size[0]}x{image.size[1]} {image.digest[:8]}"


class Pictures(Sequence[Any]):
    """For each completion, a list of PIL images. An image is decoded when it is first read."""

    def __init__(self, images: Sequence[Sequence[Image]]) -> None:
        self._images, self._decoded = images, cache(Image.open)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int | slice) -> list[Any]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        # A copy, since a function may draw on one completion's image.
        return [self._decoded(image).copy() for image in self._images[index]]


def as_data_uri(value: Any) -> str:
    """`json.dumps`'s `default` for a scheduler's reply, which may hold PIL images and files."""
    import PIL.Image

    from raytune_llm.data.images.access import as_png

    if isinstance(value, PIL.Image.Image):
        value = as_png(value)
    if not isinstance(value, bytes):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return f"data:image/*;base64,{base64.b64encode(value).decode()}"
