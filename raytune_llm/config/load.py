"""From a file's keys and the flags to a checked config, for each command.

Each `load_*` function takes layers of keys, of which a later one wins. It translates other tools'
keys (`peers`), parses them into typed sections (`parse`), fills in defaults and runs the checks.
Nothing here imports torch, so a mistake shows within a second.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raytune_llm.config.benchmark import (
    EvalConfig,
    OutputSettings,
    check_eval,
    with_given_generation,
)
from raytune_llm.config.commands import ExportConfig, check_export
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.inputs import Keys
from raytune_llm.config.option import (
    options_of,
    warn_of_unused,
)
from raytune_llm.config.parse import as_list, parse, with_choices
from raytune_llm.config.paths import new_run_folder, output_path, user_folder, user_path
from raytune_llm.config.peers import translate
from raytune_llm.config.sampling import FILLS_CONTEXT
from raytune_llm.config.serve import InferConfig, ServeConfig, check_infer, check_serving
from raytune_llm.config.stages import (
    STAGES,
    check_config,
)
from raytune_llm.config.train_config import (
    TrainConfig,
)
from raytune_llm.errors import UserError

# `eval` also accepts these names from `train`.
_EVAL_ALIASES = {"eval_dataset": "dataset", "eval_split": "split", "output_dir": "save_dir"}


def load_train_config(*layers: Mapping[str, Any]) -> TrainConfig:
    """The config of the stage that `stage` names."""
    keys = translate.for_training(with_choices(layers), is_one_run=True)
    if keys.pop("sweep", None):
        warn_of_unused({"sweep": "only `raytune-llm sweep` searches"})
    stage = str(keys.pop("stage", "sft"))
    _refuse_other_stages(keys, stage)
    config = with_defaults(parse(STAGES[stage], STAGES[stage].defaults | keys), keys)
    check_config(config)
    return config


def load_serve_config(*layers: Mapping[str, Any]) -> ServeConfig:
    config: ServeConfig = _parsed(ServeConfig, ({"max_new_tokens": FILLS_CONTEXT}, *layers))
    check_serving(config)
    return config


def load_infer_config(*layers: Mapping[str, Any]) -> InferConfig:
    config: InferConfig = _parsed(InferConfig, layers)
    check_infer(config)
    return config


def load_export_config(*layers: Mapping[str, Any]) -> ExportConfig:
    config: ExportConfig = _parsed(ExportConfig, layers)
    check_export(config)
    return config


def load_eval_configs(*layers: Mapping[str, Any]) -> list[EvalConfig]:
    """One config for each model that `model_name_or_path` lists."""
    keys = eval_keys(layers)
    if isinstance(tasks := keys.get("task"), list | tuple):
        keys["task"] = ",".join(map(str, tasks))
    first, *others = _model_names(keys.get("model_name_or_path"))
    config: EvalConfig = parse(EvalConfig, keys | ({"model_name_or_path": first} if first else {}))
    if others and config.model.adapter_name_or_path:
        raise UserError(
            "`adapter_name_or_path` is for one model. To compare adapters, name their folders in "
            "`model_name_or_path`."
        )
    check_eval(config)
    config = with_given_generation(config, keys)
    folder = output_path("save_dir", config.output.save_dir or new_run_folder("eval"))
    config = replace(config, output=OutputSettings(save_dir=folder))
    models = [replace(config.model, model_name_or_path=name) for name in (first, *others)]
    return [replace(config, model=model) for model in models]


def merged_keys(layers: Iterable[Mapping[str, Any]]) -> Keys:
    """The layers merged and translated but not parsed. A sweep adds each trial's keys to them."""
    return translate.for_training(with_choices(layers), is_one_run=False)


def eval_keys(layers: Iterable[Mapping[str, Any]]) -> Keys:
    """The layers of `eval`, merged and translated but not parsed."""
    return translate.for_command(EvalConfig, map(_without_aliases, with_choices(layers)))


def _parsed(config: type, layers: Iterable[Mapping[str, Any]]) -> Any:
    return parse(config, translate.for_command(config, with_choices(layers)))


def _refuse_other_stages(keys: Keys, stage: str) -> None:
    for key in keys:
        owners = [name for name, config in STAGES.items() if key in options_of(config)]
        if owners and stage not in owners:
            raise UserError(
                f"`{key}` is an option of {', '.join(owners)}, and the stage is {stage}. "
                "Remove it, or change `stage`."
            )


def with_defaults(config: TrainConfig, given: Keys) -> TrainConfig:
    """Fills in the defaults that depend on other options, and makes the run's paths absolute."""
    evaluation = config.evaluation
    only_evaluates = not config.data.dataset and (evaluation.do_eval or evaluation.do_predict)
    if only_evaluates and "do_train" not in given:
        evaluation = replace(evaluation, do_train=False)
    if config.has_rewards and evaluation.seeks_best and "metric_for_best_model" not in given:
        evaluation = replace(evaluation, metric_for_best_model="reward")
    if isinstance(config, GrpoConfig) and config.teacher.routes and "temperature" not in given:
        # A server scores at temperature 1, and its log-probs are compared with the student's.
        config = replace(config, rollout=replace(config.rollout, temperature=1.0))
    learning_rate = config.optimizer.learning_rate
    if learning_rate is None:
        learning_rate = 1e-5 if config.tuning.finetuning_type in ("full", "freeze") else 1e-4
    folder = output_path("output_dir", config.run.output_dir or new_run_folder(config.stage))
    given_start = str(config.run.resume_from_checkpoint or False)
    start = {"true": folder, "false": None}.get(given_start.lower(), user_folder(given_start))
    return replace(
        config,
        evaluation=evaluation,
        optimizer=replace(config.optimizer, learning_rate=learning_rate),
        run=replace(config.run, output_dir=folder, resume_from_checkpoint=start),
    )


def _without_aliases(layer: Mapping[str, Any]) -> Keys:
    for alias, key in _EVAL_ALIASES.items():
        if alias in layer and key in layer:
            raise UserError(f"In `eval`, `{alias}` and `{key}` say the same. Keep one.")
    return {_EVAL_ALIASES.get(key, key): value for key, value in layer.items()}


def _model_names(given: Any) -> list[Any]:
    if isinstance(given, str) and user_path(given).exists():  # its name may have a comma
        return [given]
    listed = as_list(given) or [None]
    names = listed if isinstance(listed, list) else [listed]
    names = [name if isinstance(name, bool | None) else str(name) for name in names]
    if len(set(names)) < len(names):
        raise UserError("`model_name_or_path` names a model twice.")
    return names
