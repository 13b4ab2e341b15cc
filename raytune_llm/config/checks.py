"""Keys that contradict each other, and keys that others leave without effect."""

import logging

from raytune_llm.config.evaluation import TRACKER_PACKAGES
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.model_checks import (
    check_generation,
    check_training,
    require_package,
    unused_in_training,
)
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import Unused, changed
from raytune_llm.config.preference import check_pair_losses
from raytune_llm.config.settings import Deployment
from raytune_llm.config.stages import PairConfig, SftConfig, check_best_metric, check_step_size
from raytune_llm.config.train_config import PROMPTS, TrainConfig
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

_SEEKING_BEST = ("load_best_model_at_end", "early_stopping_steps")


def check_config(config: TrainConfig) -> None:
    _check_run(config)
    _check_workers(config)
    check_training(config)
    if config.batch.global_batch_size:
        check_step_size(config, config.batch.global_batch_size)
    check_best_metric(config)
    unused_in_losses: Unused = {}
    if isinstance(config, PairConfig):
        unused_in_losses = check_pair_losses(config.stage, config.pair)
    for check in (_check_evaluation, _check_rows, _check_mixing, _check_streaming):
        check(config)
    if isinstance(config, SftConfig):
        warn_of_unused(_check_prediction(config))
    if isinstance(config, OnlineConfig):
        warn_of_unused(config.check())
    warn_of_unused(unused_in_training(config) | _unused_in_roles(config) | unused_in_losses)
    warn_of_unused(_unused_in_run(config) | _unused_in_data(config))


def warn_of_unused(reasons: Unused) -> None:
    for key, reason in reasons.items():
        log.warning("`%s` has no effect, because %s.", key, reason)


def _check_run(config: TrainConfig) -> None:
    _require_count_or_share("warmup_steps", config.optimizer.warmup_steps)
    _require_count_or_share("logging_steps", config.run.logging_steps)
    _require_count_or_share("save_steps", config.run.save_steps)
    _require_count_or_share("eval_steps", config.evaluation.eval_steps or 0)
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


def _check_workers(config: TrainConfig) -> None:
    cluster, team = config.cluster, config.cluster.sequence_parallel_size
    for name, amount in cluster.resources_per_worker.items():
        if amount < 0:
            raise UserError(f"`resources_per_worker.{name}` cannot be negative.")
    if cluster.resources_per_worker.get("GPU", 0) > 1:
        raise UserError("A worker trains on one GPU. Raise `num_workers` to use more of them.")
    if any((role.num_gpus or 0) > 1 for role in config.deployed.values()):
        raise UserError("In training, a replica has one GPU at most. Raise `num_replicas`.")
    fewest, most = cluster.worker_range or (team, team)
    if not 1 <= fewest <= most:
        raise UserError("`num_workers` must be at least 1, or a rising range such as 2-8.")
    if fewest % team or most % team:
        raise UserError(f"`num_workers` must be a multiple of `sequence_parallel_size` {team}.")
    if team > 1 and config.forward.shift_attn:
        raise UserError(
            "`shift_attn` and `sequence_parallel_size` both divide the heads. Keep one."
        )


def _check_evaluation(config: TrainConfig) -> None:
    evaluation = config.evaluation
    if evaluation.eval_dataset and evaluation.val_size:
        raise UserError("`eval_dataset` and `val_size` exclude each other. Keep one of them.")
    if not config.data.dataset and (evaluation.do_train or not evaluation.eval_dataset):
        raise UserError(
            "`dataset` is required: files, folders, globs, URIs, hub ids or registry names."
        )
    if not evaluation.has_rows:
        needing = ("eval_steps", "eval_on_start", "do_eval", "do_predict", *_SEEKING_BEST)
        asked = [key for key in needing if getattr(evaluation, key)]
        asked += changed(evaluation, "do_train")
        if asked:
            raise UserError(
                f"`{asked[0]}` needs rows to evaluate. Set `val_size` or `eval_dataset`."
            )
    if evaluation.seeks_best and evaluation.do_eval is False and not evaluation.eval_steps:
        raise UserError(
            "There is no best model without evaluations. Set `do_eval` or `eval_steps`."
        )
    _require_count_or_share("val_size", evaluation.val_size)


