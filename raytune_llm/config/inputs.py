"""Untyped keys from a YAML or JSON file and from flags.

YAML scalars and flags both stay text here, so `007` and `no` mean whatever the setting's type says.
"""

import re
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, get_args

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.option import options_of
from raytune_llm.config.paths import user_path, user_text
from raytune_llm.config.peers.ignored import IGNORED
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import check_size, parse_json, parse_yaml, shown_key, without_repeats
from raytune_llm.errors import UserError

Keys = dict[str, Any]

_ASSIGNMENT = re.compile(r"[A-Za-z_][\w.-]*=")
_OPTIONS = [each for config in (STAGES | COMMANDS).values() for each in options_of(config).values()]
_SWITCHES = {"bf16", "fp16", "flash_attn"}
_SWITCHES |= {option.name for option in _OPTIONS if option.type in (bool, bool | None)}
# An ignored key counts as a switch, or it would silently swallow a `key=value` that follows it.
_SWITCHES |= IGNORED.keys() - {option.name for option in _OPTIONS}
_NESTED = ("deployments", "sweep")  # these hold our own keys, at every level
# These map a name, such as an adapter's or a resource's, to a single value.
_BY_NAME = {
    option.name
    for option in _OPTIONS
    if {dict[str, str], dict[str, float]} & {option.type, *get_args(option.type)}
}


def read_file(name: str | PathLike[str] | None) -> Keys:
    """The keys of a YAML or JSON config file. Empty if no file is named."""
    if not name:
        return {}
    path = user_path(fspath(name))
    text = user_text(path, "config")
    try:
        keys = parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text) or {}
    except ValueError as error:
        raise UserError(f"The config {path} is not valid: {error}.") from None
    if not isinstance(keys, dict):
        raise UserError(f"The config {path} must hold `key: value` pairs.")
    return keys


def read_arguments(arguments: Sequence[str]) -> tuple[str | None, Keys]:
    """Split `[CONFIG] [--key value ...]` into the file's name and the flags."""
    config = None
    flags: list[tuple[str, list[str]]] = []
    for argument in arguments:
        awaits_value = bool(flags) and not flags[-1][1] and flags[-1][0] not in _SWITCHES
        # After a flag that needs a value, `a=b` is that value.
        if argument.startswith("--") or (_ASSIGNMENT.match(argument) and not awaits_value):
            key, equals, value = argument.removeprefix("--").partition("=")
            flags.append((key.replace("-", "_"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        elif config is None:
            config = argument
        else:
            raise UserError(
                f"Unexpected `{shown_key(argument)}`. Give one config file, then --key value."
            )
    try:
        given = without_repeats(flags)
    except ValueError as error:
        raise UserError(f"{error}. Give it once; a list is written a,b.") from None
    # A flag with no value is a switch, and one with several is a list.
    return config, {
        key: found[0] if len(found) == 1 else found or True for key, found in given.items()
    }


def merge(*layers: Mapping[str, Any]) -> Keys:
    """Later layers win. A dotted key, such as `deployments.policy.num_gpus`, sets one leaf."""
    for key, value in (pair for layer in layers for pair in layer.items()):
        try:
            check_size({key: value})
        except ValueError as error:
            raise UserError(f"`{shown_key(str(key))}` is not valid: {error}.") from None
    return _merged(*layers)


def _merged(*layers: Mapping[str, Any], path: tuple[str, ...] = ()) -> Keys:
    """`path` has the keys that lead to these mappings."""
    merged: Keys = {}
    for layer in layers:
        for name, value in layer.items():
            key, *inner = _levels(name, path)
            for each in reversed(inner):
                value = {each: value}
            if isinstance(value, Mapping):
                earlier = merged.get(key)
                earlier = earlier if isinstance(earlier, Mapping) else {}
                value = _merged(earlier, value, path=(*path, key))
            merged[key] = value
    return merged


def _levels(key: Any, path: tuple[str, ...]) -> list[Any]:
    """A key split at its dots, unless those belong to a name of the user's.

    Such are an adapter's name, and a module's in `peft_config.rank_pattern`.
    """
    if not isinstance(key, str):
        return [key]
    if not path:
        return key.split(".", 1 if key.partition(".")[0] in _BY_NAME else -1)
    is_name = path[0] in _BY_NAME or (len(path) > 1 and path[0] not in _NESTED)
    return [key] if is_name else key.split(".")
