"""Which settings a form shows, and in what order."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.model import TUNER_KEYS, ModelSettings
from raytune_llm.config.peers.untyped import names
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.settings import TemplateSettings
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.ui.fields import Entry
from raytune_llm.ui.launch import TRAINS

_OF_TRAINING = """
    model_name_or_path adapter_name_or_path template dataset val_size cutoff_len
    finetuning_type lora_rank learning_rate num_train_epochs max_steps global_batch_size
    pref_loss pref_beta loss_type beta lmbda reward_model reward_funcs teacher_model
    num_generations max_completion_length num_workers resources_per_worker deepspeed output_dir
"""
# Each form starts with those of these that it has.
COMMON = {
    "train": names(_OF_TRAINING),
    "sweep": names(f"sweep.space sweep.num_samples sweep.metric {_OF_TRAINING}"),
    "eval": names(
        "model_name_or_path adapter_name_or_path template task task_dir n_shot dataset "
        "reward_funcs max_new_tokens max_samples num_workers save_dir"
    ),
    "export": names("model_name_or_path adapter_name_or_path template export_dir export_size"),
    "chat": names("model_name_or_path adapter_name_or_path template"),
}
_OF_SOME_TUNER = {key for keys in TUNER_KEYS.values() for key in keys} | {"loraplus_lr_ratio"}


def entries(command: str, values: Mapping[str, Any]) -> dict[str, Entry]:
    """Those of the stage and the tuner in `values`. A secret has no field: it would be kept."""
    sections: list[Any] = [ModelSettings, TemplateSettings, SamplerSettings]
    defaults, unused = {}, set()
    if command in TRAINS:
        config, tuner = STAGES[values.get("stage", "sft")], values.get("finetuning_type", "lora")
        sections = [SweepSettings] * (command == "sweep") + [s.type for s in fields(config)]
        used = TUNER_KEYS.get(tuner, set()) | ({"loraplus_lr_ratio"} if tuner == "lora" else set())
        defaults, unused = config.defaults, _OF_SOME_TUNER - used
    elif command in COMMANDS:
        sections = [section.type for section in fields(COMMANDS[command])]
    found = (
        Entry(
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
