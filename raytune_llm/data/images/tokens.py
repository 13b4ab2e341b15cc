"""How a list of token ids holds images.

    ids   12 7 <start> I I I I <end> 31 9       I is one `ImageToken`, four times

An image takes the stretch from the first to the last of the placeholders that the processor writes
for it. Each place there holds the same `ImageToken`: a negative number that is the image's key, and
that carries the image by reference. So a prompt stays one list. Prompts are equal only if their
images are, whatever compares or hashes ids tells images apart, and a placeholder that a model
samples is an ordinary token.

A list never holds a part of an image.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from raytune_llm.data.images.image import Image


class ImageToken(int):
    image: Image
    ids: tuple[int, ...]  # the vocabulary's, for the whole stretch

    def __new__(cls, image: Image, ids: Sequence[int]) -> "ImageToken":
        key = hashlib.blake2b(repr((image.digest, list(ids))).encode(), digest_size=8).digest()
        token = super().__new__(cls, -1 - int.from_bytes(key) // 2)
        token.image, token.ids = image, tuple(ids)
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.image, self.ids)

    def repeated(self) -> list[int]:
        """The image as it stands in a list of ids."""
        return [self] * len(self.ids)


class PlacedImage(NamedTuple):
    start: int
    token: ImageToken

    @property
    def stop(self) -> int:
        return self.start + len(self.token.ids)

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


def has_images(ids: Sequence[int]) -> bool:
    return min(ids, default=0) < 0


def images_in(ids: Sequence[int]) -> list[PlacedImage]:
    return list(_images_in(ids)) if has_images(ids) else []


def vocabulary_ids(ids: Sequence[int]) -> list[int]:
    """The ids that the model's processor gives, with placeholders for the images."""
    plain = list(ids)
    for placed in images_in(ids):
        plain[placed.start : placed.stop] = placed.token.ids
    return plain


def without_images(ids: Sequence[int]) -> list[int]:
    return [id for id in ids if id >= 0]


def text_with_images(ids: list[int], decode: Callable[[list[int]], str]) -> str:
    """For a reader: the text, with a short note in the place of each image."""
    pieces, start = [], 0
    for placed in images_in(ids):
        (width, height), count = placed.token.image.size, len(placed.token.ids)
        pieces += [
            decode(ids[start : placed.start]),
            f"<image: {width}x{height}, {count:,} tokens>",
        ]
        start = placed.stop
    return "".join(pieces) + decode(ids[start:])


def _images_in(ids: Sequence[int]) -> Iterator[PlacedImage]:
    stop = 0
    for at, id in enumerate(ids):
        if at >= stop and id < 0:
            if not (isinstance(id, ImageToken) and ids[at : at + len(id.ids)] == id.repeated()):
                raise ValueError(f"Token {at} is not the start of a whole image.")
            stop = at + len(id.ids)
            yield PlacedImage(at, id)
