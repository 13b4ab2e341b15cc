"""A config for each stage: the common sections, and the few settings that are its own."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from raytune_llm.config.data import (
    DataSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
)
from raytune_llm.config.evaluation import EvalSettings, PredictSettings, ReportSettings
from raytune_llm.config.grpo import GroupSettings, GrpoSettings
from raytune_llm.config.model import ForwardSettings, ModelSettings, TuningSettings
from raytune_llm.config.online import PpoSettings, RolloutSettings, ServerSettings, TurnSettings
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.option import changed, flat_keys
from raytune_llm.config.preference import (
    CpoSettings,
    DpoSettings,
    KtoSettings,
    PairSettings,
    ReferenceSettings,
    RmSettings,
    SimpoSettings,
)
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.sampling import GenerationSettings, SamplerSettings
from raytune_llm.config.settings import (
    BatchSettings,
    ClusterSettings,
    Deployment,
    Deployments,
    DeploymentSettings,
    RunSettings,
    TemplateSettings,
)
from raytune_llm.config.teacher import GkdSettings, TeacherSettings
from raytune_llm.errors import UserError

_Section = TypeVar("_Section")

# A scored pair runs to the template's very end, where a pair stops at the stop token.
RowKind = Literal[
    "text", "supervised", "pair", "scored pair", "labelled", "prompt", "answered prompt"
]
PROMPTS = ("prompt", "answered prompt")  # these keep their messages and their other columns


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
    evaluation: EvalSettings

    def flat(self) -> dict[str, Any]:
        """The keys as a user would write them, without the secret ones."""
        return {"stage": self.stage} | flat_keys(self)

    @property
    def names_modules(self) -> bool:
        """Whether a key names parts that the model may lack. To look for them takes torch."""
        tuning = self.tuning
        names = changed(tuning, "lora_target", "freeze_")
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
    def masking(self) -> MaskSettings:
        return self._section(MaskSettings)

    @property
    def predicts_text(self) -> bool:
        return self._section(PredictSettings).predict_with_generate

    @property
    def reference(self) -> ReferenceSettings:
        return self._section(ReferenceSettings)

    @property
    def rewards(self) -> RewardSettings:
        return self._section(RewardSettings)

    @property
    def turns(self) -> TurnSettings:
        return self._section(TurnSettings)

    @property
    def teacher(self) -> TeacherSettings:
        return self._section(TeacherSettings)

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
        return {r: d for r, d in given.items() if not d.local and d != Deployment()}

    @property
    def answer_room(self) -> int:
        """The tokens that a sampled turn may add to a row."""
        return 0

    @property
    def overlaps(self) -> bool:
        """Whether the next step is sampled while this one trains."""
        return self._section(RolloutSettings).async_generate

    @property
    def reads_teacher_prompt(self) -> bool:
        return self.stage == "gkd" or self.teacher.is_given

    def rows_per_step(self, global_batch_size: int) -> int:
        return global_batch_size

    def updates_per_step(self, global_batch_size: int) -> int:
        return 1

    def _section(self, kind: type[_Section]) -> _Section:
        """The stage's own, or the defaults if it has no such keys."""
        return next((each for each in vars(self).values() if isinstance(each, kind)), kind())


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


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig):
    """A stage that samples its own answers."""

    row_kind = "prompt"
    compares_passes = True

    rollout: RolloutSettings
    sampler: SamplerSettings
    servers: ServerSettings
    serving: DeploymentSettings

    @property
    def samples(self) -> bool:
        return True

    @property
    def has_reference(self) -> bool:
        return False

    @property
    def staleness_cap(self) -> float | None:
        return self.rollout.staleness_weight_cap if self.overlaps else None

    @property
    def trains_on_sampler_log_probs(self) -> bool:
        masks = self._section(GrpoSettings).off_policy_sequence_mask_delta is not None
        return masks or (self.overlaps and self.stage != "gkd")

    @property
    def roles(self) -> list[str]:
        """Inside the workers, the policy as the run found it needs no model of its own."""
        is_apart = self.reference.is_own_model or not self.deployments.reference.local
        needed = {
            "policy": self.samples and not self.servers.rollout_url,
            "reward": self.rewards.loaded_models,
            "reference": self.has_reference and is_apart,
            "teacher": self.teacher.teacher_model and not self.teacher_is_start,
            "functions": self.rewards.reward_funcs or self.turns.multi_turn_scheduler,
        }
        return [role for role, is_needed in needed.items() if is_needed]

    @property
    def deployed(self) -> dict[str, Deployment]:
        """Every model, unless it is `local`. The functions only if `deployments` describes them."""
        found = {r: d for r in self.roles if not (d := getattr(self.deployments, r)).local}
        if self.servers.vllm_mode == "colocate":
            found.pop("policy", None)
        if (functions := found.pop("functions", Deployment())) != Deployment():
            found["functions"] = replace(functions, num_gpus=functions.num_gpus or 0)
        return found

    @property
    def teacher_is_start(self) -> bool:
        """Whether the teacher is the student without its new adapter, so that one model is both."""
        teacher, model, tuning = self.teacher, self.model, self.tuning
        return (
            (teacher.teacher_model, teacher.teacher_adapters, teacher.teacher_model_revision)
            == (model.model_name_or_path, model.adapter_name_or_path, model.model_revision)
            and tuning.makes_adapter
            and not (tuning.additional_target or tuning.add_tokens or tuning.peft_config)
            and not model.adapter_name_or_path
            and self.deployments.teacher in (Deployment(), Deployment(local=True))
        )

    @property
    def answer_room(self) -> int:
        return self.rollout.max_completion_length

    @property
    def most_sampled(self) -> int:
        """The most tokens that the model writes for a prompt, over all of its turns."""
        is_each = self.turns.completion_length_limit_scope == "per_round"
        takes_turns = is_each and self.turns.multi_turn_scheduler
        return self.answer_room * ((takes_turns and self.turns.max_turns) or 1)


