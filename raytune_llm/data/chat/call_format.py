"""The grammar of a chat template's tool calls, inferred from a few that it wrote.

    head  arguments  (joint  arguments)*  tail

The function's name may be anywhere in the head, joint and tail. The arguments are one object, or
pairs of a key and a value. transformers' own content parsers do not serve here: they cannot read
all that templates write, such as Python's `None`, and they skip a malformed pair without an error.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import regex

from raytune_llm.data.chat.literals import read_literal, with_type

ParsedCall = tuple[str, dict[str, Any]]  # the name and the arguments
Pattern = regex.Pattern[str]

# Every repeat in a marker is bounded, so a stream never holds back, or scans again, more than that.
SPACE = r"\s{0,32}+"
NAME = r"[\w$@-][\w$@.:/ -]{0,127}?(?![\w.-])"
_KEY = r"[^\s<>/][^\n<>]{0,127}?"
_NEVER = "(?!)"
_QUOTE_IN_STRING = '\\"'

# Words that no template has in its own text.
CALL_ID = "Jackdaw00"
_TEXTS = ("civet", {"gecko": "Vole", "heron": "Wr\\en"})
_NUMBERS = ("civet", {"gecko": 7001, "heron": 7002})
_SECOND = ("dugong", {"ibis": "Yak"})
_AROUND_ARGUMENTS = regex.compile(
    r"(?s)(.*?)gecko(.*?)(?:Vole|7001)(.*?)heron.*?(?:Wr\\+en|7002)(.*)"
)

TAG = regex.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_PIECE = regex.compile(rf"{TAG.pattern}|</|\w+|\S")
_ID_WITH_LABEL = regex.compile(rf'(,\s*"\w+":\s*"{CALL_ID}"|\[[A-Z_]+\]{CALL_ID})')
_VARIABLES = {
    "civet": f"(?P<name>{NAME})",
    "dugong": f"(?P<next>{NAME})",
    "gecko": f"(?P<closed>{_KEY})",
    CALL_ID: r"[\w.:-]{0,64}",
    "arguments": "(?:arguments|parameters)",
    "parameters": "(?:arguments|parameters)",
}
_VARIABLE = regex.compile("|".join(_VARIABLES) + r"|^\d+$")  # a number counts the calls


def loosely(marker: str) -> str:
    """A regular expression for the marker, in which white space is optional."""
    return SPACE.join(map(regex.escape, _PIECE.findall(marker)))


def shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too, in whole tags and words, whatever the spacing."""
    end = 0
    for ours, theirs in zip(_PIECE.finditer(text), _PIECE.findall(other), strict=False):
        if ours[0] != theirs:
            break
        end = ours.end()
    return text[:end]


@dataclass(frozen=True)
class _Object:
    """Arguments in braces: JSON, Python's `repr`, or with bare keys and a quote of their own."""

    quote: str

    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        if self.quote == '"':
            return json.JSONDecoder(strict=False).raw_decode(text, at)
        if self.quote == _QUOTE_IN_STRING:  # the JSON is itself in a JSON string
            inner, end = json.JSONDecoder().raw_decode(text, at)
            return json.loads(inner), end
        return read_literal(text, at, raw_quote=self.quote * (self.quote != "'"))


@dataclass(frozen=True)
class _Pairs:
    """Arguments one by one: between tags, or as Python's keywords."""

    first_key: Pattern  # up to the value; its group `raw` is set before a text without escapes
    next_key: Pattern
    after_raw: Pattern  # its group `follows` is set if the call can go on from there
    after_literal: Pattern
    padding: str  # the white space that follows a raw text
    is_untyped: bool  # all values are written as raw text

    def read(self, text: str, at: int, schema: Any) -> tuple[Any, int]:
        arguments, key = {}, self.first_key
        while found := key.match(text, at):
            if found["raw"] is None:
                value, at = read_literal(text, found.end())
                end = _required(self.after_literal.match(text, at))
            else:
                end = self._end_of_raw(text, found.end(), found["key"], schema)
                value = text[found.end() : end.start()].removesuffix(self.padding)
                value = with_type(value, schema, found["key"]) if self.is_untyped else value
            arguments[found["key"]], key, at = value, self.next_key, end.end()
        return arguments, at

    def _end_of_raw(self, text: str, start: int, key: str, schema: Any) -> regex.Match[str]:
        """The text may hold the mark that ends it, as `'open('f', mode='r')'` does.

        Once it has held one, a key that the tool does not take is more likely to be text as well.
        """
        keys = schema.get("properties") if isinstance(schema, dict) else None
        for number, end in enumerate(self.after_raw.finditer(text, start)):
            is_text = number and end["key"] and isinstance(keys, dict) and end["key"] not in keys
            if (
                end["follows"] is not None
                and not is_text
                and set(_captured(end, "closed")) <= {key}
            ):
                return end
        raise ValueError("a value has no end")


