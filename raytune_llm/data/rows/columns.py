"""Which column of a row holds which field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from raytune_llm.errors import UserError

# Each field's usual columns, the likeliest first. A column goes to the first field that wants it.
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "query", "question", "problem", "input"),
    "query": ("input",),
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
    "instances": ("instances",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "kto_tag": ("kto_tag", "label"),
    "margin": ("margin",),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
}
_USUAL_NAMES = frozenset(name for names in _USUAL.values() for name in names)
# What `columns` may call a field.
_FIELDS = {field: field for field in _USUAL} | {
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
    names: tuple[tuple[str, str], ...] = ()  # field and column, if not a usual one; "" is none
    tags: tuple[tuple[str, str], ...] = ()
    unwritten: tuple[str, ...] = ()  # the header of a CSV file that is written without one

    def renamed(self, given: Mapping[str, str]) -> "Columns":
        return replace(self, names=tuple((dict(self.names) | read_mapping(given)).items()))

    def is_named(self, field: str) -> bool:
        return any(field == each for each, _ in self.names)

    def knows(self, column: str) -> bool:
        return column in _USUAL_NAMES or any(column == name for _, name in self.names)

    def find(self, columns: tuple[str, ...]) -> dict[str, str]:
        """For each field that a row with these columns has, the column as the row spells it."""
        return _find(self.names, columns)


def read_mapping(given: Mapping[str, str]) -> dict[str, str]:
    """From field to column. ms-swift writes it the other way round, which is taken if clear."""
    pairs = [(plain_name(key), plain_name(value)) for key, value in given.items()]
    if any(key not in _FIELDS for key, _ in pairs) and all(value in _FIELDS for _, value in pairs):
        pairs = [(value, key) for key, value in pairs]
    for field, _ in pairs:
        if field not in _FIELDS:
            raise UserError(
                f"`columns` cannot hold `{field}`. Write `field: column`, where a field is one of "
                f"{', '.join(_USUAL)}."
            )
    return {_FIELDS[field]: column for field, column in pairs}


@lru_cache(maxsize=1024)
def _find(names: tuple[tuple[str, str], ...], columns: tuple[str, ...]) -> dict[str, str]:
    free = {plain_name(column): column for column in reversed(columns)}
    found = {field: free.pop(column) for field, column in names if column in free}
    if "prompt" in found or "text" in found:  # it was named, so it wins over a list of turns
        free = {name: column for name, column in free.items() if name not in _USUAL["messages"]}
    for field, usual in _USUAL.items():
        is_open = field not in found and (field, "") not in names
        if is_open and (column := next((c for c in usual if c in free), None)):
            found[field] = free.pop(column)
    return found