@dataclass(frozen=True, kw_only=True)
class RewardedConfig(OnlineConfig):
    reward: RewardSettings
    multi_turn: TurnSettings
    ref: ReferenceSettings


@dataclass(frozen=True, kw_only=True)
class PpoConfig(RewardedConfig):
    stage = "ppo"

    ppo: PpoSettings

    @property
    def has_reference(self) -> bool:
        return True

    def rows_per_step(self, global_batch_size: int) -> int:
        return global_batch_size * self.ppo.ppo_buffer_size

    def updates_per_step(self, global_batch_size: int) -> int:
        return self.ppo.ppo_epochs * self.ppo.ppo_buffer_size


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RewardedConfig):
    stage = "grpo"
    defaults: ClassVar[dict[str, Any]] = {"truncation_strategy": "left"}

    groups: GroupSettings
    grpo: GrpoSettings
    guide: TeacherSettings

    @property
    def has_reference(self) -> bool:
        return self.grpo.beta > 0

    def rows_per_step(self, global_batch_size: int) -> int:
        answers = global_batch_size * self._batches_sampled(global_batch_size)
        each = self.groups.num_generations
        if (global_batch_size if self.grpo.loss_type == "real" else answers) % each:
            raise UserError(
                f"A batch has {global_batch_size} answers, which are not whole groups of "
                f"`num_generations` {each}. Set `global_batch_size` to a multiple of {each}."
            )
        return answers // each

    def updates_per_step(self, global_batch_size: int) -> int:
        return self._batches_sampled(global_batch_size) * self.groups.num_iterations

    def _batches_sampled(self, global_batch_size: int) -> int:
        """To sample one batch in several parts would give the same answers as at once."""
        key, whole = "generation_batch_size", global_batch_size
        if self.groups.steps_per_generation:
            key, whole = "steps_per_generation", self.batch.gradient_accumulation_steps
        given: int = getattr(self.groups, key) or whole
        if given % whole and whole % given:
            raise UserError(f"`{key}` is {given}, and an update takes {whole}. Give a multiple.")
        return max(given // whole, 1)


@dataclass(frozen=True, kw_only=True)
class GkdConfig(OnlineConfig):
    stage = "gkd"

    gkd: GkdSettings
    guide: TeacherSettings

    @property
    def row_kind(self) -> RowKind:  # type: ignore[override]
        return "answered prompt" if self.gkd.reads_answers else "prompt"

    @property
    def samples(self) -> bool:
        return self.gkd.lmbda > 0

    @property
    def teacher_is_start(self) -> bool:
        return super().teacher_is_start and not self.gkd.seq_kd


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
