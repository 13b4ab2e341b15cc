"""`TrainConfig`: the sections that every stage has, and the checks that span them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from raytune_llm.config.cluster import (
    ClusterSettings,
    Deployment,
    Deployments,
    DeploymentSettings,
    check_cluster,
)
from raytune_llm.config.data import (
    DataSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
    TemplateSettings,
    check_data,
    check_masking,
)
from raytune_llm.config.evaluation import (
    EvalSettings,
    PredictSettings,
    ReportSettings,
    check_evaluation,
    check_reports,
)
from raytune_llm.config.model import (
    ForwardSettings,
    ModelSettings,
    TuningSettings,
    check_bits,
    check_model,
    check_tuning,
)
from raytune_llm.config.online import RolloutSettings, TurnSettings
from raytune_llm.config.optimizer import (
    OptimizerSettings,
    check_optimizer,
)
from raytune_llm.config.option import (
    Unused,
    changed,
    flat_keys,
)
from raytune_llm.config.preference import (
    ReferenceSettings,
)
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.run import BatchSettings, RunSettings, check_run
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError

_Section = TypeVar("_Section")

# What a stage reads from a row. A "pair" ends at its stop tokens, and a "scored pair", which a
# reward model reads, includes whatever the chat template writes after them.
RowKind = Literal[
    "text", "supervised", "pair", "scored pair", "labelled", "prompt", "answered prompt"
]
PROMPTS = ("prompt", "answered prompt")  # these keep their messages and their other columns
ANSWERS = ("supervised", "pair", "labelled")  # these train on the dataset's own responses


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Base of the stages' configs.

    A property such as `rewards` gives the defaults in a stage that lacks that section.
    """

    stage: ClassVar[str]
    row_kind: ClassVar[RowKind]
    # Dropout would be noise in a stage that compares two forward passes of the same model.
    uses_dropout: ClassVar[bool] = False
    # Whether the loss compares the model's log-probs with a sampler's or a reference model's.
    compares_log_probs: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # overrides of the sections' defaults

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
        """Whether an option names modules that the model may lack. Checking that needs torch."""
        tuning = self.tuning
        names = changed(tuning, "lora_target", "freeze_trainable", "lisa_", "use_llama_pro")
        names += ["finetuning_type"] * (tuning.finetuning_type == "llamapro")
        return any(
            [names, tuning.additional_target, tuning.peft_config, self.model.adapter_name_or_path]
        )

    @property
    def needs_whole_state(self) -> str | None:
        """The option, if any, whose optimiser needs unsharded tensors, not ZeRO's flat slices."""
        keys = {
            "use_galore": self.optimizer.use_galore,
            "use_muon": self.optimizer.use_muon,
            "optim: adamw_8bit": self.optimizer.optim == "adamw_8bit",
            "lisa_activated_layers": self.tuning.lisa_activated_layers,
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
    def has_rewards(self) -> bool:
        """An environment counts, though only running its code shows if it has `get_reward`."""
        return bool(self.rewards.count or self.turns.environment_factory or self.turns.agent)

    @property
    def trains_without_dataset(self) -> bool:
        """The environment's `reset` then writes the prompts."""
        has_none = self.evaluation.do_train and not self.data.dataset
        return has_none and bool(self.turns.environment_factory)

    @property
    def teacher(self) -> TeacherSettings:
        return self._section(TeacherSettings)

    @property
    def deployments(self) -> Deployments:
        return self._section(DeploymentSettings).deployments

    @property
    def own_token_loss(self) -> str | None:
        """The user's loss function in sft or grpo, as `file.py:function`."""
        names = (getattr(section, "loss_type", "") for section in vars(self).values())
        return next((name for name in names if ":" in name), None)

    @property
    def loss_columns(self) -> list[str]:
        """The columns that such a function is given."""
        return []

    @property
    def own_losses(self) -> list[str]:
        """The user's pair losses, as `file.py:function`."""
        names = getattr(getattr(self, "pair", None), "pref_loss", ())
        return [name for name in names if ":" in name]

    @property
    def roles(self) -> list[str]:
        """The models that the run calls besides the trained one, as named in `deployments`."""
        return ["reference"] if self.reference.is_own_model else []

    @property
    def deployed(self) -> dict[str, Deployment]:
        """The roles on Ray Serve. In an offline stage, only those that `deployments` configures."""
        given = {role: getattr(self.deployments, role) for role in self.roles}
        return {r: d for r, d in given.items() if not d.local and d != Deployment()}

    @property
    def completion_budget(self) -> int:
        """The maximum tokens that sampling may add to a row."""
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

    def check(self) -> Unused:
        """Checks the stage's own sections. `check_shared_sections` checks those of every stage."""
        return {}

    def _section(self, kind: type[_Section]) -> _Section:
        """The stage's section of that type, or one of defaults if the stage has none."""
        return next((each for each in vars(self).values() if isinstance(each, kind)), kind())


def zero_stage(config: TrainConfig) -> int:
    return read_zero_config(config.cluster.deepspeed)["zero_optimization"]["stage"]


def zero_config(config: TrainConfig) -> dict[str, Any]:
    """The user's part of DeepSpeed's config, at stage 0 if the optimiser cannot be sharded."""
    given = read_zero_config(config.cluster.deepspeed)
    return given | {"zero_optimization": {"stage": 0}} if config.needs_whole_state else given


def check_shared_sections(config: TrainConfig) -> Unused:
    """Checks each section that every stage has, and then the rules that span sections."""
    if config.run.save_strategy == "best" and not config.evaluation.seeks_best:
        raise UserError("`save_strategy: best` needs `load_best_model_at_end`.")
    unused = check_run(config.run) | check_reports(config.reports)
    check_cluster(config.cluster)
    unused |= check_training(config)
    has_dataset = bool(config.data.dataset) or config.trains_without_dataset
    unused |= check_evaluation(config.evaluation, has_dataset)
    unused |= check_data(config.data, config.length, config.order)
    check_masking(config.masking)
    _check_streaming(config)
    return _check_against_stage(config) | unused | _unused_in_roles(config)


def check_training(config: TrainConfig) -> Unused:
    """Checks that the model's loading, the fine-tuning method, the optimiser and ZeRO agree."""
    check_bits(config)
    unused = check_model(config.model) | check_tuning(config.tuning)
    unused |= check_optimizer(config.optimizer, config.tuning)
    _check_distribution(config)
    return unused


def check_quantized(config: TrainConfig, because: str) -> None:
    """Refuses what needs the base model's full-precision weights. `because` names the cause."""
    tuning = config.tuning
    if tuning.finetuning_type not in ("lora", "adalora", "vera", "ia3", "oft"):
        raise UserError(
            f"The base is quantised ({because}), and `finetuning_type: {tuning.finetuning_type}` "
            "needs its full weights. Use lora."
        )
    if (init := tuning.init_lora_weights) in ("pissa", "olora", "mica"):
        raise UserError(f"The base is quantised ({because}), and {init} needs its full weights.")
    if zero_stage(config) == 3:
        raise UserError(f"The base is quantised ({because}), which ZeRO-3 cannot shard. Use zero2.")


def _check_distribution(config: TrainConfig) -> None:
    """Options that conflict with the way the work is sharded over devices."""
    if config.cluster.sequence_parallel_size > 1 and config.forward.shift_attn:
        raise UserError(
            "`shift_attn` and `sequence_parallel_size` both divide the heads. Keep one."
        )
    if config.model.quantization_bit:
        check_quantized(config, "`quantization_bit` is set")
    if config.forward.use_unsloth and (
        config.tuning.finetuning_type != "lora" or zero_stage(config) == 3
    ):
        raise UserError("`use_unsloth` needs `finetuning_type: lora`, and a ZeRO stage below 3.")
    if key := config.needs_whole_state:
        if zero_stage(config) > 1:
            raise UserError(f"`{key}` cannot be sharded by ZeRO-2 or 3. Leave `deepspeed` out.")
        if config.model.torch_dtype == "float16":
            raise UserError(f"`{key}` cannot train in float16. Use bfloat16 or float32.")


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


def _check_against_stage(config: TrainConfig) -> Unused:
    """Options that every stage accepts, and only some can honour."""
    stage = config.stage
    if config.forward.shift_attn and config.compares_log_probs:
        raise UserError(f"{stage} cannot use `shift_attn`: it compares with full attention.")
    can_split = config.row_kind in ("text", "supervised")
    if config.length.truncation_strategy == "split" and not can_split:
        raise UserError(f"{stage} cannot split a row. Choose another `truncation_strategy`.")
    if config.order.packing and config.row_kind in PROMPTS:
        raise UserError(f"`packing` needs to know the completions, and {stage} samples them.")
    unused: Unused = {}
    if not config.uses_dropout:
        noise = changed(config.tuning, "lora_dropout", "module_dropout")
        noise += changed(config.forward, "neftune")
        unused |= dict.fromkeys(noise, f"{stage} runs without dropout or noise")
    if config.row_kind == "text":
        unused |= dict.fromkeys(changed(config.chat), "pt trains on plain text")
    return unused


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
