"""The images of a conversation, on their way through a chat template.

    message     "<image>What is it?", with its `images`
    typed       [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    rendered    ...<start><pad><end>What is it?          the template writes the image token
    expanded    ...<start>TAG<pad><pad><end>What is it?  the processor's text, and which image
    ids         ... <start> I I <end> 31 9               see `data/images/tokens.py`

The text is tokenised with the expansions in it, as the processor does it, because tokens may merge
at their edges.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from raytune_llm.data.groups import Message
from raytune_llm.data.images.image import IMAGE_MARK, Image
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.tokens import ImageToken
from raytune_llm.errors import BadRow, UserError

_SECRET = str(uuid.uuid4().int)  # which no message holds
_TAG = re.compile(rf"{_SECRET}(\w+?){_SECRET}")

Render = Callable[[list[Message]], str]


def images_of(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images") or ()]


def refuse_images(messages: Iterable[Message], refusal: str | None) -> None:
    """`refusal` says why their reader cannot see images. It is None for one that can."""
    if refusal and images_of(messages):
        raise UserError(refusal)


def texts_of(message: Message) -> list[str]:
    """The texts around its images."""
    return message["content"].split(IMAGE_MARK) if message.get("images") else [message["content"]]


def render_with_images(
    messages: list[Message], render: Render, processor: ProcessorSource | None
) -> str:
    """The rendered text, with each image's tag and expansion."""
    if processor is None:
        raise BadRow("image for a text model", "the model takes no images; use one that does")
    if len(images_of(messages)) > 1 and not processor.treats_images_apart:
        detail = "the model's processor sizes each by the others, which is not supported; keep one"
        raise BadRow("several images", detail)
    typed, token = list(map(_typed, messages)), processor.image_token
    try:
        first, *pieces = render(typed).split(token)
    except BadRow:
        render(list(map(_as_text, messages)))  # raises, if the images are not the cause
        raise _left_out(messages, render, token) from None
    if len(pieces) != len(images_of(messages)):
        raise _left_out(messages, render, token)
    images = images_of(messages[index] for index in _written_order(typed, render))
    expanded = (
        _tag(image.digest) + processor.expansion(image.size) + piece
        for image, piece in zip(images, pieces, strict=True)
    )
    return first + "".join(expanded)


def untagged(text: str, images: Iterable[Image]) -> tuple[str, list[Image]]:
    """The text for the tokenizer, and the images that it shows, in their order."""
    if _SECRET not in text:
        return text, []
    given = {image.digest: image for image in images}
    if not given.keys() >= set(digests := _TAG.findall(text)):
        raise ValueError("A rendered text shows an image that was not given with it.")
    return without_tags(text), [given[digest] for digest in digests]


def without_tags(text: str) -> str:
    return _TAG.sub("", text)


def with_image_tokens(
    ids: list[int], tokens: Sequence[ImageToken], placeholder_id: int
) -> list[int]:
    """Puts each token in the place of its stretch of the vocabulary's ids."""
    if ids.count(placeholder_id) != sum(token.ids.count(placeholder_id) for token in tokens):
        raise BadRow("image placeholder in a text", "remove it, or make it a special token")
    ids, stop = list(ids), 0
    for token in tokens:
        start = ids.index(placeholder_id, stop)
        stop = start + len(token.ids)
        ids[start:stop] = token.repeated()
    return ids


def _tag(name: object) -> str:
    return f"{_SECRET}{name}{_SECRET}"


def _as_text(message: Message) -> Message:
    """The message without its images."""
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": " ".join(texts_of(message))} if message.get("images") else others


def _typed(message: Message) -> Message:
    if not message.get("images"):
        return _as_text(message)
    if message["role"] == "assistant":
        raise BadRow("image in an answer", "a model writes only text; move it to a user's turn")
    marks, count = len(texts_of(message)) - 1, len(message["images"])
    if marks != count:
        raise BadRow("images and marks differ", f"a turn has {count} and {marks} `{IMAGE_MARK}`")
    return _as_text(message) | {"content": list(_parts(texts_of(message)))}


def _parts(texts: list[str]) -> Iterator[dict[str, str]]:
    for index, text in enumerate(texts):
        if index:
            yield {"type": "image"}
        if text:
            yield {"type": "text", "text": text}


def _written_order(typed: list[Message], render: Render) -> list[int]:
    """The indices of the messages. Some templates sort tools' results by their calls."""
    shows = {n: each for n, each in enumerate(typed) if isinstance(each["content"], list)}
    if not any(a["role"] == b["role"] == "tool" for a, b in pairwise(shows.values())):
        return list(shows)
    tagged = {
        n: each | {"content": [*each["content"], {"type": "text", "text": _tag(n)}]}
        for n, each in shows.items()
    }
    text = render([tagged.get(n, each) for n, each in enumerate(typed)])
    order = list(map(int, _TAG.findall(text)))
    return order if sorted(order) == list(shows) else list(shows)


def _left_out(messages: list[Message], render: Render, token: str) -> BadRow:
    """Finds the turn whose images the template does not write."""

    def is_written(conversation: list[Message], index: int) -> bool:
        alone = [(_typed if n == index else _as_text)(each) for n, each in enumerate(conversation)]
        try:
            return render(alone).count(token) == len(conversation[index]["images"])
        except BadRow:
            return False

    image = images_of(messages)[0]
    if not is_written([{"role": "user", "content": f"{IMAGE_MARK}?", "images": [image]}], 0):
        detail = (
            "the chat template has no place for images; leave `template` out to use the model's "
            f"own, or give a .jinja file that writes {token} for each"
        )
        return BadRow("image left out by the template", detail)
    lost = (m for n, m in enumerate(messages) if m.get("images") and not is_written(messages, n))
    where = next((f"in that {message['role']} turn" for message in lost), "in those turns")
    detail = f"the chat template does not write an image {where}; move it to the last user turn"
    return BadRow("image left out by the template", detail)
