"""Writing a grammar in llguidance's dialect of Lark, for one tokenizer.

Its lexer is greedy and never backs up. So free text and the marker that ends it are one terminal.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from raytune_llm.errors import UserError

MAX_SCHEMA_BYTES = 2**17
ANY_TEXT = "/(?s:.*)/"
_MAX_GRAMMAR_LENGTH = 2**20

# One optional space after each separator. With free white space, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_WORD = re.compile(r"<[^<>\s]*>|\w+|\S")


class Markers:
    """The added tokens that llguidance matches by id, and never as a part of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids = {
            token.content: id
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Texts at even places, and the tokens between them."""
        return self._pattern.split(text)


class Lark:
    """Its methods return expressions, which are joined with spaces. "" matches the empty text."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._length = 0

    def grammar(self, start: str) -> str:
        """Raises UserError if llguidance cannot enforce all of it."""
        text = "\n".join(["%llguidance {}", f"start: {start}", *self._lines])
        if fault := _fault_in(text):
            raise UserError(f"The constraint cannot be enforced: {fault}")
        return text

    def reserve(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > _MAX_GRAMMAR_LENGTH:
            raise UserError("The constraint is too large. Use smaller schemas, or fewer.")
        self._lines.append(f"{name}: {body.strip() or literal('')}")

    def rule(self, body: str, kind: str = "rule") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.reserve(kind)
            self.define(self._names[kind, body], body)
        return self._names[kind, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(each.strip() or literal("") for each in choices))

    def optional(self, body: str) -> str:
        return f"({body})?" if body.strip() else ""

    def json(self, schema: Any) -> str:
        return self.rule(_json_rule(schema))

    def marker(self, text: str) -> str:
        """A template's own text, with its tokens."""
        return " ".join(
            f"<[{self._markers.ids[part]}]>" if place % 2 else literal(part)
            for place, part in enumerate(self._markers.split(text))
            if part
        )

    def until(self, text: str, end: str) -> str:
        """What the terminal expression `text` matches, and then the marker `end`."""
        first = self._markers.split(end)[0]
        head = self.terminal(f"({text}) {literal(first)}" if first else text)
        return f"{head} {self.marker(end.removeprefix(first))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """As in JSON Schema, a digit or a word character is one of ASCII."""
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise UserError("A regex cannot end with a lone backslash. Write two for one.")
    return f"/{regex_to_lark(pattern, 'dw')}/"


def text_without(marker: str, then: str = "") -> str:
    """Any text in which the marker is not spelled out, whatever its spacing, before `then`."""
    words = (re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", word) for word in _WORD.findall(marker))
    spelled = r"[ \n]*".join(words) + then
    return f"{ANY_TEXT} & ~{regex(f'(?s:.*){spelled}(?s:.*)')}"


def check_schema(schema: Any, where: str) -> None:
    """Raises UserError if it is not valid, is too large, or has a keyword that is not enforced."""
    try:
        size = len(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise UserError(f"The schema of {where} is not JSON.") from None
    if not isinstance(schema, dict):
        raise UserError(f"The schema of {where} must be a JSON object.")
    if size > MAX_SCHEMA_BYTES:
        raise UserError(f"The schema of {where} may have {MAX_SCHEMA_BYTES:,} bytes at most.")
    if fault := _fault_in(f"start: {_json_rule(schema)}"):
        raise UserError(f"The schema of {where} cannot be enforced: {fault}")


def _json_rule(schema: Any) -> str:
    """It overrides the schema's own `x-guidance`, which could switch keywords off."""
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}, ensure_ascii=False)


@lru_cache(256)
def _fault_in(grammar: str) -> str:
    """llguidance's message, without its place in a grammar that the user has never seen."""
    from llguidance import LLMatcher

    is_invalid, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not is_invalid:
        return ""
    message = re.split(r"\n +\d+ \| ", messages[0])[0]
    message = re.sub(r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = re.sub(r"\. Enable 'coerce_one_of'.*", " unless they exclude each other", message)
    return " ".join(message.split())[:300]
