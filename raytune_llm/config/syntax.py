"""Safe parsing of users' YAML and JSON: bounded in size and depth, and never quoted in errors.

Any line may hold an access token, so an error gives a line's number and never its text.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from raytune_llm.errors import redact

_MAX_DEPTH = 32
_MAX_ALIAS_GROWTH = 100_000  # the characters that aliases may add to a text
_MAX_SHOWN = 60
_TOO_DEEP = "its lists and mappings are nested too deeply"
_QUOTED_WORD = re.compile(r""" (?:'(?!<[a-z ]+>')[^']{3,}'|"[^"]{3,}")""")


class _TextLoader(yaml.BaseLoader):
    """Scalars stay text, so `007` and `no` mean whatever the setting's type says."""

    def compose_scalar_node(self, anchor: Any) -> Any:
        """Refuses an unquoted password such as `!abc` or `&abc`, which YAML would read as empty."""
        event = self.peek_event()
        if (anchor or (event.tag or "").startswith("!")) and not (event.value or event.style):
            line = event.start_mark.line + 1
            raise ValueError(f"line {line} has a value that starts with ! or &; put it in quotes")
        return super().compose_scalar_node(anchor)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = without_repeats(self.construct_pairs(node, deep=True))
        bases = keys.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ValueError("`<<` takes a mapping, or a list of them")
            keys = base | keys
        return keys


def parse_yaml(text: str, loader: Any = _TextLoader) -> Any:
    """Raises ValueError, whose message is safe to show."""
    try:
        check_size(yaml.compose(text, yaml.BaseLoader), 2 * len(text) + _MAX_ALIAS_GROWTH)
        return yaml.load(text, loader)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except OverflowError:
        raise ValueError("a \\U in double quotes names no character") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_described(error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} has a control character") from None


def parse_json(text: str) -> Any:
    """Raises ValueError, whose message is safe to show."""
    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    check_size(value)
    return value


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """A dict from key-value pairs. Raises ValueError if a key is repeated or is not text."""
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a list or a mapping is used as a key; quote a text in braces")
        if key in keys:
            raise ValueError(f"`{shown_key(key)}` is given twice")
        keys[key] = value
    return keys


def check_size(value: Any, most: float = float("inf")) -> None:
    """Raises ValueError if a value or a YAML node is too deep, or larger than `most`.

    An aliased part counts each time it is referred to, as it will once it is copied.
    """
    size, waiting = 0, [(value, 0)]
    while waiting:
        item, level = waiting.pop()
        size += 1 + (len(item.value) if isinstance(item, yaml.ScalarNode) else 0)
        if level > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if size > most:
            raise ValueError("its aliases (*name) make it too large; write the values out")
        if isinstance(item, Mapping):  # each dot in a key becomes a level
            waiting += ((part, level + 1 + str(key).count(".")) for key, part in item.items())
        else:
            waiting += ((part, level + 1) for part in _parts(item))


def shown(value: Any) -> str:
    """A value for an error message: only its first word, as a typo can run other keys into it."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "that list"
    if not isinstance(value, str):
        return f"{value!r:.{_MAX_SHOWN}}"
    start = re.split(r"(?<=\S)(?:\s|=|:(?!//))", redact(value[:1000]), maxsplit=1)[0][:_MAX_SHOWN]
    return repr(start if start == value else f"{start}...")


def shown_key(key: str) -> str:
    """A key for an error message, without a value that has run into it, as in `api_key:abc`."""
    start = re.split(r"[\s:=]", key, maxsplit=1)[0][:_MAX_SHOWN]
    return start if start == key else f"{start}..."


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, yaml.MappingNode):
        return (part for pair in item.value for part in pair)
    if isinstance(item, yaml.SequenceNode):
        return item.value
    return item if isinstance(item, list | tuple) else ()


def _described(error: yaml.MarkedYAMLError) -> str:
    """A YAML error without the aliases and tags that PyYAML quotes, which may be passwords.

    A password that starts with * or ! is taken for an alias or a tag.
    """
    parts = [(error.context, error.context_mark), (error.problem, error.problem_mark)]
    return ", ".join(
        _QUOTED_WORD.sub("", text)
        + (f" (line {mark.line + 1}, column {mark.column + 1})" if mark else "")
        for text, mark in parts
        if text
    )


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value in ("", "~", "null"))
