"""Turning flat, untyped keys into typed sections, with errors that name the key."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.inputs import Keys, merge
from raytune_llm.config.option import choices_of, options_of, refuse_unknown
from raytune_llm.config.peers.renames import RENAMES, RENAMES_OUTSIDE_TRAINING, VALUES
from raytune_llm.config.rewards import BUILT_IN_REWARDS
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import is_null, parse_yaml, shown
from raytune_llm.config.zero import PRESETS
from raytune_llm.errors import UserError

_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


# Options whose value is one of a fixed set, and so may be written in any case.
_ENUM_KEYS = {"stage", "eval_strategy", "save_strategy"} | {
    name
    for config in (STAGES | COMMANDS).values()
    for name, option in options_of(config).items()
    if choices_of(option)
}
# These have choices, but also take names whose case matters: files, functions and modules.
_IS_CHOICE: dict[str, Callable[[str], bool]] = {
    "deepspeed": lambda name: name in PRESETS,
    "teacher_deepspeed": lambda name: name in PRESETS,
    "lora_target": lambda name: name in ("all", "default", *VALUES["lora_target"]),
    "pref_loss": lambda name: ":" not in name,
    "loss_type": lambda name: ":" not in name,
    "reward_funcs": lambda name: name in BUILT_IN_REWARDS,
    "template": lambda name: not name.endswith((".jinja", ".jinja2", ".j2")),
}
_OUR_NAME = {key: rename.ours for key, rename in (RENAMES | RENAMES_OUTSIDE_TRAINING).items()}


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

    if option.metadata["code"] and choices_of(option) and isinstance(given, str) and ":" in given:
        return given
    value = in_lower_case(given) if choices_of(option) else _path_as_text(given)
    if get_origin(kind) is dict:
        value = as_mapping(value, name)
    elif get_origin(kind) is tuple:
        value = [value] if kind == tuple[int, ...] and isinstance(value, int) else as_list(value)
    elif tuple[int, int] in get_args(kind) and isinstance(value, str):
        ends = re.fullmatch(r"(\d+) *[-,] *(\d+)", value.strip())
        value = ends.groups() if ends else value
    if option.metadata["choices"]:
        kind = Literal[choices_of(option)]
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
    """A list from a list or from comma-separated text. Any other value is left for validation."""
    if is_null(value):
        return ()
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [_path_as_text(item) for item in value] if isinstance(value, list | tuple) else value


def as_mapping(value: Any, name: str) -> Mapping[str, Any]:
    """A mapping from a mapping or from YAML text such as `{a: 1}`."""
    advice = f"Give a mapping, or --{name}.KEY VALUE."
    try:
        keys = parse_yaml(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"`{name}` is not valid: {error}. {advice}") from None
    if not isinstance(keys, Mapping):
        raise UserError(f"`{name}` cannot be {shown(value)}. {advice}")
    return keys


def in_lower_case(value: Any, is_choice: Callable[[str], bool] = lambda name: True) -> Any:
    """A text or each item of a list in lower case, where `is_choice` accepts it."""
    if isinstance(value, list | tuple):
        return type(value)(in_lower_case(item, is_choice) for item in value)
    if not isinstance(value, str):
        return value
    items = value.split(",")
    return ",".join(item.lower() if is_choice(item.strip().lower()) else item for item in items)


def as_choice(key: str, value: Any) -> Any:
    """The value of a key, ours or a peer's, with any choice in lower case: `SFT` becomes `sft`."""
    ours = _OUR_NAME.get(key, key)
    if ours in _IS_CHOICE:
        return in_lower_case(value, _IS_CHOICE[ours])
    return in_lower_case(value) if ours in _ENUM_KEYS else value


def with_choices(layers: Iterable[Mapping[str, Any]]) -> list[Keys]:
    """Applies `as_choice` to the layers. It precedes the peers' rules, which compare values."""
    return [{key: as_choice(key, value) for key, value in merge(each).items()} for each in layers]
