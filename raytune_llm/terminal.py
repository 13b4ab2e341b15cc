"""`raytune-llm chat`: a conversation in the terminal."""

import importlib
import logging
import sys
from contextlib import suppress

from raytune_llm.chat import ChatModel
from raytune_llm.config.serve import ServeConfig
from raytune_llm.console import printable, shows_colour
from raytune_llm.data.groups import Message
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)


class _Terminal(ChatModel):
    def __init__(self, config: ServeConfig) -> None:
        self._start(config)
        if not self._processors:
            raise UserError("A reward model cannot write text. Give a language model.")

    def answer(self, messages: list[Message]) -> Message:
        """Prints the response as it is generated. Ctrl-C stops it, and keeps the text so far."""
        content, is_thinking = "", False
        dim = "\x1b[2m{}\x1b[0m" if shows_colour() else "{}"
        print("Assistant: ", end="", flush=True)
        try:
            for reply in self._replies(messages, None, {}):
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
    messages: list[Message] = []
    while (line := _question()) != "exit":
        if line == "clear":
            messages.clear()
            print("The conversation is forgotten.")
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, model.answer(asked)]
            except UserError as error:
                log.warning("%s That message is left out; `clear` starts anew.", error)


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
