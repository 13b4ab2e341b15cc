"""Reading and converting raw values, in which a number or a boolean may still be text.

A `Conversion` turns the value of a peer's key into the value of ours. It takes the key's name for
its errors.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from raytune_llm.config.paths import user_path
from raytune_llm.config.syntax import is_null, shown
from raytune_llm.errors import UserError

_ON = ("true", "yes", "on", "y", "t", "1")
_OFF = ("false", "no", "off", "n", "f", "0")


Conversion = Callable[[str, Any], Any]

_GIGABYTES = {"KB": 1e-6, "MB": 1e-3, "GB": 1.0, "MIB": 2**20 / 1e9, "GIB": 2**30 / 1e9}


def names(text: str) -> tuple[str, ...]:
    """Splits names at white space, which keeps long tables short."""
    return tuple(text.split())


def plain(value: Any) -> str:
    """A canonical text for a value: the same for 0.10 and "1e-1", or for ["a", "b"] and "a, b"."""
    if isinstance(value, list | tuple):
        return ",".join(map(plain, value))
    text = str(value).strip()
    if "," in text:
        return plain(text.split(","))
    if text.lower() in _ON + _OFF:
        return "1" if text.lower() in _ON else "0"
    try:
        return repr(float(text)).removesuffix(".0")
    except ValueError:
        return text


def is_off(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not value
    return is_null(value) or plain(value).lower() in ("", "0", "none", "{}", "[]")


def switch(key: str, value: Any) -> bool:
    """The value as a boolean."""
    if plain(value) not in ("0", "1"):
        raise UserError(f"`{key}` must be true or false.")
    return plain(value) == "1"


def number(key: str, value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise UserError(f"`{key}` must be a number.") from None


def unchanged(key: str, value: Any) -> Any:
    return value


def inverse(key: str, value: Any) -> bool:
    return not switch(key, value)


def either(on: Any, off: Any) -> Conversion:
    return lambda key, value: on if switch(key, value) else off


def jinja_file(key: str, value: Any) -> Any:
    if not str(value).endswith((".jinja", ".j2")):
        raise UserError(
            f"`{key}` names another model. Save its chat template as a .jinja file, give that as "
            "`template`, and list its new tokens in `add_tokens`."
        )
    return value


def share(key: str, value: Any) -> Any:
    """Accepts only a fraction, because our option would take 1 or more as a count."""
    if not 0 <= number(key, value) < 1:
        raise UserError(f"`{key}` must be at least 0, and below 1.")
    return value


def one_of(table: Mapping[str, Any]) -> Conversion:
    def look_up(key: str, value: Any) -> Any:
        if (choice := plain(value).lower()) not in table:
            raise UserError(f"`{key}` cannot be {shown(value)}. Choose one of: {', '.join(table)}.")
        return table[choice]

    return look_up


def area(key: str, value: Any) -> int:
    """LLaMA-Factory's `image_resolution` was first an edge, and later a number of pixels."""
    given = int(number(key, value))
    return given**2 if given <= 4096 else given


def gigabytes(key: str, value: Any) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) *(\w+)", str(value).strip().upper())
    if not match or match[2] not in _GIGABYTES:
        raise UserError(f"`{key}` cannot be {shown(value)}. Give a size such as 5GB or 500MB.")
    return float(match[1]) * _GIGABYTES[match[2]]


def text_or_file(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not value.endswith(".txt"):
        return value.replace("\\n", "\n")
    try:
        return user_path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise UserError(f"Cannot read {user_path(value)}, which `{key}` names: {cause}.") from None


def one_for_all_datasets(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    first, *others = value.split("|")
    if any(other != first for other in others):
        raise UserError(
            f"`{key}` gives each dataset a prompt of its own, which is not supported. Put it in "
            "a `system` column of the rows, or give one `default_system` for all."
        )
    return first


def listed_tokens(key: str, value: Any) -> Any:
    if plain(value).endswith(".txt"):
        raise UserError(f"`{key}` names a file. List the tokens themselves in `add_tokens`.")
    return value