class PairLayout(NamedTuple):
    """The texts around the keys and values of arguments that are written one by one."""

    first: str  # before the first key
    separator: str  # before any other
    before_text: str
    after_text: str
    before_literal: str
    after_literal: str
    has_escapes: bool
    instead: str  # what a call without arguments has in their place


@dataclass(frozen=True)
class CallLayout:
    """The exact texts that the template writes, from which a call can be written and not read."""

    NAME: ClassVar = _TEXTS[0]  # stands for the function's name
    NEXT: ClassVar = _SECOND[0]  # in `joint`, for that of the next call

    head: str
    joint: str  # empty if a turn has one call
    tail: str
    pairs: PairLayout | None  # without it, the arguments are an object
    raw_quote: str  # that object's, if it has bare keys and is not JSON
    sorts_keys: bool
    writes_repr: bool  # a list or an object may be written as Python does
    other_heads: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallFormat:
    head: Pattern
    arguments: _Object | _Pairs
    joint: Pattern
    tail: Pattern
    layout: CallLayout | None  # None if the arguments are JSON inside a JSON string

    @property
    def opening(self) -> str:
        """A regular expression for the start of the first call."""
        return self.head.pattern

    def read(self, text: str, schemas: Mapping[str, Any]) -> tuple[list[ParsedCall], list[str]]:
        """The calls, and the texts around them. Raises ValueError if one is malformed."""
        calls, texts, at = [], [], 0
        while found := self.head.search(text, at):
            texts.append(text[at : found.start()])
            names = _captured(found, "name")
            while found.re is not self.tail:
                schema = schemas.get(names[0]) if names else None
                arguments, at = self.arguments.read(text, found.end(), schema)
                found = _required(self.joint.match(text, at) or self.tail.match(text, at))
                (name,) = {*names, *_captured(found, "name")}  # some formats write it twice
                calls.append((name, arguments))
                names, at = _captured(found, "next"), found.end()
        return calls, [*texts, text[at:]]


class CallStart(NamedTuple):
    """The text that forces a call. It ends where the model has something to choose."""

    before_name: str
    named: str  # with a placeholder for the name

    def text(self, name: str | None) -> str:
        return self.before_name if name is None else self.named.replace(_TEXTS[0], name)


Writer = Callable[[Sequence[ParsedCall]], str]  # gives "" for calls that the template refuses


def find_call_start(write: Writer) -> CallStart | None:
    one, empty = write([_TEXTS]), write([(_TEXTS[0], {})])
    if _TEXTS[0] not in one:
        return None
    before_key = one.partition("gecko")[0]
    head = shared_start(before_key, empty).removesuffix("{")
    head += _leading_space(before_key[len(head) :])
    head = _ID_WITH_LABEL.split(head)[0].partition(CALL_ID)[0].rstrip(" ")
    return CallStart(head.partition(_TEXTS[0])[0], head)


def find_call_format(write: Writer, after: str | None = None) -> CallFormat | None:
    """None unless the format reads the template's own calls back.

    `after` ends a message, if a turn has several. A call without an opening tag must start one.
    """
    with suppress(ValueError):
        found = _inferred(write, after)
        if all(found.read(write(some), {})[0] == some for some in ([_NUMBERS], [_TEXTS])):
            return found
    return None


class _Written(NamedTuple):
    """The texts around the two keys and values of a call. A key that is repeated reads `gecko`."""

    head: str
    before_value: str
    between: str
    tail: str

    @classmethod
    def of(cls, text: str) -> "_Written":
        parts = _required(_AROUND_ARGUMENTS.fullmatch(text)).groups()
        return cls(*(part.replace("heron", "gecko") for part in parts))


