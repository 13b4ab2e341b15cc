"""From what the user gave to a checked config. Nothing here takes longer than a blink."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raytune_llm.config.benchmark import EvalConfig, OutputSettings, check_eval
from raytune_llm.config.commands import ExportConfig
from raytune_llm.config.evaluation import TRACKER_PACKAGES
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.inputs import Keys
from raytune_llm.config.model import check_bits, unused_in_model
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import (
    Unused,
    changed,
    options_of,
    require_count_or_share,
    require_package,
    warn_of_unused,
)
from raytune_llm.config.parse import as_list, parse, with_choices
from raytune_llm.config.paths import new_run_folder, output_path, user_folder, user_path
from raytune_llm.config.peers import translate
from raytune_llm.config.preference import check_pair_losses
from raytune_llm.config.sampling import check_generation
from raytune_llm.config.serve import InferConfig, ServeConfig, check_infer, check_serving
from raytune_llm.config.stages import (
    STAGES,
    PairConfig,
    SftConfig,
    check_best_metric,
    check_step_size,
)
from raytune_llm.config.train_config import (
    BEST_MODEL_KEYS,
    TrainConfig,
    check_evaluation,
    check_mixing,
    check_rows,
    check_streaming,
    check_training,
    check_workers,
    unused_in_data,
    unused_in_roles,
    unused_in_training,
)
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError

# As `train` calls them.
_SPELLINGS = {"eval_dataset": "dataset", "eval_split": "split", "output_dir": "save_dir"}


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


def check_config(config: TrainConfig) -> None:
    _check_run(config)
    check_workers(config)
    check_training(config)
    if config.batch.global_batch_size:
        check_step_size(config, config.batch.global_batch_size)
    check_best_metric(config)
    unused_in_losses: Unused = {}
    if isinstance(config, PairConfig):
        unused_in_losses = check_pair_losses(config.stage, config.pair)
    for check in (check_evaluation, check_rows, check_mixing, check_streaming):
        check(config)
    if isinstance(config, SftConfig):
        warn_of_unused(_check_prediction(config))
    if isinstance(config, OnlineConfig):
        warn_of_unused(config.check())
    warn_of_unused(unused_in_training(config) | unused_in_roles(config) | unused_in_losses)
    warn_of_unused(_unused_in_run(config) | unused_in_data(config))


def _check_run(config: TrainConfig) -> None:
    require_count_or_share("warmup_steps", config.optimizer.warmup_steps)
    require_count_or_share("logging_steps", config.run.logging_steps)
    require_count_or_share("save_steps", config.run.save_steps)
    require_count_or_share("eval_steps", config.evaluation.eval_steps or 0)
    if config.run.save_strategy == "best" and not config.evaluation.seeks_best:
        raise UserError("`save_strategy: best` needs `load_best_model_at_end`.")
    if config.run.max_steps == 0:
        raise UserError("`max_steps` cannot be 0. Give a positive number, or -1 to count epochs.")
    if config.run.resume_only_model and not config.run.resume_from_checkpoint:
        raise UserError("`resume_only_model` needs `resume_from_checkpoint`.")
    is_uri = "://" in str(config.run.output_dir)
    if is_uri and isinstance(config, OnlineConfig) and config.servers.rollout_url:
        raise UserError("A vLLM server reads adapters from `output_dir`, so it cannot be a URI.")
    read_zero_config(config.cluster.deepspeed)
    for name in config.reports.trackers:
        require_package(TRACKER_PACKAGES[name], f"`report_to: {name}`", name)


def _check_prediction(config: SftConfig) -> Unused:
    if not config.predicts_text:
        return dict.fromkeys(changed(config.generation), "`predict_with_generate` is off")
    if not config.evaluation.has_rows:
        raise UserError("`predict_with_generate` needs `val_size` or `eval_dataset`.")
    return check_generation(config.generation)


def _unused_in_run(config: TrainConfig) -> Unused:
    unused: Unused = {}
    if config.batch.global_batch_size and not _counts_micro_batches(config):
        unused |= dict.fromkeys(changed(config.batch, "gradient_"), "`global_batch_size` is set")
    if not config.evaluation.seeks_best:
        keys = changed(config.evaluation, "metric_", "greater_")
        unused |= dict.fromkeys(keys, f"neither `{'` nor `'.join(BEST_MODEL_KEYS)}` is set")
    if not config.evaluation.do_train:
        keys = changed(config.evaluation, *BEST_MODEL_KEYS)
        keys += ["dataset"] * bool(config.data.dataset and config.evaluation.eval_dataset)
        unused |= dict.fromkeys(keys, "`do_train` is false")
    if not config.reports.trackers:
        unused |= dict.fromkeys(changed(config.reports, "run_name"), "`report_to` is not set")
    if config.row_kind == "text":
        unused |= dict.fromkeys(changed(config.chat), "pt trains on plain text")
    for kind in ("logging", "save"):
        if (strategy := getattr(config.run, f"{kind}_strategy")) != "steps":
            reason = f"`{kind}_strategy` is {strategy}"
            unused |= dict.fromkeys(changed(config.run, f"{kind}_steps"), reason)
    if config.run.max_steps > 0:
        unused |= dict.fromkeys(changed(config.run, "num_train_epochs"), "`max_steps` is set")
    return unused


def _counts_micro_batches(config: TrainConfig) -> bool:
    return isinstance(config, GrpoConfig) and bool(config.groups.steps_per_generation)


def load_eval_configs(*layers: Mapping[str, Any]) -> list[EvalConfig]:
    keys = eval_keys(layers)
    first, *others = _model_names(keys.get("model_name_or_path"))
    config: EvalConfig = parse(EvalConfig, keys | ({"model_name_or_path": first} if first else {}))
    if others and config.model.adapter_name_or_path:
        raise UserError(
            "`adapter_name_or_path` is for one model. To compare adapters, name their folders in "
            "`model_name_or_path`."
        )
    check_eval(config)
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


def _model_names(given: Any) -> list[Any]:
    if isinstance(given, str) and user_path(given).exists():  # its name may have a comma
        return [given]
    listed = as_list(given) or [None]
    names = listed if isinstance(listed, list) else [listed]
    names = [name if isinstance(name, bool | None) else str(name) for name in names]
    if len(set(names)) < len(names):
        raise UserError("`model_name_or_path` names a model twice.")
    return names
