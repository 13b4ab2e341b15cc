"""What a form holds, apart from its controls: how edits and pasted configs change it."""

import json
import logging
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from raytune_llm.config.commands import ExportConfig
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import eval_keys
from raytune_llm.config.parse import as_choice, with_choices
from raytune_llm.config.peers import translate
from raytune_llm.config.peers.stage_rules import named_stage
from raytune_llm.config.peers.values import switch
from raytune_llm.config.serve import ServeConfig
from raytune_llm.config.stages import STAGES
from raytune_llm.errors import UserError, redact, some_of
from raytune_llm.ui.fields import COMMON_KEYS, FormField, form_fields
from raytune_llm.ui.submission import TRAINING_COMMANDS, Submission
from raytune_llm.ui.text import (
    as_line,
    as_text,
    as_yaml,
    read_other_keys,
    read_variables,
    write_variables,
)

BOXES = ("other_keys", "variables", "section")  # the controls that are not an option's field

# A mapping's field is text, so a secret in it has no key that `Submission.public` could see.
_MAY_HOLD_SECRET = re.compile(
    r"""(token|secret|key|pass(w(or)?d)?|pwd|auth(orization)?|credentials?|connection_string)
        ["']? \s* [:=]
        | \b (hf_|sk-) [\w-]{20}
        | :// [^\s/:\[]* : (?! \d+ \b )  # user:password, with no host yet
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Any other variable may be a secret, whatever it is called.
_HARMLESS_VARIABLE = re.compile(
    r"(CUDA|NCCL|OMP|TORCH|PYTORCH|TOKENIZERS)_\w+|HF_(HOME|ENDPOINT|HUB_OFFLINE)"
    r"|USE_MODELSCOPE_HUB|WANDB_(PROJECT|ENTITY|NAME|MODE)"
)


@dataclass(frozen=True)
class FormState:
    """What the user has entered. A value is kept while another stage hides its field."""

    command: str
    values: dict[str, Any]
    other_keys: str = ""
    variables: str = ""
    section: str = ""  # the settings section that is expanded under "All other settings"
    note: str = field(default="", compare=False)  # how the last pasted config was translated
    read_at: float | None = field(default=None, compare=False)  # by the browser's clock
    version: str = field(init=False, compare=False, default_factory=lambda: uuid.uuid4().hex)

    def __hash__(self) -> int:
        """Gradio renders the form when the hash changes.

        Equal values must render again too: the controls may have been edited in between.
        """
        return hash(self.version)

    @classmethod
    def initial(cls, command: str) -> "FormState":
        if command not in TRAINING_COMMANDS:
            return cls(command, {})
        return cls(command, {"stage": "sft", "log_completions": "true"})  # the Runs tab shows them

    @classmethod
    def of(cls, submission: Submission) -> "FormState":
        """The state that reproduces a submission."""
        empty = cls(submission.command, {}, variables=write_variables(submission.variables))
        keys = {key: as_choice(key, value) for key, value in submission.keys.items()}
        if submission.command in TRAINING_COMMANDS:
            keys["stage"] = named_stage([keys])
        return empty._holding(keys)

    @classmethod
    def recalled(cls, command: str, stored: str | None) -> "FormState":
        """The inverse of `for_storage`. What another version stored may no longer fit."""
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            state = cls(command, **json.loads(stored or ""))
            if state.fields and (command in TRAINING_COMMANDS) == ("stage" in state.values):
                return state
        return cls.initial(command)

    @property
    def fields(self) -> dict[str, FormField]:
        return form_fields(self.command, self.values)

    @property
    def layout(self) -> tuple[Any, ...]:
        """What decides which controls are shown."""
        return self.values.get("stage"), self.values.get("finetuning_type"), self.section

    def edited(self, controls: Mapping[str, Any]) -> "FormState":
        """With the controls' present values.

        An untouched field keeps even a default value, since other defaults may depend on its
        being given.
        """
        values, fields = dict(self.values), self.fields
        for key in (key for key in controls if key in fields):
            entered = fields[key].entered(controls[key])
            if entered != fields[key].entered(fields[key].shown(values.get(key))):
                values[key] = entered
        if "stage" in values and controls.get("stage") in STAGES:
            values["stage"] = controls["stage"]
        values = {key: value for key, value in values.items() if value is not None}
        texts: dict[str, Any] = {box: controls[box] or "" for box in BOXES if box in controls}
        return replace(self, values=values, **texts)

    def filled(self) -> "FormState":
        """With the other keys translated to ours, and moved into the fields that exist for them."""
        if not (pasted := read_other_keys(self.other_keys)):
            return self
        staged = self
        if self.command in TRAINING_COMMANDS:
            stage = named_stage(with_choices([{"stage": self.values["stage"]}, pasted]))
            staged = replace(self, values=self.values | {"stage": stage})
        own = staged._field_keys()
        before = _translated(self.command, own)
        with _logged() as lines:
            after = _translated(self.command, own, pasted)
        named = pasted.keys() - {"stage"}
        changes = {k: v for k, v in after.items() if k in named or before.get(k) != v}
        kept = {k: v for k, v in staged.values.items() if k in after or k not in before}
        state = replace(self, values=kept, note="\n".join(lines))._holding(changes)
        is_same = state.values == self.values and read_other_keys(state.other_keys) == pasted
        return self if is_same else state

    def submission(self) -> Submission:
        """Refuses other keys that would replace a value that a field shows."""
        state = self.filled()
        shown = {key: as_line(self.values[key]) for key in self._shown_keys()}
        if replaced := [k for k, text in shown.items() if as_line(state.values.get(k)) != text]:
            raise UserError(
                f"The other keys replace {some_of(replaced)} in the form. "
                "Check the form, and press the button again."
            )
        keys = state._field_keys() | read_other_keys(state.other_keys)
        return Submission(self.command, keys, read_variables(self.variables))

    def for_storage(self, typing_in: str | None = None) -> str:
        """JSON without secrets, for the browser. The other keys are left out: secrets go there.

        So is a URI that is still being typed, whose password shows as one only once `@` follows.
        """
        variables: dict[str, str] = {}
        with suppress(UserError):
            variables = read_variables(self.variables)
        public = Submission(self.command, self.values, variables).public

        def is_safe(value: Any, control: str) -> bool:
            text = as_line(value)
            return not (_MAY_HOLD_SECRET.search(text) or (control == typing_in and "://" in text))

        values = {key: value for key, value in public.keys.items() if is_safe(value, key)}
        variables = {
            name: value
            for name, value in public.variables.items()
            if _HARMLESS_VARIABLE.fullmatch(name) and is_safe(value, "variables")
        }
        return json.dumps(
            {"values": values, "variables": write_variables(variables), "section": self.section}
        )

    def _shown_keys(self) -> list[str]:
        """The keys that have a value and a control, in the form's order."""
        fields = self.fields
        common = (key for key in COMMON_KEYS[self.command] if key in fields)
        return [key for key in dict.fromkeys(["stage", *common, *fields]) if key in self.values]

    def _field_keys(self) -> Keys:
        fields = self.fields
        return {
            key: fields[key].parsed(self.values[key]) if key in fields else self.values[key]
            for key in self._shown_keys()
        }

    def _holding(self, keys: Keys) -> "FormState":
        """With each key in its field. One with no field, or with an empty value, is in the box."""
        others, values = as_text(keys), dict(self.values)
        if self.command in TRAINING_COMMANDS:
            values["stage"] = others.pop("stage", values.get("stage"))
            if "finetuning_type" in others:
                values["finetuning_type"] = as_line(others["finetuning_type"])
        for key, entry in form_fields(self.command, values).items():
            if key in others and as_line(others[key]):
                values[key] = others.pop(key)
                if entry.option.type is bool:
                    switch(key, values[key])  # a checkbox could not show a wrong value
            elif key in others:
                values.pop(key, None)
        return replace(self, values=values, other_keys=as_yaml(others) if others else "")


def _translated(command: str, *layers: Keys) -> Keys:
    """The layers as the command reads them, with a sweep's keys named as their fields are."""
    if command in TRAINING_COMMANDS:
        keys = translate.for_training(with_choices(layers), is_one_run=command == "train")
    elif command == "eval":
        keys = eval_keys(layers)
    else:
        config = ExportConfig if command == "export" else ServeConfig
        keys = translate.for_command(config, with_choices(layers))
    if isinstance(keys.get("sweep"), dict):
        keys |= {f"sweep.{key}": value for key, value in keys.pop("sweep").items()}
    return keys


@contextmanager
def _logged() -> Iterator[list[str]]:
    """Collects what this thread logs about a config."""
    lines: list[str] = []
    thread, logger = threading.get_ident(), logging.getLogger("raytune_llm.config")

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                lines.append(redact(record.getMessage()))

    logger.addHandler(collector := Collector())
    try:
        yield lines
    finally:
        logger.removeHandler(collector)
