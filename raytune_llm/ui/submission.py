"""A command with its config keys: validated, previewed, and passed to another process."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from raytune_llm.api import read_sweep
from raytune_llm.config.commands import LAUNCH_VARIABLE
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import (
    eval_keys,
    load_eval_configs,
    load_export_config,
    load_train_config,
    merged_keys,
)
from raytune_llm.errors import UserError, without_secrets
from raytune_llm.ui.text import as_line, as_yaml, write_variables

ENTRYPOINT = ("-m", "raytune_llm.submitted")
TRAINING_COMMANDS = ("train", "sweep")
FOLDER_KEYS = {
    "train": "output_dir",
    "sweep": "output_dir",
    "eval": "save_dir",
    "export": "export_dir",
}
_LOADERS: dict[str, Any] = {
    "train": load_train_config,
    "sweep": read_sweep,
    "eval": load_eval_configs,
    "export": load_export_config,
}
_SECRET = re.compile(
    r"(^|[_.-])((?i:token|api[_-]?key|access_key|secret(_key)?|authorization)|KEY|PASS)$"
    r"|(?i:passw(or)?d)$|CONNECTION_STRING$"
)
_SPECIAL_TOKEN = re.compile(r"(^|[_.])(bos|eos|pad|unk|end)_token$")  # text, and no secret
_MAX_BYTES = 48_000  # encoded, and again in Ray's own variables, it must fit Linux's 128 KiB


@dataclass(frozen=True)
class Submission:
    """What a form submits. These fields are stored by name in the Ray job's metadata."""

    command: str
    keys: Keys
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> str:
        return str(self.keys[FOLDER_KEYS[self.command]])

    @property
    def public(self) -> "Submission":
        """A copy without tokens and passwords."""
        return Submission(self.command, _public(self.keys), _public(self.variables))

    def canonical_keys(self) -> Keys:
        """The keys with other tools' spellings translated, since those may name files too."""
        if self.command in TRAINING_COMMANDS:
            return merged_keys([self.keys])
        return eval_keys([self.keys]) if self.command == "eval" else self.keys

    def without(self, *keys: str) -> "Submission":
        return replace(self, keys={k: v for k, v in self.keys.items() if k not in keys})

    def validate(self) -> None:
        """Raises the config errors that the command line would. Reads no data."""
        if len(json.dumps([self.keys, self.variables])) > _MAX_BYTES:
            raise UserError(f"The form holds more than {_MAX_BYTES:,} bytes. Use a config file.")
        _LOADERS[self.command](self.keys)

    def environment(self) -> dict[str, str]:
        """The job's environment. The keys are in base64, or Ray would expand ${NAME} in them."""
        encoded = base64.b64encode(json.dumps([self.command, self.keys]).encode())
        return self.variables | {LAUNCH_VARIABLE: encoded.decode()}

    def as_command(self) -> str:
        start = f"{write_variables(self.public.variables)} raytune-llm {self.command}".lstrip()
        flags = (_flag(key, value) for key, value in self.public.keys.items())
        return " \\\n    ".join([start, *flags]) + "\n"

    def as_yaml(self) -> str:
        return as_yaml(self.public.keys)

    def check_data(self) -> str:
        """The coloured output of `check`, from a subprocess because it may run a user's code."""
        keys = {key: value for key, value in self.keys.items() if key.split(".")[0] != "sweep"}
        variables = Submission("check", keys, self.variables).environment() | {"FORCE_COLOR": "1"}
        done = subprocess.run(
            [sys.executable, *ENTRYPOINT],
            env=os.environ | variables | {"NO_COLOR": "", "PYTHONIOENCODING": "utf-8"},
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise UserError(error_message(done.stderr))
        return done.stderr + done.stdout


def error_message(output: str) -> str:
    """A failed command's message, or else the tail of its output."""
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    return (message if found else output[-2000:]).strip()


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        value = {name: _public(each) for name, each in value.items() if not _is_secret(name)}
    elif isinstance(value, list):
        value = list(map(_public, value))
    return without_secrets(value)


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not _SPECIAL_TOKEN.search(name)


def _flag(key: str, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return shlex.join([f"--{key}", *(value or [""])])
    text = as_line(value)
    return shlex.join([f"--{key}={text}"] if text.startswith("-") else [f"--{key}", text])
