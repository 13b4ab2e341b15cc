"""A config for each stage: the common sections, and the few settings that are its own."""

from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Literal, TypeVar

from raytune_llm.config.data import (
    DataSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
)
from raytune_llm.config.evaluation import EvalSettings, ReportSettings
from raytune_llm.config.model import ForwardSettings, ModelSettings, TuningSettings
from raytune_llm.config.online import PpoSettings, RolloutSettings
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.option import changed, options_of
from raytune_llm.config.preference import (
    CpoSettings,
    DpoSettings,
    KtoSettings,
    PairSettings,
    ReferenceSettings,
    RmSettings,
    SimpoSettings,
)
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.settings import (
    BatchSettings,
    ClusterSettings,
    Deployment,
    Deployments,
    DeploymentSettings,
    RunSettings,
    TemplateSettings,
)

_Section = TypeVar("_Section")

# A scored pair runs to the template's very end, where a pair stops at the stop token.
RowKind = Literal["text", "supervised", "pair", "scored pair", "labelled", "prompt"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    stage: ClassVar[str]
    row_kind: ClassVar[RowKind]
    # Dropout would be noise in a stage that compares two passes over the same model.
    uses_dropout: ClassVar[bool] = False
    # Whether the loss sets the model's log-probs against a sampler's or a reference's.
    compares_passes: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # where they are not the sections' own

    model: ModelSettings
    chat: TemplateSettings
    data: DataSettings
    length: LengthSettings
    order: OrderSettings
    tuning: TuningSettings
    forward: ForwardSettings
    optimizer: OptimizerSettings
    batch: BatchSettings
    run: RunSettings
    reports: ReportSettings
    cluster: ClusterSettings

    def flat(self) -> dict[str, Any]:
        """The keys as a user would write them, without the secret ones."""
        values: dict[str, Any] = {"stage": self.stage}
        for section in fields(self):
            values |= asdict(getattr(self, section.name))
        secrets = [name for name, each in options_of(self).items() if not each.repr]
        return {name: value for name, value in values.items() if name not in secrets}

    @property
    def names_modules(self) -> bool:
        """Whether a key names parts that the model may lack. To look for them takes torch."""
        tuning = self.tuning
        names = changed(tuning, "lora_target") + changed(tuning, "freeze_")
        return any(
            [names, tuning.additional_target, tuning.peft_config, self.model.adapter_name_or_path]
        )

    @property
    def needs_whole_state(self) -> str | None:
        """A key whose optimiser works on whole tensors. ZeRO hands it flat slices."""
        keys = {
            "use_galore": self.optimizer.use_galore,
            "use_muon": self.optimizer.use_muon,
            "optim: adamw_8bit": self.optimizer.optim == "adamw_8bit",
            "finetuning_type: adalora": self.tuning.finetuning_type == "adalora",
        }
        return next((key for key, is_on in keys.items() if is_on), None)

    @property
    def evaluation(self) -> EvalSettings:
        return self._section(EvalSettings)

    @property
    def masking(self) -> MaskSettings:
        return self._section(MaskSettings)

    @property
    def reference(self) -> ReferenceSettings:
        return self._section(ReferenceSettings)

    @property
    def deployments(self) -> Deployments:
        return self._section(DeploymentSettings).deployments

    @property
    def own_losses(self) -> list[str]:
        names = getattr(getattr(self, "pair", None), "pref_loss", ())
        return [name for name in names if ":" in name]

    @property
    def roles(self) -> list[str]:
        """The models that the run calls beside the one that it trains."""
        return ["reference"] if self.reference.is_own_model else []

    @property
    def deployed(self) -> dict[str, Deployment]:
        """Those on Ray Serve. An offline stage's is there only if `deployments` describes it."""
        given = {role: getattr(self.deployments, role) for role in self.roles}
        is_online = self.row_kind == "prompt"
        return {r: d for r, d in given.items() if not d.local and (is_online or d != Deployment())}

    def _section(self, kind: type[_Section]) -> _Section:
        """The stage's own, or the defaults if it has no such keys."""
        return next((each for each in vars(self).values() if isinstance(each, kind)), kind())


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(TrainConfig):
    eval: EvalSettings


@dataclass(frozen=True, kw_only=True)
class PtConfig(OfflineConfig):
    stage = "pt"
    row_kind = "text"
    uses_dropout = True
    defaults: ClassVar[dict[str, Any]] = {"packing": True}


@dataclass(frozen=True, kw_only=True)
class SftConfig(OfflineConfig):
    stage = "sft"
    row_kind = "supervised"
    uses_dropout = True

    mask: MaskSettings


@dataclass(frozen=True, kw_only=True)
class RmConfig(OfflineConfig):
    stage = "rm"
    row_kind = "scored pair"

    rm: RmSettings


@dataclass(frozen=True, kw_only=True)
class PairConfig(OfflineConfig):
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
class KtoConfig(OfflineConfig):
    stage = "kto"
    row_kind = "labelled"
    compares_passes = True

    kto: KtoSettings
    ref: ReferenceSettings
    serving: DeploymentSettings


@dataclass(frozen=True, kw_only=True)
class PpoConfig(TrainConfig):
    stage = "ppo"
    row_kind = "prompt"
    compares_passes = True

    rollout: RolloutSettings
    sampler: SamplerSettings
    ppo: PpoSettings
    ref: ReferenceSettings
    serving: DeploymentSettings

    @property
    def roles(self) -> list[str]:
        return ["policy", "reward", "reference"]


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
    )
}
