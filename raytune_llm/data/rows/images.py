"""Finding a row's images, and giving each to the message that shows it."""

from typing import Any

from raytune_llm.data.groups import Message
from raytune_llm.data.images.access import BARE_BASE64, ImageAccess
from raytune_llm.data.images.image import IMAGE_MARK, Image, check_bytes
from raytune_llm.data.rows.values import structure_of
from raytune_llm.errors import BadRow

MAX_IMAGES = 1000
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")

# Where an object holds its image: `datasets` and verl, transformers, OpenAI, Anthropic and
# LLaMA-Factory. `datasets` keeps the name of the original file beside its bytes.
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value")


def listed_images(value: Any, field: str) -> list[Any]:
    """The entries of a cell that holds one image or a list, which may be JSON text."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        value = structure_of(value, field)
    entries = value if isinstance(value, list | tuple) else [value]
    if len(entries) > MAX_IMAGES:
        raise BadRow("too many images", f"`{field}` has more than {MAX_IMAGES:,}; divide the row")
    return [entry for entry in entries if not _is_empty(entry)]


def looks_like_image(cell: Any) -> bool:
    """Whether a cell of any column starts with an image's path, data URI or bytes."""
    entry = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(entry, str):
        return entry.startswith("data:image/") or entry[-5:].lower().endswith(_SUFFIXES)
    return isinstance(entry, dict) and isinstance(entry.get("bytes"), dict)  # as `datasets` has it


def held_by(entry: Any) -> Any:
    """The path, URL or content in an entry or a typed part. None if it only marks a place."""
    while isinstance(entry, dict):
        key = next((key for key in _KEYS if not _is_empty(entry.get(key))), None)
        if key == "bytes" and isinstance(entry[key], int):  # a reader left them out
            check_bytes(entry[key])
        entry = entry[key] if key else None
    return entry


def load_image(entry: Any, field: str, access: ImageAccess) -> Image:
    try:
        return access.load(held_by(entry))
    except BadRow as error:
        raise BadRow(error.reason, f"`{field}`: {error.detail}") from None


def with_images(message: Message, images: list[Any], field: str) -> Message:
    """The message showing the images: at its marks, or at its start if it has none."""
    if not images:
        return message
    if message["role"] == "assistant":
        raise in_answer(field)
    content = message["content"]
    if not (marks := content.count(IMAGE_MARK)):
        content = IMAGE_MARK * len(images) + content
    elif marks != len(images):
        raise mismatch(field, len(images), marks)
    return message | {"content": content, "images": images}


def place_images(messages: list[Message], images: list[Image], field: str) -> list[Message]:
    """Gives a row's listed images to its turns, in order.

    They go to the typed parts that hold no image, which the reader has left as None. A row without
    such parts places them by marks, and one without marks at the start of the first user turn.
    """
    remaining = iter(images)
    if places := sum(each.get("images", []).count(None) for each in messages):
        if places != len(images):
            raise mismatch(field, len(images), places)
        return [
            each | {"images": [own or next(remaining) for own in each["images"]]}
            if "images" in each
            else each
            for each in messages
        ]
    shown = [image for each in messages for image in each.get("images", ())]
    if not images or images == shown:  # some datasets list the turns' own images again
        return messages
    counts = [0 if "images" in each else each["content"].count(IMAGE_MARK) for each in messages]
    if not (any(counts) or shown):
        counts[[each["role"] for each in messages].index("user")] = len(images)
    asked = [n * (each["role"] != "assistant") for n, each in zip(counts, messages, strict=True)]
    if sum(asked) != len(images):
        is_answered = sum(counts) == len(images)
        raise in_answer(field) if is_answered else mismatch(field, len(images), sum(asked))
    return [
        with_images(each, [next(remaining) for _ in range(count)], field)
        for count, each in zip(asked, messages, strict=True)
    ]


def without_inline_images(value: Any) -> Any:
    """A copy of a JSON value in which each data URI ends at its comma, and bare base64 is cut."""
    if isinstance(value, dict):
        return {key: without_inline_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_inline_images, value))
    if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:200]:
        return value.partition(",")[0] + ",..."
    if isinstance(value, str) and (start := BARE_BASE64.match(value)):
        return f"{start[1]}..."
    return value


def mismatch(field: str, images: int, marks: int) -> BadRow:
    return BadRow(
        "images and marks differ",
        f"`{field}` has {images} image{'s' * (images != 1)} for {marks} {IMAGE_MARK} "
        f"mark{'s' * (marks != 1)} or image part{'s' * (marks != 1)}; give one for each",
    )


def in_answer(field: str) -> BadRow:
    return BadRow(
        "image in an answer",
        f"`{field}` puts an image in an assistant turn; a model only reads images, so move it",
    )


def _is_empty(entry: Any) -> bool:
    values = entry.values() if isinstance(entry, dict) else [entry]
    return all(not each.strip() if isinstance(each, str) else each is None for each in values)
