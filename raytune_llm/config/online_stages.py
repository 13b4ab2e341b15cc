"""The configs of the stages that sample their own answers."""

from dataclasses import dataclass, replace

from raytune_llm.config.grpo import GroupSettings, GrpoSettings
from raytune_llm.config.online import PpoSettings, RolloutSettings, ServerSettings, TurnSettings
from raytune_llm.config.preference import (
    ReferenceSettings,
)
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.settings import (
    Deployment,
    DeploymentSettings,
)
from raytune_llm.config.teacher import GkdSettings, TeacherSettings
from raytune_llm.config.train_config import RowKind, TrainConfig
from raytune_llm.errors import UserError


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
