"""Converts config values to and from text: a form holds only text, like a YAML file or a flag."""

import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from raytune_llm.config.inputs import Keys, read_arguments
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError


class _Unquoted(yaml.SafeDumper):
    """Our reader keeps `007` and `no` as text, so they need no quotes."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


def as_text(value: Any) -> Any:
    """The same lists and mappings, with text at their leaves."""
    if isinstance(value, Mapping):
        return {str(key): as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def as_yaml(keys: Any, *, in_one_line: bool = False) -> str:
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 10**6}
    return yaml.dump(as_text(keys), Dumper=_Unquoted, default_flow_style=in_one_line, **style)


def as_line(value: Any) -> str:
    """A value as it would be typed after a flag."""
    value = as_text(value)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return ",".join(value)
    return value if isinstance(value, str) else as_yaml(value, in_one_line=True).strip()


def read_other_keys(text: str) -> Keys:
    """Parses the "Other keys" box: YAML, JSON or flags."""
    try:
        if text.lstrip().startswith("--") and not text.lstrip().startswith("---"):
            return read_arguments(shlex.split(text.replace("\\\n", " ")))[1]
        keys = parse_yaml(text) or {}
    except ValueError as error:
        raise UserError(f"The other keys are not valid: {error}") from None
    if not isinstance(keys, dict):
        raise UserError("The other keys must be `key: value` lines, or flags.")
    return keys


def read_variables(text: str) -> dict[str, str]:
    try:
        pairs = [each.partition("=") for each in shlex.split(text)]
    except ValueError as error:
        raise UserError(f"The environment variables are not valid: {error}.") from None
    for name, equals, _ in pairs:
        if not (equals and name.isidentifier() and name.isascii()):
            raise UserError("Write each environment variable as NAME=value; quote any spaces.")
    return {name: value for name, _, value in pairs}


def write_variables(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
