"""Declaring a setting, and small helpers for reading settings.

Settings are plain dataclasses, so the numerical core needs no validation library. `parse` reads
the help text and the bounds that `option` attaches to each field.
"""

import os
from collections.abc import Mapping
from dataclasses import MISSING, Field, asdict, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from urllib.parse import unquote, urlsplit

from raytune_llm.errors import UserError
from raytune_llm.redaction import redact

Unused = dict[str, str]  # the keys that have no effect, each with the reason


def option(
    default: Any = MISSING,
    *,
    help: str,
    aliases: Mapping[str, str] | None = None,
    secret: bool = False,
    **bounds: float,
) -> Any:
    """A field with a help text. `bounds` are pydantic's: `ge`, `gt`, `le`, `lt`, `min_length`.

    `aliases` are other spellings of its values. A secret is never shown or saved.
    """
    metadata = {"help": help, "bounds": bounds, "aliases": aliases or {}}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata, repr=not secret)


def options_of(config: Any) -> dict[str, Field[Any]]:
    """Every key of a config class, whose own fields are its sections."""
    sections: list[Any] = [section.type for section in fields(config)]
    return {option.name: option for section in sections for option in fields(section)}


def choices_of(option: Field[Any]) -> tuple[Any, ...]:
    """The values that it, or each item of its list, can have. None are named if it is free."""
    kinds = (option.type, *get_args(option.type))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def flat_keys(config: Any) -> dict[str, Any]:
    """Its values as a user would write them, without the secret ones."""
    values: dict[str, Any] = {}
    for section in fields(config):
        values |= asdict(getattr(config, section.name))
    return {name: values[name] for name, each in options_of(config).items() if each.repr}


def user_path(name: str | Path) -> Path:
    """An absolute path from one that a user typed. `Path.expanduser` raises on an unknown user."""
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def user_text(path: Path, kind: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"The {kind} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read the {kind} {path}: {cause}.") from None


def user_folder(name: str) -> str:
    """A URI as it is, or an absolute path."""
    if "://" not in name:
        return str(user_path(name))
    uri = urlsplit(name)
    if uri.password or redact(name) != name:
        raise UserError(
            f"A {uri.scheme}:// URI with a key in it would be logged and saved. Give the key in "
            "the environment, as AWS_SECRET_ACCESS_KEY or the like."
        )
    return str(user_path(unquote(uri.path))) if uri.scheme == "file" else name


def is_temporary_copy(name: str) -> bool:
    """Whether the path is in a job's copy of its `--working-dir`, which Ray deletes."""
    return (
        "://" not in name and "runtime_resources" in Path(os.path.realpath(user_path(name))).parts
    )


def output_path(key: str, name: str) -> str:
    """As `user_folder`, for the place that a result goes to."""
    if is_temporary_copy(path := user_folder(name)):
        raise UserError(
            f"`{key}` ({name}) is in Ray's temporary copy of --working-dir, where the result "
            "would be deleted. Give an absolute path outside it."
        )
    return path


def changed(section: Any, *prefixes: str) -> list[str]:
    """The keys of a section that are not at their default; with `prefixes`, those that start so."""
    return [
        f.name
        for f in fields(section)
        if f.name.startswith(prefixes or "") and getattr(section, f.name) not in (f.default, {})
    ]


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))
