"""What the online stages' configs share, the configs of ppo and gkd, and their checks."""

from dataclasses import dataclass, replace

from raytune_llm.config.cluster import Deployment, DeploymentSettings
from raytune_llm.config.online import (
    PpoSettings,
    RolloutSettings,
    ServerSettings,
    TurnSettings,
    check_turns,
)
from raytune_llm.config.option import Unused, changed
from raytune_llm.config.paths import is_url, refuse_password
from raytune_llm.config.preference import ReferenceSettings
from raytune_llm.config.rewards import RewardSettings, check_rewards
from raytune_llm.config.sampling import (
    Offloading,
    OffloadSettings,
    SamplerSettings,
    SleepLevel,
    check_sampler,
)
from raytune_llm.config.teacher import GkdSettings, TeacherSettings, check_teacher
from raytune_llm.config.train_config import RowKind, TrainConfig
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig):
    """A stage that samples its own completions."""

    row_kind = "prompt"
    compares_log_probs = True

    rollout: RolloutSettings
    sampler: SamplerSettings
    offload: OffloadSettings
    servers: ServerSettings
    serving: DeploymentSettings

    @property
    def samples(self) -> bool:
        """Whether any step samples from the policy."""
        return True

    @property
    def discards_rollouts(self) -> bool:
        """Whether a step may sample more than it trains on."""
        return False

    @property
    def has_reference(self) -> bool:
        return False

    @property
    def staleness_cap(self) -> float | None:
        """The cap of the importance weights for stale rollouts; None if none can be stale."""
        return self.rollout.staleness_weight_cap if self.overlaps else None

    @property
    def trains_on_sampler_log_probs(self) -> bool:
        return self.overlaps and self.stage != "gkd"

    @property
    def roles(self) -> list[str]:
        """A `local` reference that is the initial policy needs no model of its own."""
        is_separate = self.reference.is_own_model or not self.deployments.reference.local
        needed = {
            "policy": self.samples and not self.servers.rollout_url,
            "reward": self.rewards.loaded_models,
            "reference": self.has_reference and is_separate,
            "teacher": self.teacher.teacher_model and not self.teacher_is_base_model,
            "functions": self.rewards.reward_funcs,
        }
        return [role for role, is_needed in needed.items() if is_needed]

    @property
    def deployed(self) -> dict[str, Deployment]:
        """On Ray Serve: each model that is not `local`, and the functions if they are described."""
        found = {r: d for r in self.roles if not (d := getattr(self.deployments, r)).local}
        if self.servers.vllm_mode == "colocate":
            found.pop("policy", None)
        if (functions := found.pop("functions", Deployment())) != Deployment():
            found["functions"] = replace(functions, num_gpus=functions.num_gpus or 0)
        return found

    @property
    def offloading(self) -> Offloading:
        """Overlapped rollouts need the sampler and the trainer at once, so neither leaves."""
        given, teacher = self.offload, "teacher" in self.roles and self.teacher.is_offloaded
        if self.overlaps or not self.samplers:
            return Offloading(teacher=teacher)
        return Offloading(given.level, given.offload_model, given.offload_optimizer, teacher)

    @property
    def samplers(self) -> list[str]:
        """The roles that hold a KV cache."""
        return [role for role in self.roles if role == "policy"]

    def sleep_level(self, is_gpu: bool, share: float) -> SleepLevel:
        """Of a sampler with this share of a GPU. On a CPU it sleeps only if `sleep_level` says."""
        sleeps = share < 1 if is_gpu else self.offload.sleep_level is not None
        return self.offloading.sampler if sleeps else SleepLevel.AWAKE

    @property
    def teacher_is_base_model(self) -> bool:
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
    def completion_budget(self) -> int:
        return self.rollout.max_completion_length

    @property
    def max_sampled_tokens(self) -> int:
        """The most tokens that the model samples for a prompt, over all of its turns."""
        turns = self.turns
        return self.completion_budget * ((turns.limits_each_turn and turns.turn_limit) or 1)

    @property
    def max_sequence_tokens(self) -> int:
        """The longest prompt with all that is sampled for it, if the model's context allows."""
        return self.length.cutoff_len + self.max_sampled_tokens

    def check(self) -> Unused:
        """Raises on keys that contradict each other, and returns those that have no effect."""
        has_scheduler = bool(self.turns.multi_turn_scheduler)
        if self.trains_without_dataset:
            _check_without_dataset(self)
        return (
            check_sampler(self.sampler)
            | _check_rollout(self)
            | _check_servers(self)
            | check_turns(self.turns)
            | check_rewards(
                self.rewards, self.max_sampled_tokens, has_scheduler, self.turns.has_episodes
            )
            | check_teacher(self.teacher)
            | _check_offloading(self)
        )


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

    def check(self) -> Unused:
        unused = super().check()
        _check_ppo(self)
        return unused


@dataclass(frozen=True, kw_only=True)
class GkdConfig(OnlineConfig):
    stage = "gkd"

    gkd: GkdSettings
    teacher_settings: TeacherSettings

    @property
    def row_kind(self) -> RowKind:  # type: ignore[override]
        return "answered prompt" if self.gkd.uses_dataset_completions else "prompt"

    @property
    def samples(self) -> bool:
        return self.gkd.lmbda > 0

    @property
    def samplers(self) -> list[str]:
        return super().samplers + ["teacher"] * (self.gkd.seq_kd and "teacher" in self.roles)

    @property
    def teacher_is_base_model(self) -> bool:
        return super().teacher_is_base_model and not self.gkd.seq_kd

    def check(self) -> Unused:
        return super().check() | _check_gkd(self)


