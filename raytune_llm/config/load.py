"""From what the user gave to a checked config. Nothing here takes longer than a blink."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from raytune_llm.config.checks import check_config, warn_of_unused
from raytune_llm.config.choices import with_choices
from raytune_llm.config.export import ExportConfig
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.inputs import Keys
from raytune_llm.config.model_checks import check_bits, unused_in_model
from raytune_llm.config.option import (
    changed,
    is_temporary_copy,
    options_of,
    output_path,
    user_folder,
)
from raytune_llm.config.parse import parse
from raytune_llm.config.peers import translate
from raytune_llm.config.serve import InferConfig, ServeConfig
from raytune_llm.config.serve_checks import check_infer, check_serving
from raytune_llm.config.stages import STAGES
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError


def load_train_config(*layers: Mapping[str, Any]) -> TrainConfig:
    """Later layers win over earlier ones."""
    keys = translate.for_training(with_choices(layers), is_one_run=True)
    if keys.pop("sweep", None):
        warn_of_unused({"sweep": "only `raytune-llm sweep` searches"})
    stage = str(keys.pop("stage", "sft"))
    _refuse_other_stages(keys, stage)
    config = _with_defaults(parse(STAGES[stage], STAGES[stage].defaults | keys), keys)
    check_config(config)
    return config


def load_serve_config(*layers: Mapping[str, Any]) -> ServeConfig:
    config: ServeConfig = _parsed(ServeConfig, layers)
    check_serving(config)
    return config


def load_infer_config(*layers: Mapping[str, Any]) -> InferConfig:
    config: InferConfig = _parsed(InferConfig, layers)
    check_infer(config)
    return config


def load_export_config(*layers: Mapping[str, Any]) -> ExportConfig:
    config: ExportConfig = _parsed(ExportConfig, layers)
    check_bits(config)
    export, unused = config.export, unused_in_model(config.model)
    if export.push_to_hub and (export.hub_model_id or "").count("/") != 1:
        raise UserError("`push_to_hub` needs `hub_model_id`, written as owner/name.")
    if export.push_to_hub and "://" in user_folder(export.export_dir):
        raise UserError("`push_to_hub` uploads from a disk, and `export_dir` is a URI.")
    if not export.push_to_hub:
        output_path("export_dir", export.export_dir)
        unused |= dict.fromkeys(changed(export, "hub_"), "`push_to_hub` is off")
    idle = changed(config.model, "flash_attn", "upcast_layernorm")
    unused |= dict.fromkeys(idle, "an export holds only weights")
    warn_of_unused(unused)
    return config


def saves_folder() -> str:
    """A Ray job under `--working-dir` runs in a copy that Ray deletes."""
    usual = "~/raytune-llm/saves" if is_temporary_copy("saves") else "saves"
    return os.environ.get("RAYTUNE_LLM_SAVES") or usual


def new_run_folder(name: str) -> str:
    root, mark, options = saves_folder().partition("?")
    return f"{root.rstrip('/')}/{name}-{datetime.now():%Y%m%d-%H%M%S}{mark}{options}"


def merged_keys(layers: Iterable[Mapping[str, Any]]) -> Keys:
    """The layers as one, in our spelling, for a sweep to add each trial's keys to."""
    return translate.for_training(with_choices(layers), is_one_run=False)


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


def _with_defaults(config: TrainConfig, given: Keys) -> TrainConfig:
    """Fill in the defaults that depend on other keys, and free paths of the working folder."""
    evaluation = config.evaluation
    only_evaluates = not config.data.dataset and (evaluation.do_eval or evaluation.do_predict)
    if only_evaluates and "do_train" not in given:
        evaluation = replace(evaluation, do_train=False)
    if config.rewards.count and evaluation.seeks_best and "metric_for_best_model" not in given:
        evaluation = replace(evaluation, metric_for_best_model="reward")
    if isinstance(config, GrpoConfig) and config.teacher.routes and "temperature" not in given:
        # A server scores at temperature 1, and its log-probs are compared with the student's.
        config = replace(config, rollout=replace(config.rollout, temperature=1.0))
    rate = config.optimizer.learning_rate
    if rate is None:
        rate = 1e-4 if config.tuning.makes_adapter else 1e-5
    folder = output_path("output_dir", config.run.output_dir or new_run_folder(config.stage))
    given_start = str(config.run.resume_from_checkpoint or False)
    start = {"true": folder, "false": None}.get(given_start.lower(), user_folder(given_start))
    return replace(
        config,
        evaluation=evaluation,
        optimizer=replace(config.optimizer, learning_rate=rate),
        run=replace(config.run, output_dir=folder, resume_from_checkpoint=start),
    )
