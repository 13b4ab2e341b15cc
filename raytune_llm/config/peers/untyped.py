"""Reading values before they are parsed, when a number or a switch may still be text."""

from collections.abc import Mapping
from typing import Any

from raytune_llm.errors import UserError

_ON = ("true", "yes", "on", "y", "t", "1")
_OFF = ("false", "no", "off", "n", "f", "0")


def names(text: str) -> tuple[str, ...]:
    """It keeps a table of many names short."""
    return tuple(text.split())


def plain(value: Any) -> str:
    """One text for all the ways to write a value: 0.10 and "1e-1", or ["a", "b"] and "a, b"."""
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


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value in ("", "~", "null"))


def is_off(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not value
    return is_null(value) or plain(value).lower() in ("", "0", "none", "{}", "[]")


def switch(key: str, value: Any) -> bool:
    if plain(value) not in ("0", "1"):
        raise UserError(f"`{key}` must be true or false.")
    return plain(value) == "1"


def number(key: str, value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise UserError(f"`{key}` must be a number.") from None
