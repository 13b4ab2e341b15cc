"""LLaMA-Factory's dataset_info.json, in its old form and its current one."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from raytune_llm.config.syntax import parse_json
from raytune_llm.data.rows.columns import TAGS, Columns
from raytune_llm.errors import UserError, first_line

REGISTRY_FILE = "dataset_info.json"

_OLD_TAGS = {"role": "role_tag", "content": "content_tag"}  # once kept among the columns
_OPTIONAL = ("query", "response", "history", "system")  # null says that rows have none
# Accepted and not read, since each row's format is detected.
_RECOGNISED = ("formatting", "ranking")
_KINDS = {str: "a text", int: "a whole number above 0", dict: "an object of texts"}


@dataclass(frozen=True)
class Entry:
    hf_hub_url: str = ""
    ms_hub_url: str = ""
    om_hub_url: str = ""  # never read; entries give it beside the other hubs
    script_url: str = ""
    cloud_file_name: str = ""
    file_name: str = ""
    file_sha1: str = ""
    subset: str = ""
    split: str = ""
    folder: str = ""
    num_samples: int = 0
    columns: dict[str, str | None] = field(default_factory=dict)
    tags: dict[str, str | None] = field(default_factory=dict)

    def named_columns(self) -> Columns:
        names = {key: name for key, name in self.columns.items() if name}
        tags = {new: names.pop(old) for old, new in _OLD_TAGS.items() if old in names}
        tags |= {tag: name for tag, name in self.tags.items() if name}
        if unknown := set(tags) - set(TAGS):
            raise UserError(f"`tags` cannot hold `{min(unknown)}`. Use {', '.join(TAGS)}.")
        names |= {key: "" for key in _OPTIONAL if self.columns.get(key, "") is None}
        return Columns(tags=tuple(tags.items())).renamed(names)


class Registry:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / REGISTRY_FILE
        self._entries: dict[str, Any] = {}
        if self.path.exists():
            try:
                self._entries = dict(parse_json(self.path.read_text(encoding="utf-8-sig")))
            except (OSError, ValueError, TypeError) as error:
                raise UserError(f"Cannot read {self.path}: {first_line(error)}") from None

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def entry(self, name: str) -> Entry:
        given, blank = self._entries[name], Entry()
        if not isinstance(given, dict):
            raise UserError('It must be an object, such as {"file_name": "rows.json"}.')
        given = {k: v for k, v in given.items() if v is not None and k not in _RECOGNISED}
        for key, value in given.items():
            if key not in vars(blank):
                keys = ", ".join([*(each.name for each in fields(Entry)), *_RECOGNISED])
                raise UserError(f"It cannot hold `{key}`. Use {keys}.")
            if not _is_like(value, getattr(blank, key)):
                raise UserError(f"Its `{key}` must be {_KINDS[type(getattr(blank, key))]}.")
        return Entry(**given)


def _is_like(value: Any, blank: Any) -> bool:
    if type(value) is not type(blank):
        return False
    if isinstance(value, dict):
        return all(isinstance(name, str | None) for name in value.values())
    return not isinstance(value, int) or value > 0
