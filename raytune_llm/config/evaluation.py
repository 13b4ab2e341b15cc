"""Settings of evaluation during training, of best-model selection and of experiment trackers."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import (
    Unused,
    changed,
    option,
    require_count_or_share,
    require_package,
)
from raytune_llm.errors import UserError

Tracker = Literal["none", "tensorboard", "wandb", "mlflow", "swanlab"]

_BEST_MODEL_KEYS = ("load_best_model_at_end", "early_stopping_steps")
TRACKER_PACKAGES = {
    "tensorboard": "tensorboardX",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "swanlab": "swanlab",
}


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    eval_dataset: tuple[str, ...] = option(
        (), help="Datasets to evaluate on, named as in `dataset`."
    )
    eval_split: str | None = option(
        None,
        help="Split of `eval_dataset` (default: the first of validation, test and train that it "
        "has).",
    )
    val_size: float = option(
        0.0,
        help="Rows of `dataset` to hold out for evaluation, instead of `eval_dataset`: a count, "
        "or below 1 a fraction.",
        ge=0,
    )
    eval_steps: int | float | None = option(
        None,
        help="Steps between evaluations, or below 1 a fraction of all steps (default: one epoch).",
        gt=0,
    )
    eval_on_start: bool = option(False, help="Also evaluate before the first step.")
    do_train: bool = option(
        True, help="Whether to train. If false, only evaluate or predict, and save no model."
    )
    do_eval: bool | None = option(
        None,
        help="Evaluate after each epoch and at the end (default: on if there is evaluation data).",
    )
    do_predict: bool = option(
        False, help="Write the final model's metrics for each evaluation row."
    )
    load_best_model_at_end: bool = option(
        False, help="Save the model from the best evaluation, instead of the last one."
    )
    early_stopping_steps: int | None = option(
        None, help="Stop after this many evaluations without improvement.", ge=1
    )
    metric_for_best_model: str = option(
        "loss",
        help="Metric that `load_best_model_at_end` and `early_stopping_steps` compare. "
        "In a run with rewards, the default is reward.",
        min_length=1,
    )
    greater_is_better: bool | None = option(
        None,
        help="Whether a higher `metric_for_best_model` is better (default: false for a loss, a "
        "perplexity, a divergence, a length or the rejected responses' reward, else true).",
    )

    @property
    def has_rows(self) -> bool:
        return bool(self.eval_dataset or self.val_size)

    @property
    def seeks_best(self) -> bool:
        return self.load_best_model_at_end or bool(self.early_stopping_steps)


@dataclass(frozen=True, kw_only=True)
class PredictSettings:
    predict_with_generate: bool = option(
        False,
        help="Generate a response to each evaluation row with the final model, and score BLEU and "
        "ROUGE.",
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    report_to: tuple[Tracker, ...] = option(
        (), help="Experiment trackers to log to: any of tensorboard, wandb, mlflow and swanlab."
    )
    run_name: str | None = option(
        None, help="Name of the run in experiment trackers (default: its folder's name)."
    )
    callbacks: tuple[str, ...] = option(
        (),
        help="Functions that the driver calls with each logged record, as file.py:function. One "
        'that returns "stop" ends the run.',
        code=True,
    )

    @property
    def trackers(self) -> list[str]:
        return [name for name in dict.fromkeys(self.report_to) if name != "none"]


def is_better_low(metric: str) -> bool:
    """Whether a lower value of this metric is better, when `greater_is_better` is unset."""
    endings = ("loss", "perplexity", "divergence", "kl", "rewards/rejected")
    return metric.endswith(endings) or metric.startswith(("loss/", "completions/"))


def check_evaluation(evaluation: EvalSettings, has_dataset: bool) -> Unused:
    require_count_or_share("eval_steps", evaluation.eval_steps or 0)
    if evaluation.eval_dataset and evaluation.val_size:
        raise UserError("`eval_dataset` and `val_size` exclude each other. Keep one of them.")
    if not has_dataset and (evaluation.do_train or not evaluation.eval_dataset):
        raise UserError(
            "`dataset` is required: files, folders, globs, URIs, hub ids or registry names."
        )
    if not evaluation.has_rows:
        needing = ("eval_steps", "eval_on_start", "do_eval", "do_predict", *_BEST_MODEL_KEYS)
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
    require_count_or_share("val_size", evaluation.val_size)

    unused: Unused = {}
    if not evaluation.seeks_best:
        keys = changed(evaluation, "metric_", "greater_")
        unused |= dict.fromkeys(keys, f"neither `{'` nor `'.join(_BEST_MODEL_KEYS)}` is set")
    if not evaluation.do_train:
        keys = changed(evaluation, *_BEST_MODEL_KEYS)
        keys += ["dataset"] * bool(has_dataset and evaluation.eval_dataset)
        unused |= dict.fromkeys(keys, "`do_train` is false")
    if not evaluation.eval_dataset:
        unused |= dict.fromkeys(changed(evaluation, "eval_split"), "`eval_dataset` is not set")
    return unused


def check_reports(reports: ReportSettings) -> Unused:
    if not all(":" in name for name in reports.callbacks):
        raise UserError(
            "`callbacks` takes your own functions, as file.py:function. For other tools' "
            "callbacks, `report_to` and `early_stopping_steps` are the nearest."
        )
    for name in reports.trackers:
        require_package(TRACKER_PACKAGES[name], f"`report_to: {name}`", name)
    keys = [] if reports.trackers else changed(reports, "run_name")
    return dict.fromkeys(keys, "`report_to` is not set")
