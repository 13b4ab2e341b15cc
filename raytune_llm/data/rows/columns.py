"""Which column of a row holds which field."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

from raytune_llm.data.rows.values import structure_of
from raytune_llm.errors import BadRow, UserError

# Each field's default columns, the likeliest first. A column goes to the first field that wants it.
_DEFAULT_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "query", "question", "problem", "input"),
    "query": ("input",),
    "context": (
        "context",
        "contexts",
        "passage",
        "passages",
        "paragraph",
        "document",
        "documents",
        "article",
    ),
    "question": ("question", "query", "problem"),  # beside an `instruction`
    "response": (
        "output",
        "response",
        "completion",
        "answer",
        "target",
        "targets",
        "solution",
        "text",
        "content",
    ),
    "text": (),  # a response named `text`, with no prompt
    "solution": (),  # for rewards, which know the usual columns themselves
    "instances": ("instances",),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "chosen": ("chosen", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "kto_tag": ("kto_tag", "label"),
    "margin": ("margin",),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
}
_DEFAULT_NAMES = frozenset(name for names in _DEFAULT_COLUMNS.values() for name in names)
# What `columns` may call a field.
_FIELDS = {field: field for field in _DEFAULT_COLUMNS} | {
    "instruction": "prompt",
    "input": "query",
    "output": "response",
    "completion": "response",
    "conversations": "messages",
    "rejected_response": "rejected",
    "label": "kto_tag",
}

# A registry's tags name the keys of a turn, and the speakers.
SPEAKER_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "function_tag": "call",
    "observation_tag": "tool",
}
TAGS = ("role_tag", "content_tag", *SPEAKER_TAGS)


def plain_name(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class Columns:
    """The user's mapping of fields to columns, on top of the default column names."""

    names: tuple[tuple[str, str], ...] = ()  # field and column, if not a default; "" is none
    tags: tuple[tuple[str, str], ...] = ()
    unwritten: tuple[str, ...] = ()  # the header of a CSV file that is written without one

    def renamed(self, given: Mapping[str, str]) -> "Columns":
        return replace(self, names=tuple((dict(self.names) | read_mapping(given)).items()))

    def is_named(self, field: str) -> bool:
        return any(field == each for each, _ in self.names)

    def knows(self, column: str) -> bool:
        named = (column in (name, name.partition(".")[0]) for _, name in self.names if name)
        return column in _DEFAULT_NAMES or any(named)

    def may_hold(self, field: str, column: str) -> bool:
        """Whether the column, or a part of it, is one in which that field is looked for."""
        named = (name for each, name in self.names if each == field and name)
        wanted = {part for name in named for part in (name, name.partition(".")[0])}
        is_off = (field, "") in self.names
        return not is_off and plain_name(column) in {*wanted, *_DEFAULT_COLUMNS[field]}

    def nested(self, cells: dict[str, Any]) -> dict[str, Any]:
        """The value of each dotted name, such as `reward_model.ground_truth`, that a row has."""
        found = {}
        for name in (name for _, name in self.names if "." in name):
            if name not in map(plain_name, cells):
                with suppress(LookupError, BadRow):
                    found[name] = reduce(_child, name.split("."), cells)
        return found

    def find(self, columns: tuple[str, ...]) -> dict[str, str]:
        """For each field that a row with these columns has, the column as the row spells it."""
        return _find(self.names, columns)


def read_mapping(given: Mapping[str, str]) -> dict[str, str]:
    """`columns` as field: column. ms-swift's reverse order is accepted if unambiguous."""
    pairs = [(plain_name(key), plain_name(value)) for key, value in given.items()]
    if any(key not in _FIELDS for key, _ in pairs) and all(value in _FIELDS for _, value in pairs):
        pairs = [(value, key) for key, value in pairs]
    for field, _ in pairs:
        if field not in _FIELDS:
            raise UserError(
                f"`columns` cannot hold `{field}`. Write `field: column`, where a field is one of "
                f"{', '.join(_DEFAULT_COLUMNS)}."
            )
    return {_FIELDS[field]: column for field, column in pairs}


def no_such_column(key: str, column: str, found: Iterable[str]) -> UserError:
    """The error for a misnamed column. `found` are the columns that the rows do have."""
    names = sorted(found)
    close = difflib.get_close_matches(column, names, n=1)
    return UserError(
        f"{key} is `{column}`, but there is no such column. The rows have only {listed(names)}."
        + (f" Did you mean `{close[0]}`?" if close else "")
    )


def listed(columns: Sequence[str]) -> str:
    return ", ".join(f"`{name:.40}`" for name in columns[:20]) or "no column"


def _child(value: Any, key: str) -> Any:
    value = structure_of(value, key)
    if isinstance(value, list) and key.removeprefix("-").isdecimal():
        return value[int(key)]
    if isinstance(value, dict):
        return {plain_name(name): item for name, item in value.items()}[key]
    raise KeyError(key)


@lru_cache(maxsize=1024)
def _find(names: tuple[tuple[str, str], ...], columns: tuple[str, ...]) -> dict[str, str]:
    free = {plain_name(column): column for column in reversed(columns)}
    found = {field: free[column] for field, column in names if column in free}
    taken = {column for field, column in found.items() if field != "solution"}
    free = {name: column for name, column in free.items() if column not in taken}
    if "prompt" in found or "text" in found:  # it was named, so it wins over a list of turns
        free = {
            name: column
            for name, column in free.items()
            if name not in _DEFAULT_COLUMNS["messages"]
        }
    for field, usual in _DEFAULT_COLUMNS.items():
        is_open = field not in found and (field, "") not in names
        if is_open and (column := next((c for c in usual if c in free), None)):
            found[field] = free.pop(column)
    return found