def _check_prediction(config: SftConfig) -> Unused:
    if not config.predicts_text:
        return dict.fromkeys(changed(config.generation), "`predict_with_generate` is off")
    if not config.evaluation.has_rows:
        raise UserError("`predict_with_generate` needs `val_size` or `eval_dataset`.")
    return check_generation(config.generation)


def _require_count_or_share(key: str, value: float) -> None:
    if value > 1 and value != int(value):
        raise UserError(f"`{key}` cannot be {value}. Give a whole number, or a share below 1.")


def _check_rows(config: TrainConfig) -> None:
    length = config.length
    if length.reserved_label_len >= length.cutoff_len:
        raise UserError("`reserved_label_len` leaves no room for a prompt. Raise `cutoff_len`.")
    if length.truncation_strategy == "split" and config.row_kind not in ("text", "supervised"):
        raise UserError(f"{config.stage} cannot split a row. Choose another `truncation_strategy`.")
    if config.order.packing and config.row_kind in PROMPTS:
        raise UserError(f"`packing` needs to know the answers, and {config.stage} samples them.")
    if len(config.masking.asked) > 1:
        raise UserError(
            "`mask_history`, `train_on_prompt` and `loss_scale` ask for different tokens to be "
            "trained. Keep one of them."
        )


def _check_mixing(config: TrainConfig) -> None:
    weights, datasets = config.order.interleave_probs, len(config.data.dataset)
    if not weights:
        return
    if config.order.mix_strategy == "concat":
        raise UserError("`interleave_probs` needs a `mix_strategy` such as interleave_over.")
    if len(weights) != datasets or min(weights) <= 0:
        raise UserError(f"`interleave_probs` needs {datasets} weights above 0, one per dataset.")


def _check_streaming(config: TrainConfig) -> None:
    if not config.data.streaming:
        return
    if config.run.max_steps < 0 and config.evaluation.do_train:
        raise UserError("`streaming` does not count the rows first, so it needs `max_steps`.")
    if 0 < config.evaluation.val_size < 1:
        raise UserError("Under `streaming`, `val_size` must be a number of rows, not a share.")
    needs_every_row = {
        "tokenized_path": config.data.tokenized_path,
        "num_samples": config.order.num_samples,
    }
    for key, value in needs_every_row.items():
        if value:
            raise UserError(f"`{key}` needs every row, and `streaming` is on. Keep one of them.")


def _unused_in_roles(config: TrainConfig) -> Unused:
    unused: Unused = {}
    if not config.reference.is_own_model:
        unused |= dict.fromkeys(changed(config.reference), "`ref_model` is not set")
    for role, given in vars(config.deployments).items():
        if given not in (Deployment(), Deployment(local=True)) and role not in config.roles:
            unused[f"deployments.{role}"] = "this run has no such model of its own"
        elif given.local:
            unused |= {
                f"deployments.{role}.{key}": "it is `local`" for key in changed(given, "num_")
            }
    return unused


def _unused_in_run(config: TrainConfig) -> Unused:
    unused: Unused = {}
    if config.batch.global_batch_size and not _counts_micro_batches(config):
        unused |= dict.fromkeys(changed(config.batch, "gradient_"), "`global_batch_size` is set")
    if not config.evaluation.seeks_best:
        keys = changed(config.evaluation, "metric_", "greater_")
        unused |= dict.fromkeys(keys, f"neither `{'` nor `'.join(_SEEKING_BEST)}` is set")
    if not config.evaluation.do_train:
        keys = changed(config.evaluation, *_SEEKING_BEST)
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


def _unused_in_data(config: TrainConfig) -> Unused:
    data, order, evaluation = config.data, config.order, config.evaluation
    cuts = config.length.truncation_strategy in ("left", "right")
    needs = {
        "overwrite_cache": (data, data.tokenized_path, "`tokenized_path` is not set"),
        "preprocessing_num_workers": (data, not data.streaming, "`streaming` is on"),
        "reserved_label_len": (config.length, cuts, "`truncation_strategy` is not left or right"),
        "mix_strategy": (order, len(data.dataset) > 1, "there is one dataset"),
        "buffer_size": (order, data.streaming, "without `streaming` all rows are shuffled"),
        "eval_split": (evaluation, evaluation.eval_dataset, "`eval_dataset` is not set"),
    }
    return {
        key: reason
        for key, (section, is_met, reason) in needs.items()
        if changed(section, key) and not is_met
    }
