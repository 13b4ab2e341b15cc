"""A choice may be written in any case, as in `--stage SFT` or `finetuning_type: LoRA`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raytune_llm.config.commands import COMMANDS
from raytune_llm.config.inputs import Keys, merge
from raytune_llm.config.option import choices_of, options_of
from raytune_llm.config.peers.spellings import RENAMES, RENAMES_OUTSIDE_TRAINING, VALUES
from raytune_llm.config.rewards import BUILT_IN_REWARDS
from raytune_llm.config.stages import STAGES
from raytune_llm.config.zero import PRESETS

_CLOSED = {"stage", "eval_strategy", "save_strategy"} | {
    name
    for config in (STAGES | COMMANDS).values()
    for name, option in options_of(config).items()
    if choices_of(option)
}
# These also take names whose case matters: files, functions and modules.
_IS_CHOICE: dict[str, Callable[[str], bool]] = {
    "deepspeed": lambda name: name in PRESETS,
    "lora_target": lambda name: name in ("all", "default", *VALUES["lora_target"]),
    "pref_loss": lambda name: ":" not in name,
    "reward_funcs": lambda name: name in BUILT_IN_REWARDS,
    "template": lambda name: not name.endswith((".jinja", ".jinja2", ".j2")),
}
_OURS = {key: rename.ours for key, rename in (RENAMES | RENAMES_OUTSIDE_TRAINING).items()}


def in_lower_case(value: Any, is_choice: Callable[[str], bool] = lambda name: True) -> Any:
    """A text, or each item of a list, if it is a choice."""
    if isinstance(value, list | tuple):
        return type(value)(in_lower_case(item, is_choice) for item in value)
    if not isinstance(value, str):
        return value
    items = value.split(",")
    return ",".join(item.lower() if is_choice(item.strip().lower()) else item for item in items)


def as_choice(key: str, value: Any) -> Any:
    """The value of one of our keys or a peer's, with any choice spelled as we list it."""
    ours = _OURS.get(key, key)
    if ours in _IS_CHOICE:
        return in_lower_case(value, _IS_CHOICE[ours])
    return in_lower_case(value) if ours in _CLOSED else value


def with_choices(layers: Iterable[Mapping[str, Any]]) -> list[Keys]:
    """The rules for peers' keys compare values, so this comes before them."""
    return [{key: as_choice(key, value) for key, value in merge(each).items()} for each in layers]
