"""The settings that say what is evaluated, what follows from it, and who is told."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option

Tracker = Literal["none", "tensorboard", "wandb", "mlflow", "swanlab"]

TRACKER_PACKAGES = {
    "tensorboard": "tensorboardX",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "swanlab": "swanlab",
}


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    eval_dataset: tuple[str, ...] = option((), help="What to evaluate on, named as `dataset` is.")
    eval_split: str | None = option(
        None, help="Its split (default: the first of validation, test and train that it has)."
    )
    val_size: float = option(
        0.0, help="Rows of `dataset` to hold out instead: a count, or below 1 a share.", ge=0
    )
    eval_steps: int | float | None = option(
        None,
        help="Steps between evaluations, or below 1 a share of all steps (default: an epoch).",
        gt=0,
    )
    eval_on_start: bool = option(False, help="Evaluate before the first step too.")
    do_train: bool = option(True, help="If false, only evaluate or predict, and save no model.")
    do_eval: bool | None = option(
        None, help="Evaluate after each epoch and at the end (default: if there are rows for it)."
    )
    do_predict: bool = option(False, help="Write the final model's figures for each evaluated row.")
    load_best_model_at_end: bool = option(False, help="Save the model of the best evaluation.")
    early_stopping_steps: int | None = option(
        None, help="Stop after this many evaluations with no new best.", ge=1
    )
    metric_for_best_model: str = option("loss", help="What those two go by.", min_length=1)
    greater_is_better: bool | None = option(
        None,
        help="Its direction (default: down for a loss, a perplexity, a divergence, a length or the "
        "rejected answers' reward, else up).",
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
        False, help="Have the final model answer the evaluated rows, and score BLEU and ROUGE."
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    report_to: tuple[Tracker, ...] = option(
        (), help="Any of tensorboard, wandb, mlflow and swanlab."
    )
    run_name: str | None = option(None, help="The run's name there (default: its folder's).")

    @property
    def trackers(self) -> list[str]:
        return [name for name in dict.fromkeys(self.report_to) if name != "none"]


def is_better_low(metric: str) -> bool:
    endings = ("loss", "perplexity", "divergence", "kl", "rewards/rejected")
    return metric.endswith(endings) or metric.startswith(("loss/", "completions/"))
