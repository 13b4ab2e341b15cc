"""The stages by name, and the configs of those that train on given rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from raytune_llm.config.data import (
    MaskSettings,
)
from raytune_llm.config.evaluation import PredictSettings
from raytune_llm.config.online_stages import GkdConfig, GrpoConfig, PpoConfig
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
from raytune_llm.config.settings import (
    DeploymentSettings,
)
from raytune_llm.config.train_config import TrainConfig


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
    compares_passes = True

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
    compares_passes = True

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
