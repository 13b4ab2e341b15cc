"""An image by reference, and decoding it."""

import hashlib
import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raytune_llm.storage.location import Location

if TYPE_CHECKING:
    import PIL.Image

# In a message that has an `images` list, this stands where each of them is shown. In any other
# message it is text.
IMAGE_MARK = "<image>"


@dataclass(frozen=True)
class Image:
    """Two are equal if their files have the same bytes, wherever those are."""

    digest: str  # of the file
    size: tuple[int, int]  # its width and height, as it is shown
    source: str | bytes = field(compare=False, repr=False)  # a path or a URI, or the file itself

    @classmethod
    def of(cls, content: bytes, location: str | None = None) -> "Image":
        """Checks a file by decoding it. With its `location`, the content is not kept."""
        return cls(_digest(content), _decode(content).size, location or content)

    def read(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else Location(self.source).read()

    def open(self) -> "PIL.Image.Image":
        return _decode(self.read())


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _decode(content: bytes) -> "PIL.Image.Image":
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
