"""`raytune-llm chat`: a conversation in the terminal."""

import importlib
import logging
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace

from raytune_llm.chat import ChatModel
from raytune_llm.config.serve import ServeConfig
from raytune_llm.console import printable, shows_colour
from raytune_llm.data.groups import Message
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.errors import BadRow, UserError

log = logging.getLogger(__name__)

_ATTACH = "/image"


class _Terminal(ChatModel):
    def __init__(self, config: ServeConfig) -> None:
        self._start(config)
        if not self._processors:
            raise UserError("A reward model cannot write text. Give a language model.")
        self.image_refusal = next(iter(self._processors.values())).image_refusal

    def answer(self, messages: list[Message]) -> Message:
        """Prints the response as it is generated. Ctrl-C stops it, and keeps the text so far."""
        content, is_thinking = "", False
        dim = "\x1b[2m{}\x1b[0m" if shows_colour() else "{}"
        print("Assistant: ", end="", flush=True)
        try:
            for reply in self._replies(messages, None, None, {}):
                if thought := _printable(reply.reasoning):
                    print(dim.format(thought), end="", flush=True)
                    is_thinking = True
                if reply.content:
                    print("\n\n" * is_thinking + _printable(reply.content), end="", flush=True)
                    content, is_thinking = content + reply.content, False
        except KeyboardInterrupt:
            pass
        finally:
            print()
        return {"role": "assistant", "content": content}


def converse(config: ServeConfig) -> None:
    model = _Terminal(config)
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its arrow keys
    print("`clear` forgets the conversation, `exit` ends it, and Ctrl-C cuts an answer short.")
    if not model.image_refusal:
        print(f"`{_ATTACH} PATH` attaches a picture to your next message.")
    messages: list[Message] = []
    images: list[Image] = []
    while (line := _question()) != "exit":
        if line == "clear":
            messages, images = [], []
            print("The conversation is forgotten.")
        elif line.partition(" ")[0] == _ATTACH:
            images += _attached(line.removeprefix(_ATTACH).strip(), model.image_refusal)
        elif line:
            asked, images = [*messages, {"role": "user", "content": line, "images": images}], []
            try:
                messages = [*asked, model.answer(asked)]
            except UserError as error:
                log.warning("%s That message is left out; `clear` starts anew.", error)


def _attached(name: str, refusal: str | None) -> list[Image]:
    """The image in that file, or none and a warning."""
    with suppress(ValueError):  # a terminal quotes the name of a file that is dropped on it
        (name,) = shlex.split(name)
    try:
        if refusal:
            raise UserError(refusal)
        if not os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113
            raise UserError(f"There is no file `{name}`.")
        image = ImageAccess.local().load(path)
    except (BadRow, UserError) as error:
        log.warning("Nothing is attached. %s", getattr(error, "detail", error))
        return []
    print(f"Attached, with {image.size[0]} x {image.size[1]} pixels.")
    return [replace(image, source=image.read())]  # the conversation may outlast the file


def _question() -> str:
    try:
        return input("\nUser: ").strip()
    except EOFError:
        print()
        return "exit"


def _printable(text: str) -> str:
    """Escapes control characters, and any that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
