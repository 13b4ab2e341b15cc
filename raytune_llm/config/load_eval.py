"""From what the user gave `eval` to a checked config for each model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raytune_llm.config.benchmark import EvalConfig, OutputSettings
from raytune_llm.config.checks import warn_of_unused
from raytune_llm.config.choices import with_choices
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import new_run_folder
from raytune_llm.config.option import changed, is_url, output_path, user_path
from raytune_llm.config.parse import as_list, parse
from raytune_llm.config.peers import translate
from raytune_llm.config.reward_checks import check_rewards, refuse_password
from raytune_llm.config.serve_checks import check_speaking
from raytune_llm.errors import UserError

# As `train` calls them.
_SPELLINGS = {"eval_dataset": "dataset", "eval_split": "split", "output_dir": "save_dir"}


def load_eval_configs(*layers: Mapping[str, Any]) -> list[EvalConfig]:
    keys = eval_keys(layers)
    first, *others = _models(keys.get("model_name_or_path"))
    config: EvalConfig = parse(EvalConfig, keys | ({"model_name_or_path": first} if first else {}))
    if others and config.model.adapter_name_or_path:
        raise UserError(
            "`adapter_name_or_path` is for one model. To compare adapters, name their folders in "
            "`model_name_or_path`."
        )
    _check(config)
    folder = output_path("save_dir", config.output.save_dir or new_run_folder("eval"))
    config = replace(config, output=OutputSettings(save_dir=folder))
    models = [replace(config.model, model_name_or_path=name) for name in (first, *others)]
    return [replace(config, model=model) for model in models]


def eval_keys(layers: Iterable[Mapping[str, Any]]) -> Keys:
    """The layers as one, in our spelling."""
    return translate.for_command(EvalConfig, map(_respelled, with_choices(layers)))


def _respelled(layer: Mapping[str, Any]) -> Keys:
    for theirs, ours in _SPELLINGS.items():
        if theirs in layer and ours in layer:
            raise UserError(f"In `eval`, `{theirs}` and `{ours}` say the same. Keep one.")
    return {_SPELLINGS.get(key, key): value for key, value in layer.items()}


def _models(given: Any) -> list[Any]:
    if isinstance(given, str) and user_path(given).exists():  # its name may have a comma
        return [given]
    listed = as_list(given) or [None]
    names = listed if isinstance(listed, list) else [listed]
    names = [name if isinstance(name, bool | None) else str(name) for name in names]
    if len(set(names)) < len(names):
        raise UserError("`model_name_or_path` names a model twice.")
    return names


def _check(config: EvalConfig) -> None:
    check_speaking(config)
    if bool(config.exam.task) == bool(config.data.dataset):
        raise UserError(
            "Give `task` for a multiple-choice benchmark, or `eval_dataset` for rows to answer, "
            "and not both."
        )
    if config.exam.task:
        sections = config.generation, config.prediction, config.rewards, config.servers
        idle = [key for section in (*sections, config.data) for key in changed(section)]
        idle = [key for key in idle if key not in ("split", "max_samples")]
        warn_of_unused(dict.fromkeys(idle, "`task` compares the options' letters"))
        return
    for url in filter(is_url, config.rewards.reward_model):
        refuse_password(url)
    unused = check_rewards(config.rewards, config.generation.max_new_tokens)
    warn_of_unused(unused | dict.fromkeys(changed(config.exam), "`task` is not set"))
