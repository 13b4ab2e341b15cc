"""Python objects among the keys. A config holds only text, so each gets a name that stands for it.

    reward_funcs=[score, lambda completions: ...]    <reward_funcs>:score, <reward_funcs>:lambda
    dataset=[rows, "more.jsonl", frame]              <dataset>, more.jsonl, <dataset 2>

The names are the same in every process that is given the same keys, so a run can resume.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from os import PathLike
from typing import Any

from raytune_llm.config.option import options_of
from raytune_llm.config.syntax import check_size
from raytune_llm.errors import UserError

_DATA_KEYS = ("dataset", "eval_dataset", "val_dataset")
_NAME = re.compile(r"<\w+( \d+)?>(:\w+)?")


@dataclass
class Objects:
    """The objects of one call of the Python API."""

    by_name: dict[str, Any] = field(default_factory=dict)
    made: dict[Any, Any] = field(default_factory=dict)  # of them, once for all trials of a sweep
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs when the call ends

    def restored(self, value: Any) -> Any:
        """The value with the objects in place of their names."""
        if isinstance(value, dict):
            return {key: self.restored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.restored, value))
        return self.by_name.get(value, value) if isinstance(value, str) else value

    def named(self, key: str, value: Any) -> Any:
        """The value of a key, with names in place of its objects."""
        if key.startswith(("sweep.", "space.")):
            return self._named_in_sweep(key.partition(".")[2], value)
        if key in ("sweep", "space") and isinstance(value, Mapping):
            return {name: self._named_in_sweep(str(name), each) for name, each in value.items()}
        if key in _DATA_KEYS:
            return self._datasets(key, value)
        option = key.partition(".")[0]
        return self._code(option, value) if option in _code_keys() and _is_finite(value) else value

    def _named_in_sweep(self, key: str, value: Any) -> Any:
        if key in _DATA_KEYS and _is_row(value):  # such as {"grid": [one, other]}
            return {kind: self._datasets(key, values) for kind, values in value.items()}
        return self.named(key, value)

    def _code(self, key: str, value: Any) -> Any:
        if callable(value):
            return self._add(f"<{key}>:{name_of(value)}", "_{}", value)
        if isinstance(value, Mapping):
            return {name: self._code(key, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._code(key, item) for item in value]
        if not isinstance(value, str | bool | int | float | PathLike | None):
            raise UserError(
                f"`{key}` takes functions, and a {type(value).__name__} cannot be called."
            )
        return value

    def _datasets(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and not (value and _is_row(value[0])):
            return [self._datasets(key, item) for item in value]
        if isinstance(value, str | bool | int | float | PathLike | None):
            return value
        return self._add(f"<{key}", " {}", value, end=">")

    def _add(self, start: str, numbered: str, value: Any, end: str = "") -> str:
        names = (f"{start}{numbered.format(n) if n > 1 else ''}{end}" for n in count(1))
        name = next(name for name in names if name not in self.by_name)
        self.by_name[name] = value
        return name


_CURRENT: ContextVar[Objects | None] = ContextVar("objects", default=None)


@contextmanager
def objects_named(keys: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The keys with names in place of their objects. Within the block, those can be found."""
    objects = Objects()
    token = _CURRENT.set(objects)
    try:
        with objects.cleanup:
            yield {key: objects.named(key, value) for key, value in keys.items()}
    finally:
        _CURRENT.reset(token)


def is_object(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def current_objects(needed: str | None = None) -> Objects:
    """Raises UserError if they lack the one that is `needed`, as when a saved config names it."""
    objects = _CURRENT.get() or Objects()
    if needed and needed not in objects.by_name:
        raise UserError(
            f"{needed} stands for a Python object that an earlier run was given. Give the object "
            "again, in Python."
        )
    return objects


def name_of(function: Any) -> str:
    """A callable's name as a word. It is never its `repr`, which may show a key that it holds."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", None)
    return "_".join(re.findall(r"\w+", name if isinstance(name, str) else "")) or (
        type(function).__name__
    )


@cache
def _code_keys() -> set[str]:
    # Each process that runs the user's code imports this module, and must start quickly.
    from raytune_llm.config.commands import COMMANDS
    from raytune_llm.config.stages import STAGES

    options = (
        each for config in (STAGES | COMMANDS).values() for each in options_of(config).values()
    )
    return {each.name for each in options if each.metadata["code"]}


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not type(value).__name__.endswith("DatasetDict")


def _is_finite(value: Any) -> bool:
    """A list that holds itself is left for `merge` to refuse."""
    try:
        check_size(value)
    except ValueError:
        return False
    return True
