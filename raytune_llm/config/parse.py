"""Turning flat, untyped keys into typed sections, with errors that name the key."""

import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import pydantic

from raytune_llm.config.choices import in_lower_case
from raytune_llm.config.option import choices_of, options_of
from raytune_llm.config.peers.untyped import is_null
from raytune_llm.config.syntax import parse_yaml, shown
from raytune_llm.config.unknown import refuse_unknown
from raytune_llm.errors import UserError

_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


def parse(config: Any, keys: Mapping[str, Any]) -> Any:
    """An instance of a config class, with each key in the section that declares it."""
    refuse_unknown(keys, options_of(config))
    return config(**{section.name: _section(section.type, keys) for section in fields(config)})


def _section(section: Any, keys: Mapping[str, Any], prefix: str = "") -> Any:
    values = {}
    for option in fields(section):
        name = prefix + option.name
        if option.name in keys:
            values[option.name] = _value(option, keys[option.name], name)
        elif option.default is MISSING and option.default_factory is MISSING:
            raise UserError(f"`{name}` is required. {option.metadata['help']}")
    return section(**values)


def _value(option: Field[Any], given: Any, name: str) -> Any:
    kind: Any = option.type
    if NoneType in get_args(kind) and is_null(given):
        return None
    if isinstance(given, str | bool):
        given = option.metadata["aliases"].get(str(given).lower(), given)
    if is_dataclass(kind):
        keys = as_mapping(given, name)
        refuse_unknown(keys, [f.name for f in fields(kind)], f"{name}.")
        return _section(kind, keys, f"{name}.")
    if isinstance(given, bool) and bool not in (kind, *get_args(kind)):
        raise UserError(f"`{name}` needs a value. {option.metadata['help']}")

    value = in_lower_case(given) if choices_of(option) else _path_as_text(given)
    if get_origin(kind) is dict:
        value = as_mapping(value, name)
    elif get_origin(kind) is tuple:
        value = as_list(value)
    elif tuple[int, int] in get_args(kind) and isinstance(value, str):
        ends = re.fullmatch(r"(\d+) *[-,] *(\d+)", value.strip())
        value = ends.groups() if ends else value
    bounded: Any = Annotated[kind, pydantic.Field(**option.metadata["bounds"])]
    try:
        return pydantic.TypeAdapter(bounded, config=_LENIENT).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        culprit = shown(fault["input"]) if option.repr else "that"
        raise UserError(f"`{name}` cannot be {culprit}. {fault['msg']}.") from None


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    if is_null(value):
        return ()
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [_path_as_text(item) for item in value] if isinstance(value, list | tuple) else value


def as_mapping(value: Any, name: str) -> Mapping[str, Any]:
    advice = f"Give a mapping, or --{name}.KEY VALUE."
    try:
        keys = parse_yaml(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"`{name}` is not valid: {error}. {advice}") from None
    if not isinstance(keys, Mapping):
        raise UserError(f"`{name}` cannot be {shown(value)}. {advice}")
    return keys
