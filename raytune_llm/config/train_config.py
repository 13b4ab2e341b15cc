"""What every stage's config has, and what the rest of the product may ask of it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from raytune_llm.config.cluster import ClusterSettings, Deployment, Deployments, DeploymentSettings
from raytune_llm.config.data import (
    DataSettings,
    LengthSettings,
    MaskSettings,
    OrderSettings,
    TemplateSettings,
)
from raytune_llm.config.evaluation import (
    EvalSettings,
    PredictSettings,
    ReportSettings,
)
from raytune_llm.config.model import (
    ANY_TUNER_KEYS,
    TUNER_KEYS,
    ForwardSettings,
    ModelSettings,
    TuningSettings,
    check_bits,
    check_tuning,
    unused_in_model,
)
from raytune_llm.config.online import RolloutSettings, TurnSettings
from raytune_llm.config.optimizer import (
    OptimizerSettings,
    check_optimizer,
    check_schedule,
)
from raytune_llm.config.option import (
    Unused,
    changed,
    flat_keys,
    require_count_or_share,
)
from raytune_llm.config.preference import (
    ReferenceSettings,
)
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.run import BatchSettings, RunSettings
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.config.zero import read_zero_config
from raytune_llm.errors import UserError

_Section = TypeVar("_Section")

# A scored pair runs to the template's very end, where a pair stops at the stop token.
RowKind = Literal[
    "text", "supervised", "pair", "scored pair", "labelled", "prompt", "answered prompt"
]
PROMPTS = ("prompt", "answered prompt")  # these keep their messages and their other columns
ANSWERS = ("supervised", "pair", "labelled")  # these train a language model on written answers


BEST_MODEL_KEYS = ("load_best_model_at_end", "early_stopping_steps")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    stage: ClassVar[str]
    row_kind: ClassVar[RowKind]
    # Dropout would be noise in a stage that compares two passes over the same model.
    uses_dropout: ClassVar[bool] = False
    # Whether the loss sets the model's log-probs against a sampler's or a reference's.
    compares_log_probs: ClassVar[bool] = False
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
    def completion_budget(self) -> int:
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


def check_workers(config: TrainConfig) -> None:
    cluster, team = config.cluster, config.cluster.sequence_parallel_size
    for name, amount in cluster.resources_per_worker.items():
        if amount < 0:
            raise UserError(f"`resources_per_worker.{name}` cannot be negative.")
    if cluster.resources_per_worker.get("GPU", 0) > 1:
        raise UserError("A worker trains on one GPU. Raise `num_workers` to use more of them.")
    if any((role.num_gpus or 0) > 1 for role in config.deployed.values()):
        raise UserError("In training, a replica has one GPU at most. Raise `num_replicas`.")
    fewest, most = cluster.worker_range or (team, team)
    if not 1 <= fewest <= most:
        raise UserError("`num_workers` must be at least 1, or a rising range such as 2-8.")
    if fewest % team or most % team:
        raise UserError(f"`num_workers` must be a multiple of `sequence_parallel_size` {team}.")
    if team > 1 and config.forward.shift_attn:
        raise UserError(
            "`shift_attn` and `sequence_parallel_size` both divide the heads. Keep one."
        )


def check_evaluation(config: TrainConfig) -> None:
    evaluation = config.evaluation
    if evaluation.eval_dataset and evaluation.val_size:
        raise UserError("`eval_dataset` and `val_size` exclude each other. Keep one of them.")
    if not config.data.dataset and (evaluation.do_train or not evaluation.eval_dataset):
        raise UserError(
            "`dataset` is required: files, folders, globs, URIs, hub ids or registry names."
        )
    if not evaluation.has_rows:
        needing = ("eval_steps", "eval_on_start", "do_eval", "do_predict", *BEST_MODEL_KEYS)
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


def check_rows(config: TrainConfig) -> None:
    length = config.length
    if length.reserved_label_len >= length.cutoff_len:
        raise UserError("`reserved_label_len` leaves no room for a prompt. Raise `cutoff_len`.")
    if length.truncation_strategy == "split" and config.row_kind not in ("text", "supervised"):
        raise UserError(f"{config.stage} cannot split a row. Choose another `truncation_strategy`.")
    if config.order.packing and config.row_kind in PROMPTS:
        raise UserError(f"`packing` needs to know the answers, and {config.stage} samples them.")
    if len(config.masking.asked) > 1:
        raise UserError(
            "`mask_history`, `train_on_prompt` and `loss_scale` ask for different tokens to be "
            "trained. Keep one of them."
        )


def check_mixing(config: TrainConfig) -> None:
    weights, datasets = config.order.interleave_probs, len(config.data.dataset)
    if not weights:
        return
    if config.order.mix_strategy == "concat":
        raise UserError("`interleave_probs` needs a `mix_strategy` such as interleave_over.")
    if len(weights) != datasets or min(weights) <= 0:
        raise UserError(f"`interleave_probs` needs {datasets} weights above 0, one per dataset.")


def check_streaming(config: TrainConfig) -> None:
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


def unused_in_roles(config: TrainConfig) -> Unused:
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


def unused_in_data(config: TrainConfig) -> Unused:
    data, order, evaluation = config.data, config.order, config.evaluation
    cuts = config.length.truncation_strategy in ("left", "right")
    needs = {
        "overwrite_cache": (data, data.tokenized_path, "`tokenized_path` is not set"),
        "preprocessing_num_workers": (data, not data.streaming, "`streaming` is on"),
        "reserved_label_len": (config.length, cuts, "`truncation_strategy` is not left or right"),
        "mix_strategy": (order, len(data.dataset) > 1, "there is one dataset"),
        "buffer_size": (order, data.streaming, "without `streaming` all rows are shuffled"),
        "eval_split": (evaluation, evaluation.eval_dataset, "`eval_dataset` is not set"),
    }
    return {
        key: reason
        for key, (section, is_met, reason) in needs.items()
        if changed(section, key) and not is_met
    }


def check_training(config: TrainConfig) -> None:
    check_bits(config)
    check_tuning(config.tuning)
    check_optimizer(config.optimizer, config.tuning)
    check_schedule(config.optimizer)
    if config.model.quantization_bit:
        check_quantized(config, "`quantization_bit` is set")
    if config.forward.shift_attn and config.compares_log_probs:
        raise UserError(f"{config.stage} cannot use `shift_attn`: it compares with full attention.")
    if config.forward.use_unsloth and (
        config.tuning.finetuning_type != "lora" or zero_stage(config) == 3
    ):
        raise UserError("`use_unsloth` needs `finetuning_type: lora`, and a ZeRO stage below 3.")
    if key := config.needs_whole_state:
        if zero_stage(config) > 1:
            raise UserError(f"`{key}` cannot be sharded by ZeRO-2 or 3. Leave `deepspeed` out.")
        if config.model.torch_dtype == "float16":
            raise UserError(f"`{key}` cannot train in float16. Use bfloat16 or float32.")


def check_quantized(config: TrainConfig, because: str) -> None:
    tuning = config.tuning
    if tuning.finetuning_type not in ("lora", "adalora", "vera", "ia3"):
        raise UserError(
            f"The base is quantised ({because}), and `finetuning_type: {tuning.finetuning_type}` "
            "needs its full weights. Use lora."
        )
    if (init := tuning.init_lora_weights) in ("pissa", "olora", "mica"):
        raise UserError(f"The base is quantised ({because}), and {init} needs its full weights.")
    if zero_stage(config) == 3:
        raise UserError(f"The base is quantised ({because}), which ZeRO-3 cannot shard. Use zero2.")


def zero_stage(config: TrainConfig) -> int:
    return read_zero_config(config.cluster.deepspeed)["zero_optimization"]["stage"]


def zero_config(config: TrainConfig) -> dict[str, Any]:
    """The user's part of DeepSpeed's config, at stage 0 if the optimiser cannot be sharded."""
    given = read_zero_config(config.cluster.deepspeed)
    return given | {"zero_optimization": {"stage": 0}} if config.needs_whole_state else given


def unused_in_training(config: TrainConfig) -> Unused:
    tuning, unused = config.tuning, unused_in_model(config.model)
    if not config.uses_dropout:
        noise = changed(tuning, "lora_dropout") + changed(config.forward, "neftune")
        unused |= dict.fromkeys(noise, f"{config.stage} runs without dropout or noise")
    of_others = ANY_TUNER_KEYS - TUNER_KEYS[tuning.finetuning_type]
    idle = [key for key in changed(tuning) if key in of_others]
    unused |= dict.fromkeys(idle, f"`finetuning_type` is {tuning.finetuning_type}")
    if not config.optimizer.use_galore:
        unused |= dict.fromkeys(changed(config.optimizer, "galore_"), "`use_galore` is off")
    return unused
