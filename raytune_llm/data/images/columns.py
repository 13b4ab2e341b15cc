"""A row's images as Arrow columns.

Arrow holds plain numbers, so the row's `n`th distinct `ImageToken` is stored as the id -1 - n, and
an image of a message as its digest. These columns hold the rest, once for the row.
"""

from typing import Any

import pyarrow as pa

from raytune_llm.data.groups import Message
from raytune_llm.data.images.image import Image
from raytune_llm.data.images.tokens import ImageToken, images_in

_IMAGE = pa.struct({"digest": pa.string(), "size": pa.list_(pa.int32()), "location": pa.string()})
IMAGE_COLUMNS = {
    "images": pa.list_(_IMAGE),
    "image_bytes": pa.list_(pa.large_binary()),  # of each image that has no location
    "image_ids": pa.list_(pa.struct({"digest": pa.string(), "ids": pa.list_(pa.int32())})),
}


class ImageWriter:
    """Takes the images out of one row's ids and messages."""

    def __init__(self) -> None:
        self._images: dict[str, Image] = {}
        self._numbers: dict[ImageToken, int] = {}

    def ids(self, ids: list[int]) -> list[int]:
        if not (placed := images_in(ids)):
            return ids
        stored = list(ids)
        for each in placed:
            self._digest(each.token.image)
            number = self._numbers.setdefault(each.token, len(self._numbers))
            stored[each.start : each.stop] = [-1 - number] * len(each.token.ids)
        return stored

    def message(self, message: Message) -> Message:
        if "images" not in message:
            return message
        return message | {"images": list(map(self._digest, message["images"]))}

    def tokens(self) -> list[dict[str, Any]]:
        """What the stored ids stand for. It does not depend on where the files are."""
        return [{"digest": token.image.digest, "ids": token.ids} for token in self._numbers]

    def columns(self) -> dict[str, Any]:
        if not (images := self._images.values()):
            return {}
        return {
            "images": [
                {"digest": each.digest, "size": each.size, "location": _only(str, each.source)}
                for each in images
            ],
            "image_bytes": [_only(bytes, each.source) for each in images],
            "image_ids": self.tokens(),
        }

    def _digest(self, image: Image) -> str:
        return self._images.setdefault(image.digest, image).digest


class ImageReader:
    """Puts the images back into the ids and messages of one row of a table."""

    def __init__(self, table: pa.Table, index: int) -> None:
        images, contents, tokens = (table[name][index].as_py() or [] for name in IMAGE_COLUMNS)
        self._images = {
            each["digest"]: Image(each["digest"], tuple(each["size"]), each["location"] or content)
            for each, content in zip(images, contents, strict=True)
        }
        self._tokens = [ImageToken(self._images[each["digest"]], each["ids"]) for each in tokens]

    def ids(self, stored: list[int]) -> list[int]:
        if not self._tokens:
            return stored
        return [id if id >= 0 else self._tokens[-1 - id] for id in stored]

    def message(self, stored: Message) -> Message:
        if "images" not in stored:
            return stored
        return stored | {"images": [self._images[digest] for digest in stored["images"]]}


def _only(kind: type, source: str | bytes) -> Any:
    return source if isinstance(source, kind) else None
