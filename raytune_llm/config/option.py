"""Declaring an option, and the helpers that the settings' checks share.

A settings class (a "section") is a plain dataclass, so the numerical core needs no validation
library. A config is a dataclass of sections, whose options share one flat namespace. `parse` reads
the help text and the bounds that `option` attaches to each field.

A `check_*` function raises UserError for options that contradict each other, and returns those that
are set to no effect.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, asdict, field, fields
from importlib.util import find_spec
from typing import Any, Literal, get_args, get_origin

from raytune_llm.config.syntax import shown_key
from raytune_llm.config.typos import intended
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

Unused = dict[str, str]  # the options that have no effect, each with the reason

_MAX_REPORTED = 20  # unknown keys in one error
_MAX_LISTED = 50  # valid keys in one error


def option(
    default: Any = MISSING,
    *,
    help: str,
    aliases: Mapping[str, str] | None = None,
    choices: Collection[str] = (),
    secret: bool = False,
    code: bool = False,
    **bounds: float,
) -> Any:
    """A field with a help text. `bounds` are pydantic's: `ge`, `gt`, `le`, `lt`, `min_length`.

    `aliases` are other spellings of its values. `choices` is a table of the valid values, for a
    `str` option that has no `Literal` type. A secret is never shown or saved. An option for `code`
    takes `file.py:name` or, in Python, the object itself.
    """
    metadata: dict[str, Any] = {"help": help, "bounds": bounds, "aliases": aliases or {}}
    metadata |= {"choices": choices, "code": code}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata, repr=not secret)


def options_of(config: Any) -> dict[str, Field[Any]]:
    """Every option of a config class, from all its sections, by name."""
    sections: list[Any] = [section.type for section in fields(config)]
    return {option.name: option for section in sections for option in fields(section)}


def choices_of(option: Field[Any]) -> tuple[Any, ...]:
    """The valid values of an option, or of each item of a list. Empty if any value will do."""
    if choices := option.metadata["choices"]:
        return tuple(choices)
    kinds = (option.type, *get_args(option.type))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def flat_keys(config: Any) -> dict[str, Any]:
    """A config's values as a user would write them, without the secret ones."""
    values: dict[str, Any] = {}
    for section in fields(config):
        values |= asdict(getattr(config, section.name))
    return {name: values[name] for name, each in options_of(config).items() if each.repr}


def changed(section: Any, *prefixes: str) -> list[str]:
    """The options of a section that differ from their default, limited to any `prefixes`."""
    return [
        f.name
        for f in fields(section)
        if f.name.startswith(prefixes or "") and getattr(section, f.name) not in (f.default, {})
    ]


def warn_of_unused(reasons: Unused) -> None:
    for key, reason in reasons.items():
        log.warning("`%s` has no effect, because %s.", key, reason)


def require_count_or_share(key: str, value: float) -> None:
    """For an option that is a whole count, or below 1 a fraction of a total."""
    if value > 1 and value != int(value):
        raise UserError(f"`{key}` cannot be {value}. Give a whole number, or a share below 1.")


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def require_package(module: str, needed_by: str, extra: str) -> None:
    """Raises UserError, naming the pip `extra`, if an optional dependency is missing."""
    if not is_installed(module):
        raise UserError(
            f"{needed_by} needs the package {module}. Run: pip install 'raytune-llm[{extra}]'"
        )


def refuse_unknown(given: Collection[str], valid: Collection[str], prefix: str = "") -> None:
    """Raises UserError for keys that do not exist. A typo is told the key that was meant."""
    unknown = [shown_key(key) for key in given if key not in valid]
    lines = [
        f"Unknown option `{prefix}{key}`. {_advice(key, valid, prefix)}"
        for key in unknown[:_MAX_REPORTED]
    ]
    if len(unknown) > _MAX_REPORTED:
        lines.append(f"And {len(unknown) - _MAX_REPORTED} more are unknown.")
    if lines:
        raise UserError("\n".join(lines))


def _advice(key: str, valid: Collection[str], prefix: str) -> str:
    if meant := intended(key, valid):
        return f"Did you mean `{prefix}{meant}`?"
    if len(valid) <= _MAX_LISTED or prefix == "peft_config.":  # `--help` lacks PEFT's
        return f"Choose from: {', '.join(valid)}."
    return "`raytune-llm COMMAND --help WORD` searches the options."
