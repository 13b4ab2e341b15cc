"""The stages by name, and the configs of those that train on given rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from raytune_llm.config.cluster import DeploymentSettings
from raytune_llm.config.data import (
    MaskSettings,
)
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import GkdConfig, OnlineConfig, PpoConfig
from raytune_llm.config.preference import (
    CpoSettings,
    DpoSettings,
    KtoSettings,
    PairSettings,
    ReferenceSettings,
    RmSettings,
    SimpoSettings,
)
from raytune_llm.config.sampling import GenerationSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class PtConfig(TrainConfig):
    stage = "pt"
    row_kind = "text"
    uses_dropout = True
    defaults: ClassVar[dict[str, Any]] = {"packing": True}


@dataclass(frozen=True, kw_only=True)
class SftConfig(TrainConfig):
    stage = "sft"
    row_kind = "supervised"
    uses_dropout = True

    mask: MaskSettings
    prediction: PredictSettings
    generation: GenerationSettings


@dataclass(frozen=True, kw_only=True)
class RmConfig(TrainConfig):
    stage = "rm"
    row_kind = "scored pair"

    rm: RmSettings


@dataclass(frozen=True, kw_only=True)
class PairConfig(TrainConfig):
    row_kind = "pair"

    pair: PairSettings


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
_SIDES = ["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"]
_METRICS = {
    "text": ["perplexity"],
    "scored pair": [*_RANKING, "center_rewards_loss"],
    "pair": [*_RANKING, *_SIDES, "nll_loss", "log_odds_chosen", "log_odds_ratio"],
    "labelled": [*_REWARDS, *_SIDES, "kl"],
}


def check_step_size(config: TrainConfig, rows: int) -> None:
    config.rows_per_step(rows)
    has_baseline = isinstance(config, KtoConfig) and config.kto.pref_loss == "kto"
    if has_baseline and rows == 1 and config.evaluation.do_train:
        raise UserError("kto's baseline crosses the rows of a step. Give a step at least 2 rows.")


def check_best_metric(config: TrainConfig) -> None:
    """The first evaluation also checks it, and knows which of these this run really has."""
    name = config.evaluation.metric_for_best_model.removeprefix("eval_")
    known = ["loss", *_METRICS.get(config.row_kind, ())]
    is_open = isinstance(config, OnlineConfig)  # its reward functions name metrics of their own
    if config.evaluation.seeks_best and name not in known and not is_open:
        raise UserError(
            f"`metric_for_best_model` cannot be {name}. Choose from: {', '.join(known)}."
        )
