"""A config for each stage: the common sections, and the few settings that are its own."""

from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Literal

from raytune_llm.config.data import (
    DataSettings,
    EvalSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
)
from raytune_llm.config.model import ForwardSettings, ModelSettings, TuningSettings
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.option import changed, option, options_of
from raytune_llm.config.settings import (
    BatchSettings,
    ClusterSettings,
    DeploymentSettings,
    RunSettings,
    TemplateSettings,
)

RowKind = Literal["supervised", "pair", "prompt"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    stage: ClassVar[str]
    row_kind: ClassVar[RowKind]
    # Dropout would be noise in a stage that compares two passes over the same model.
    uses_dropout: ClassVar[bool] = False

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
    cluster: ClusterSettings

    def flat(self) -> dict[str, Any]:
        """The keys as a user would write them, without the secret ones."""
        values: dict[str, Any] = {"stage": self.stage}
        for section in fields(self):
            values |= asdict(getattr(self, section.name))
        secrets = [name for name, each in options_of(self).items() if not each.repr]
        return {name: value for name, value in values.items() if name not in secrets}

    @property
    def compares_passes(self) -> bool:
        """Whether the loss sets the model's log-probs against a sampler's or a reference's."""
        return self.row_kind == "prompt"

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
        return EvalSettings()

    @property
    def masking(self) -> MaskSettings:
        return MaskSettings()


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(TrainConfig):
    eval: EvalSettings

    @property
    def evaluation(self) -> EvalSettings:
        return self.eval


@dataclass(frozen=True, kw_only=True)
class SftConfig(OfflineConfig):
    stage = "sft"
    row_kind = "supervised"
    uses_dropout = True

    mask: MaskSettings

    @property
    def masking(self) -> MaskSettings:
        return self.mask


@dataclass(frozen=True, kw_only=True)
class RmConfig(OfflineConfig):
    stage = "rm"
    row_kind = "pair"


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    reward_model: str = option(
        help="An rm run folder, or any Hugging Face sequence classifier.", min_length=1
    )
    reward_model_adapters: tuple[str, ...] = option((), help="Its adapters, in order.")
    reward_model_revision: str | None = option(None, help="Its branch, tag or commit.")
    reward_model_quantization_bit: int | None = option(None, help="As `quantization_bit`, for it.")
    max_completion_length: int = option(512, help="The most tokens in a sampled answer.", ge=1)
    temperature: float = option(0.9, help="Divides the logits, in sampling and training.", gt=0)
    top_p: float = option(1.0, help="Sample from this much of the probability.", gt=0, le=1)
    top_k: int = option(0, help="Sample from this many tokens; 0 is all.", ge=0)


@dataclass(frozen=True, kw_only=True)
class PpoSettings:
    ppo_epochs: int = option(4, help="Passes over each step's rollouts.", ge=1)
    ppo_buffer_size: int = option(
        1, help="Updates in each pass. A step samples this many global batches.", ge=1
    )
    kl_coef: float = option(0.05, help="The weight of the KL penalty.", ge=0)
    cliprange: float = option(0.2, help="How far the probability ratio may leave 1.", gt=0)
    cliprange_value: float = option(0.2, help="How far a value may move in a step.", gt=0)
    vf_coef: float = option(0.1, help="The weight of the value loss.", ge=0)
    gamma: float = option(1.0, help="The discount.", ge=0, le=1)
    lam: float = option(0.95, help="GAE's lambda.", ge=0, le=1)
    missing_eos_penalty: float = option(
        0.0, help="Taken from the score of an answer that did not stop.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class PpoConfig(TrainConfig):
    stage = "ppo"
    row_kind = "prompt"

    rollout: RolloutSettings
    ppo: PpoSettings
    serving: DeploymentSettings


STAGES: dict[str, type[TrainConfig]] = {c.stage: c for c in (SftConfig, RmConfig, PpoConfig)}
