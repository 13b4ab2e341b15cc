"""Reading JSON values: a row, a text, or JSON that a cell holds as text."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from raytune_llm.errors import BadRow

MAX_NESTING = 64


class _VerbatimFloat(float):
    """A number that is trained as it was written: 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> "_VerbatimFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


# pandas writes an empty cell as NaN.
_DECODER = json.JSONDecoder(
    strict=False, parse_float=_VerbatimFloat, parse_constant=lambda name: None
)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def parse_json(text: str, what: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except ValueError as error:
        raise BadRow("not valid JSON", f"{what}: {error}") from None
    except RecursionError:
        raise _too_deep(what) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise _too_deep(what)
    if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise BadRow("broken text", f"{what} has half of a character, such as \\ud83d; remove it")
    return value


def structure_of(value: Any, field: str) -> Any:
    """A list or an object, parsed first if a table's cell holds it as JSON text."""
    return parse_json(value, f"`{field}`") if isinstance(value, str) else value


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        raise BadRow("missing text", f"`{field}` has no text; add it")
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        raise BadRow("wrong type", f"`{field}` is {kind}; write it as text")
    return value.text if isinstance(value, _VerbatimFloat) else json.dumps(value)


def number_of(value: Any) -> float | None:
    """A finite number, true or false, also as the text that a table's cell holds."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().casefold(), value)
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None


def first_of(cells: dict[str, Any], *keys: str | None) -> Any:
    return next((cells[key] for key in keys if key and cells.get(key) is not None), None)


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for each in children for child in each if isinstance(child, list | dict)]
        if not level:
            return False
    return True


def _too_deep(what: str) -> BadRow:
    return BadRow("nested too deeply", f"{what} is nested more than {MAX_NESTING} deep; flatten it")
