"""An image by reference, and decoding it."""

import hashlib
import io
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raytune_llm.errors import BadRow, UserError, first_line
from raytune_llm.storage.copies import DriverNode
from raytune_llm.storage.location import Location

if TYPE_CHECKING:
    import PIL.Image

# In a message that has an `images` list, this stands where each of them is shown. In any other
# message it is text.
IMAGE_MARK = "<image>"

MAX_PIXELS = 80_000_000
MAX_BYTES = 50_000_000
# Pillow knows many more, and gives some of them, such as EPS, to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


@dataclass(frozen=True)
class Image:
    """Two are equal if their files have the same bytes, wherever those are."""

    digest: str  # of the file
    size: tuple[int, int]  # its width and height, as it is shown
    source: str | bytes = field(compare=False, repr=False)  # a path or a URI, or the file itself

    @classmethod
    def of(cls, content: bytes, location: str | None = None) -> "Image":
        """Checks a file by decoding it. With its `location`, the content is not kept."""
        check_bytes(len(content))
        return cls(digest_of(content), _decode(content).size, location or content)

    def read(self) -> bytes:
        """The file that was checked. A node that lacks it gets it from the driver's node."""
        if isinstance(self.source, bytes):
            return self.source
        content = _read_unchanged(self.source, self.digest)
        if content is None and DriverNode.call:
            content = DriverNode.call(_read_unchanged, self.source, self.digest)
        if content is None:
            raise UserError(
                f"The image {self.source} has changed or gone since its row was read. Put it back, "
                "or start again with the images as they are now."
            )
        return content

    def open(self) -> "PIL.Image.Image":
        return _decode(self.read())


def digest_of(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise BadRow("image too large", f"it has more than {MAX_BYTES:,} bytes; scale it down")


def check_pixels(picture: "PIL.Image.Image") -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_many_pixels()


def _too_many_pixels() -> BadRow:
    return BadRow("image too large", f"it has more than {MAX_PIXELS:,} pixels; scale it down")


def _read_unchanged(name: str, digest: str) -> bytes | None:
    file = Location(name)
    content = file.read() if 0 < (file.size or 0) <= MAX_BYTES else b""
    return content if digest_of(content) == digest else None


def _decode(content: bytes) -> "PIL.Image.Image":
    """As transformers' `load_image` does: upright, in RGB, and with the alpha channel left out."""
    from PIL import Image, ImageOps

    try:
        # Pillow's own limit for that warning is above ours.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(content), formats=FORMATS)  # it reads only the header
        check_pixels(picture)
        ImageOps.exif_transpose(picture, in_place=True)
        return picture.convert("RGB")
    except (BadRow, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except Image.UnidentifiedImageError:
        raise BadRow("broken image", f"it is none of {', '.join(FORMATS)}; replace it") from None
    except Exception as error:  # the decoders raise many kinds, with no common base
        raise BadRow("broken image", f"{first_line(error):.100}; replace it") from None
