"""The images that a user attaches to a message in the Chat tab.

The browser sends each as a data URI. Gradio's own upload would leave the file on this machine's
disk, and its file components fetch a URL that a client names.
"""

import io
from typing import NamedTuple

from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.errors import BadRow, UserError

MAX_ATTACHMENTS = 8
_THUMBNAIL = (160, 160)

# It runs before the button's function, and replaces the first argument. "" stands for no file.
PICK_FILE = """(_, attached) => new Promise((resolve) => {
    const input = Object.assign(document.createElement("input"), {type: "file", accept: "image/*"});
    const reader = new FileReader();
    reader.onloadend = () => resolve([reader.result ?? "", attached]);
    input.onchange = () => reader.readAsDataURL(input.files[0]);
    input.oncancel = () => resolve(["", attached]);
    input.click();
})"""


class Attachment(NamedTuple):
    image: Image
    thumbnail: bytes  # a JPEG of our own, so the page never gets the user's file back


def with_another(attached: list[Attachment], uri: str) -> list[Attachment]:
    if len(attached) >= MAX_ATTACHMENTS:
        raise UserError(f"A message takes {MAX_ATTACHMENTS} images at most.")
    try:
        image = ImageAccess().load(uri)
    except BadRow as error:
        raise UserError(f"Cannot attach that file ({error.reason}): {error.detail}.") from None
    picture = image.open()
    picture.thumbnail(_THUMBNAIL)
    picture.save(file := io.BytesIO(), "JPEG")
    return [*attached, Attachment(image, file.getvalue())]