def _check_without_dataset(config: OnlineConfig) -> None:
    if isinstance(config.turns.environment_factory, dict):
        raise UserError(
            "Several environments need a `dataset`, whose column `environment` chooses among them."
        )
    if config.run.max_steps < 0:
        raise UserError("A run without a `dataset` has no epochs. Set `max_steps`.")
    if config.data.streaming or config.evaluation.val_size:
        raise UserError("`streaming` and `val_size` need a `dataset`.")


def _check_rollout(config: OnlineConfig) -> Unused:
    rollout = config.rollout
    unused: Unused = {}
    if not rollout.async_generate:
        keys = changed(rollout, "max_staleness", "staleness_")
        unused |= dict.fromkeys(keys, "`async_generate` is off")
    elif config.sampler.cuda_graphs and "policy" in set(config.roles) - config.deployed.keys():
        raise UserError(
            "With `async_generate` and a policy inside the workers, training could break the "
            "capture of `cuda_graphs`. Drop one of them, or deploy the policy."
        )
    if not rollout.log_completions:
        unused |= dict.fromkeys(changed(rollout, "num_sample_"), "`log_completions` is off")
    return unused


def _check_offloading(config: OnlineConfig) -> Unused:
    unused: Unused = {}
    asked = [key for key in changed(config.offload) if getattr(config.offload, key)]
    if not config.samplers:
        unused |= dict.fromkeys(asked, "this run has no sampler of its own")
    elif config.overlaps:
        unused |= dict.fromkeys(asked, "`async_generate` samples while the trainer runs")
    elif (config.deployments.policy.num_gpus or 0) >= 1 and config.samplers == ["policy"]:
        unused |= dict.fromkeys({"sleep_level"} & {*asked}, "the policy shares no GPU")
    if config.teacher_is_base_model:
        keys = changed(config.teacher, "teacher_deepspeed", "offload_")
        unused |= dict.fromkeys(keys, "the teacher is the trainer's own base model")
    elif config.teacher.is_sharded and "teacher" in set(config.roles) - config.deployed.keys():
        raise UserError(
            "`teacher_deepspeed` asks for one copy of the teacher, and `deployments.teacher.local` "
            "for one in each worker. Keep one of them."
        )
    return unused


def _check_servers(config: OnlineConfig) -> Unused:
    servers, url = config.servers, config.servers.rollout_url
    if servers.use_vllm != bool(servers.vllm_mode):
        raise UserError("`use_vllm` and `vllm_mode` (server or colocate) go together. Set both.")
    urls = [route.url for route in config.teacher.routes]
    urls += filter(is_url, [*config.rewards.reward_model, url or ""])
    for each in urls:
        refuse_password(each)
    unused = {} if urls else dict.fromkeys(changed(servers, "server_"), "no server is named")
    if servers.vllm_mode != "server":
        return unused | dict.fromkeys(changed(servers, "vllm_server"), "`vllm_mode` is not server")

    if not (url and is_url(url)):
        raise UserError(
            "`vllm_mode: server` needs `vllm_server_host`, or a `vllm_server_base_url` such as "
            "http://127.0.0.1:8000."
        )
    tuning = config.tuning
    if (
        tuning.finetuning_type != "lora"
        or any((tuning.use_dora, tuning.additional_target, tuning.add_tokens))
        or tuning.init_lora_weights in ("pissa", "olora")
    ):
        raise UserError(
            "A vLLM server can only be sent a plain LoRA that leaves the base as it is. For other "
            "tuning, leave `use_vllm` out; `infer_backend: vllm` still samples with vLLM."
        )
    return unused | dict.fromkeys(changed(config.sampler), "the server samples")


def _check_ppo(config: PpoConfig) -> None:
    if not config.has_rewards:
        raise UserError("ppo needs `reward_model` or `reward_funcs`.")
    if config.ppo.critic == "reward_model" and not config.rewards.loaded_models:
        raise UserError("`critic: reward_model` needs a `reward_model` that is not a URL.")
    if config.ppo.ppo_target and not config.ppo.kl_coef:
        raise UserError("`ppo_target` scales `kl_coef`, which must then start above 0.")


def _check_gkd(config: GkdConfig) -> Unused:
    settings = config.gkd
    if config.teacher.routes and not settings.gkd_logits_topk:
        raise UserError("A teacher server gives only its top log-probs. Set `gkd_logits_topk`.")
    if settings.gkd_logits_topk == 1:
        raise UserError("Over one token the divergence is always 0. Raise `gkd_logits_topk`.")
    if settings.seq_kd and not config.teacher.is_given:
        raise UserError("`seq_kd` needs `teacher_model` or `teacher_model_server`.")
    unused = dict.fromkeys(changed(config.rollout, "staleness_"), "gkd needs no correction")
    if not settings.uses_dataset_completions:
        unused |= dict.fromkeys(
            changed(settings, "sft_"), "no step trains on the dataset's completions"
        )
    if settings.lmbda == 1:
        unused |= dict.fromkeys(changed(settings, "seq_kd"), "`lmbda` is 1")
    if not config.samples:
        keys = changed(config.rollout, "async_") + changed(config.servers, "use_vllm")
        unused |= dict.fromkeys(keys, "`lmbda` is 0")
    return unused
