"""The table of stages, the configs of the offline ones, and the check of a whole config."""

from dataclasses import dataclass
from typing import Any, ClassVar

from raytune_llm.config.cluster import DeploymentSettings
from raytune_llm.config.data import (
    MaskSettings,
)
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import GkdConfig, OnlineConfig, PpoConfig
from raytune_llm.config.option import Unused, changed, option, warn_of_unused
from raytune_llm.config.preference import (
    CpoSettings,
    DpoSettings,
    KtoSettings,
    PairSettings,
    ReferenceSettings,
    RmSettings,
    SimpoSettings,
    check_pair_losses,
)
from raytune_llm.config.sampling import GenerationSettings, check_generation
from raytune_llm.config.train_config import TrainConfig, check_shared_sections
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class PtConfig(TrainConfig):
    stage = "pt"
    row_kind = "text"
    uses_dropout = True
    defaults: ClassVar[dict[str, Any]] = {"packing": True}


@dataclass(frozen=True, kw_only=True)
class SftSettings:
    loss_type: str = option(
        "cross_entropy",
        help="The SFT loss. Your own is file.py:function.",
        choices=("cross_entropy",),
        code=True,
    )


@dataclass(frozen=True, kw_only=True)
class SftConfig(TrainConfig):
    stage = "sft"
    row_kind = "supervised"
    uses_dropout = True

    sft: SftSettings
    mask: MaskSettings
    prediction: PredictSettings
    generation: GenerationSettings

    def check(self) -> Unused:
        if not self.predicts_text:
            return dict.fromkeys(changed(self.generation), "`predict_with_generate` is off")
        if not self.evaluation.has_rows:
            raise UserError("`predict_with_generate` needs `val_size` or `eval_dataset`.")
        return check_generation(self.generation)


@dataclass(frozen=True, kw_only=True)
class RmConfig(TrainConfig):
    stage = "rm"
    row_kind = "scored pair"

    rm: RmSettings


@dataclass(frozen=True, kw_only=True)
class PairConfig(TrainConfig):
    row_kind = "pair"

    pair: PairSettings

    def check(self) -> Unused:
        return check_pair_losses(self.stage, self.pair)


@dataclass(frozen=True, kw_only=True)
class DpoConfig(PairConfig):
    stage = "dpo"
    compares_log_probs = True

    pair: DpoSettings
    ref: ReferenceSettings
    serving: DeploymentSettings


@dataclass(frozen=True, kw_only=True)
class OrpoConfig(PairConfig):
    stage = "orpo"


@dataclass(frozen=True, kw_only=True)
class CpoConfig(PairConfig):
    stage = "cpo"

    pair: CpoSettings


@dataclass(frozen=True, kw_only=True)
class SimpoConfig(PairConfig):
    stage = "simpo"

    pair: SimpoSettings


@dataclass(frozen=True, kw_only=True)
class KtoConfig(TrainConfig):
    stage = "kto"
    row_kind = "labelled"
    compares_log_probs = True

    kto: KtoSettings
    ref: ReferenceSettings
    serving: DeploymentSettings


STAGES: dict[str, type[TrainConfig]] = {
    config.stage: config
    for config in (
        PtConfig,
        SftConfig,
        RmConfig,
        DpoConfig,
        KtoConfig,
        OrpoConfig,
        SimpoConfig,
        CpoConfig,
        PpoConfig,
        GrpoConfig,
        GkdConfig,
    )
}

_REWARDS = ["rewards/chosen", "rewards/rejected", "rewards/margins"]
_RANKING = ["accuracy", "rewards/accuracies", *_REWARDS]
_PER_SIDE = ["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"]
# The evaluation metrics of each kind of row, besides `loss`.
_METRICS = {
    "text": ["perplexity"],
    "scored pair": [*_RANKING, "center_rewards_loss"],
    "pair": [*_RANKING, *_PER_SIDE, "nll_loss", "log_odds_chosen", "log_odds_ratio"],
    "labelled": [*_REWARDS, *_PER_SIDE, "kl"],
}


def check_config(config: TrainConfig) -> None:
    """Raises UserError for options that contradict each other. Warns of those with no effect."""
    is_uri = "://" in str(config.run.output_dir)
    if is_uri and isinstance(config, OnlineConfig) and config.servers.rollout_url:
        raise UserError("A vLLM server reads adapters from `output_dir`, so it cannot be a URI.")
    unused = check_shared_sections(config)
    if size := config.batch.global_batch_size:
        check_step_size(config, size)
        # GRPO's `steps_per_generation` is counted in accumulation steps.
        if not (isinstance(config, GrpoConfig) and config.groups.steps_per_generation):
            keys = changed(config.batch, "gradient_")
            unused |= dict.fromkeys(keys, "`global_batch_size` is set")
    _check_best_metric(config)
    warn_of_unused(config.check())
    warn_of_unused(unused)


def check_step_size(config: TrainConfig, rows: int) -> None:
    """Checks a global batch size of `rows`, whether it was given or derived from the workers."""
    config.rows_per_step(rows)
    has_baseline = isinstance(config, KtoConfig) and config.kto.pref_loss == "kto"
    if has_baseline and rows == 1 and config.evaluation.do_train:
        raise UserError("kto's baseline crosses the rows of a step. Give a step at least 2 rows.")


def _check_best_metric(config: TrainConfig) -> None:
    """A first check only: the first evaluation knows which metrics this run really has."""
    name = config.evaluation.metric_for_best_model.removeprefix("eval_")
    known = ["loss", *_METRICS.get(config.row_kind, ())]
    has_own_metrics = isinstance(config, OnlineConfig) or config.own_token_loss  # the user's names
    if config.evaluation.seeks_best and name not in known and not has_own_metrics:
        raise UserError(
            f"`metric_for_best_model` cannot be {name}. Choose from: {', '.join(known)}."
        )