def _inferred(write: Writer, after: str | None) -> CallFormat:
    texts, numbers = _Written.of(write([_TEXTS])), _Written.of(write([_NUMBERS]))
    two = regex.search(r"(?s)Wr\\+en(.*?)ibis", write([_TEXTS, _SECOND]))
    joint = two[1].replace("heron", "gecko") if two else ""
    quote = texts.before_value.removeprefix(numbers.before_value)
    arguments: _Object | _Pairs
    pairs, raw_quote = None, ""

    brace = regex.search(r"""(?:\{\s*["']?|"\{\s*\\")\Z""", texts.head)
    if brace and quote and numbers.tail.lstrip().startswith("}"):
        outer = '"' * (quote == _QUOTE_IN_STRING)
        arguments, to_arguments = _Object(quote), SPACE + rf"(?={outer}\{{)"
        head, tail = texts.head[: brace.start()], texts.tail.partition("}" + outer)[2]
        joint = joint.partition("}" + outer)[2].rpartition(outer + "{")[0]
        raw_quote = "" if quote in ('"', "'") else quote
    else:
        head = shared_start(texts.head, write([(_TEXTS[0], {})]))
        after_text = shared_start(texts.between, texts.tail)
        tail = texts.tail.removeprefix(after_text)
        joint = joint.removeprefix(after_text).removesuffix(texts.head.removeprefix(head))
        after_literal = shared_start(numbers.between, numbers.tail)
        pairs = PairLayout(
            *(texts.head.removeprefix(head), texts.between.removeprefix(after_text)),
            *(texts.before_value, after_text, numbers.before_value, after_literal),
            has_escapes=_TEXTS[1]["heron"] not in write([_TEXTS]),
            instead=write([(_TEXTS[0], {})]).removeprefix(head).removesuffix(tail),
        )
        arguments, to_arguments = (
            _pairs(
                texts._replace(head=texts.head.removeprefix(head)),
                numbers,
                after_call=f"{_gap(joint) or _NEVER}|{_gap(tail)}",
                has_escapes=pairs.has_escapes,
            ),
            "",
        )

    if not head.strip():
        raise ValueError("nothing marks a call")
    start = _with_variables(head)
    is_marked = head.lstrip().startswith(("<", "["))
    if (after is not None and not is_marked) or head.lstrip().startswith(_TEXTS[0]):
        start = at_message_start(after or "\n") + start
    backwards = write([(_TEXTS[0], dict(reversed(_TEXTS[1].items())))])
    sorts_keys = backwards.find("gecko") < backwards.find("heron")
    writes_repr = "'ibis'" in write([(_TEXTS[0], {"gecko": [_SECOND[1]]})])
    layout = CallLayout(head, joint, tail, pairs, raw_quote, sorts_keys, writes_repr)
    return CallFormat(
        head=regex.compile(start + to_arguments),
        arguments=arguments,
        joint=regex.compile((_gap(joint) or _NEVER) + to_arguments),
        tail=regex.compile(_gap(tail)),
        layout=None if quote == _QUOTE_IN_STRING else layout,
    )


def _pairs(texts: _Written, numbers: _Written, after_call: str, has_escapes: bool) -> _Pairs:
    """Here `texts.head` is only what comes before the first key."""
    after_text = shared_start(texts.between, texts.tail)
    padding = texts.before_value[len(texts.before_value.rstrip()) :]
    raw = _NEVER if has_escapes else f"{loosely(texts.before_value)}(?:{regex.escape(padding)})?"
    key = _KEY if texts.head.strip() else NAME
    key = f"{SPACE}(?P<key>{key}){SPACE}(?:(?P<raw>{raw})|{loosely(numbers.before_value)})"
    next_key = _gap(texts.between.removeprefix(after_text)) + key
    follows = f"(?=(?P<follows>{next_key}|{after_call})|)"
    return _Pairs(
        first_key=regex.compile(_gap(texts.head) + key),
        next_key=regex.compile(next_key),
        after_raw=regex.compile(_with_variables(after_text) + follows),
        after_literal=regex.compile(_gap(shared_start(numbers.between, numbers.tail))),
        padding=_leading_space(after_text),
        is_untyped=texts.before_value == numbers.before_value,
    )


def at_message_start(separator: str) -> str:
    """A regular expression that matches no text, at the start of a turn or after `separator`."""
    last = (_PIECE.findall(separator) or [separator])[-1]
    return rf"(?<=(?:\A|{regex.escape(last)})\s{{0,32}})"


def _with_variables(text: str) -> str:
    """Like `loosely`, for any name and id. A model may leave the id out."""

    def piece(text: str) -> str:
        return _VARIABLE.sub(lambda word: _VARIABLES.get(word[0], r"\d{1,9}"), regex.escape(text))

    parts = [SPACE.join(map(piece, _PIECE.findall(part))) for part in _ID_WITH_LABEL.split(text)]
    return SPACE.join(f"(?:{part})?" if index % 2 else part for index, part in enumerate(parts))


def _gap(text: str) -> str:
    return SPACE + _with_variables(text) if text.strip() else ""


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _captured(found: regex.Match[str], group: str) -> list[str]:
    return found.capturesdict().get(group, [])


def _required(found: regex.Match[str] | None) -> regex.Match[str]:
    if found is None:
        raise ValueError("the call does not go on as the template writes it")
    return found
