"""What every stage's config has, and what the rest of the product may ask of it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from raytune_llm.config.data import (
    DataSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
)
from raytune_llm.config.evaluation import EvalSettings, PredictSettings, ReportSettings
from raytune_llm.config.model import ForwardSettings, ModelSettings, TuningSettings
from raytune_llm.config.online import RolloutSettings, TurnSettings
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.option import changed, flat_keys
from raytune_llm.config.preference import (
    ReferenceSettings,
)
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.settings import (
    BatchSettings,
    ClusterSettings,
    Deployment,
    Deployments,
    DeploymentSettings,
    RunSettings,
    TemplateSettings,
)
from raytune_llm.config.teacher import TeacherSettings

_Section = TypeVar("_Section")

# A scored pair runs to the template's very end, where a pair stops at the stop token.
RowKind = Literal[
    "text", "supervised", "pair", "scored pair", "labelled", "prompt", "answered prompt"
]
PROMPTS = ("prompt", "answered prompt")  # these keep their messages and their other columns
ANSWERS = ("supervised", "pair", "labelled")  # these train a language model on written answers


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
