"""A form's fields: which options it shows, and the Gradio control for each."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from typing import Any, get_origin

import gradio as gr

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.model import TUNER_KEYS, ModelSettings
from raytune_llm.config.option import choices_of
from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.peers.values import names, plain
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.ui.page import option_help
from raytune_llm.ui.submission import TRAINING_COMMANDS
from raytune_llm.ui.text import as_line, as_text, as_yaml

_MULTILINE_KEYS = ("default_system", "sweep.space")  # edited in a text area


@dataclass(frozen=True)
class FormField:
    """One config option, as a form shows it."""

    key: str
    section: type
    option: Field[Any]
    default: Any

    def control(self, value: Any, suggested: Sequence[str] | None, lang: str) -> Any:
        """Creates the control for the option's type. `suggested` values make it a dropdown."""
        kind, choices = self.option.type, list(suggested or choices_of(self.option))
        shown: dict[str, Any] = {
            "label": self.key,
            "info": option_help(self.section, self.option, lang),
            "elem_id": f"key-{self.key}",
            "min_width": 260,
            "interactive": True,
        }
        shown["value"] = self.shown(value)
        if kind is bool:
            return gr.Checkbox(**shown)
        if kind == bool | None:
            choices = ["true", "false"]
        if choices or suggested is not None:
            if get_origin(kind) is tuple:
                shown |= {"multiselect": True, "value": list(as_list(value))}
            else:
                choices = [""] * (self.default is None) + choices
                shown["value"] = shown["value"] or self._default_text
            return gr.Dropdown(choices, allow_custom_value=True, **shown)
        if self.key in _MULTILINE_KEYS:
            return gr.Textbox(lines=2, **shown)
        return gr.Textbox(placeholder=self._default_text, max_lines=1, **shown)

    def shown(self, value: Any) -> Any:
        """A value as a checkbox or a text box holds it."""
        if self.option.type is bool:
            return plain(self.default if value is None else value) == "1"
        if self.key in _MULTILINE_KEYS and isinstance(value, dict):
            return as_yaml(value)
        return "" if value is None else as_line(value)

    def entered(self, value: Any) -> Any:
        """A control's value as text. None if it is empty or the default: the key is left out."""
        if isinstance(value, str) and self.key not in _MULTILINE_KEYS:
            value = value.strip()
        is_default = as_line(value) == self._default_text
        return None if is_default or value in (None, "", []) else as_text(value)

    def parsed(self, typed: Any) -> Any:
        kind = self.option.type
        is_mapping = get_origin(kind) is dict or is_dataclass(kind)
        return dict(as_mapping(typed, self.key)) if is_mapping else typed

    @property
    def _default_text(self) -> str:
        is_unset = self.default in (MISSING, None) or is_dataclass(self.default)
        return "" if is_unset else as_line(self.default)


_TRAINING_KEYS = """
    model_name_or_path adapter_name_or_path template dataset val_size cutoff_len
    finetuning_type lora_rank learning_rate num_train_epochs max_steps global_batch_size
    pref_loss pref_beta loss_type beta lmbda reward_model reward_funcs teacher_model
    num_generations max_completion_length num_workers resources_per_worker deepspeed output_dir
"""
# Shown at the top of each command's form, if its stage has them.
COMMON_KEYS = {
    "train": names(_TRAINING_KEYS),
    "sweep": names(f"sweep.space sweep.num_samples sweep.metric {_TRAINING_KEYS}"),
    "eval": names(
        "model_name_or_path adapter_name_or_path template task task_dir n_shot dataset "
        "reward_funcs max_new_tokens max_samples num_workers save_dir"
    ),
    "export": names(
        "model_name_or_path adapter_name_or_path template export_dir export_size export_gguf"
    ),
    "chat": names("model_name_or_path adapter_name_or_path template"),
}
_TUNER_SPECIFIC_KEYS = {key for keys in TUNER_KEYS.values() for key in keys} | {"loraplus_lr_ratio"}


def form_fields(command: str, values: Mapping[str, Any]) -> dict[str, FormField]:
    """The command's fields by key, for the stage and the tuner that are chosen in `values`.

    Secrets get no field, because a field's value is stored.
    """
    sections: list[Any] = [ModelSettings, TemplateSettings, SamplerSettings]
    defaults, unused = {}, set()
    if command in TRAINING_COMMANDS:
        config, tuner = STAGES[values.get("stage", "sft")], values.get("finetuning_type", "lora")
        sections = [SweepSettings] * (command == "sweep") + [s.type for s in fields(config)]
        used = TUNER_KEYS.get(tuner, set()) | ({"loraplus_lr_ratio"} if tuner == "lora" else set())
        defaults, unused = config.defaults, _TUNER_SPECIFIC_KEYS - used
    elif command in COMMANDS:
        sections = [section.type for section in fields(COMMANDS[command])]
    found = (
        FormField(
            "sweep." * (section is SweepSettings) + option.name,
            section,
            option,
            defaults.get(option.name, option.default),
        )
        for section in sections
        for option in fields(section)
        if option.repr and option.name not in unused
    )
    return {entry.key: entry for entry in found}
