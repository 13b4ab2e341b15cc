"""The settings of GRPO and its relatives."""

import logging
from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.online_stages import RewardedConfig
from raytune_llm.config.option import Unused, changed, option
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

LossType = Literal[
    "grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "fipo", "real", "luspo", "vespo"
]
Estimator = Literal["grpo", "rloo", "reinforce_plus_plus"]
Scaling = Literal["group", "batch", "none", "gdpo"]

# For each loss, how the keys that only some losses read start.
_CLIPPING = ("epsilon", "delta", "importance_", "top_entropy_", "off_policy_")
LOSS_KEYS: dict[LossType, tuple[str, ...]] = {
    **dict.fromkeys(("grpo", "bnpo", "dr_grpo", "dapo", "luspo"), _CLIPPING),
    "cispo": ("epsilon_high", *_CLIPPING[2:]),
    "sapo": ("tau_", *_CLIPPING[2:]),
    "fipo": ("fipo_", *_CLIPPING),
    "real": ("real_",),
    "vespo": ("vespo_", *_CLIPPING[3:]),
}
_SCALING: dict[Estimator, Scaling] = {
    "grpo": "group",
    "rloo": "none",
    "reinforce_plus_plus": "batch",
}


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    num_generations: int = option(8, help="Answers for each prompt.", ge=1)
    num_generations_eval: int | None = option(None, help="The same, in evaluation.", ge=1)
    num_iterations: int = option(1, help="Passes over each step's answers.", ge=1)
    generation_batch_size: int | None = option(
        None, help="Answers that a step samples, as a multiple of the global batch.", ge=1
    )
    steps_per_generation: int | None = option(
        None, help="The same, in micro-batches (default: gradient_accumulation_steps).", ge=1
    )
    dynamic_sample: bool = option(False, help="Replace prompts whose rewards are all equal.")
    max_resample_times: int = option(3, help="The most further batches that it draws.", ge=1)


@dataclass(frozen=True, kw_only=True)
class GrpoSettings:
    loss_type: LossType = option("grpo", help="The policy term, and what it is averaged over.")
    beta: float = option(0.04, help="The weight of the KL from the reference.", ge=0)
    advantage_estimator: Estimator = option("grpo", help="The baseline.")
    scale_rewards: Scaling | None = option(
        None,
        help="Whose deviation divides an advantage (default: the estimator's own).",
        aliases={"true": "group", "false": "none"},
    )
    kl_in_reward: bool | None = option(
        None,
        help="Put the KL in the reward, and not the loss (default: unless the estimator is grpo).",
    )
    epsilon: float = option(0.2, help="How far the probability ratio may fall below 1.", gt=0)
    epsilon_high: float | None = option(
        None, help="How far it may rise (default: epsilon). In cispo, its cap (default: 5).", gt=0
    )
    delta: float | None = option(
        None, help="A cap on the ratio where the advantage is negative.", gt=1
    )
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = option(
        "token", help="What the ratio is taken over."
    )
    top_entropy_quantile: float = option(
        1.0, help="Train only this share of the tokens: the least certain.", gt=0, le=1
    )
    log_entropy: bool = option(False, help="Log the entropy, which takes one more forward pass.")
    overlong_filter: bool = option(False, help="Do not train on answers that were cut.")
    off_policy_sequence_mask_delta: float | None = option(
        None, help="Skip a bad answer whose mean log-prob has fallen by more than this.", ge=0
    )
    teacher_kl_coef: float = option(1.0, help="The weight of a teacher's signal.", gt=0)

    tau_pos: float = option(1.0, help="How steep sapo's gate is for a good answer.", gt=0)
    tau_neg: float = option(1.05, help="And for a bad one.", gt=0)
    fipo_decay_rate: float = option(32.0, help="The half-life of fipo's future, in tokens.", gt=0)
    fipo_clip_range: float = option(0.2, help="How far its weight may leave 1; 0 is any.", ge=0)
    fipo_clip_high_only: bool = option(True, help="Keep that weight at 1 or more.")
    fipo_safety_threshold: float = option(
        4.0, help="The ratio past which a bad token's weight is kept from 0.8 to 1.", gt=0
    )
    real_tau: float = option(0.5, help="The temperature of real's scores.", gt=0)
    vespo_k_pos: float = option(2.0, help="The power in vespo's weight, for a good answer.", ge=0)
    vespo_lambda_pos: float = option(3.0, help="Its decay.", gt=0)
    vespo_k_neg: float = option(3.0, help="The power for a bad answer.", ge=0)
    vespo_lambda_neg: float = option(2.0, help="Its decay.", gt=0)

    @property
    def scaling(self) -> Scaling:
        if self.loss_type == "real":  # it reads only the signs
            return "none"
        return self.scale_rewards or _SCALING[self.advantage_estimator]

    @property
    def has_kl_in_reward(self) -> bool:
        by_default = self.advantage_estimator != "grpo"
        return self.beta > 0 and (by_default if self.kl_in_reward is None else self.kl_in_reward)

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon_high or (5.0 if self.loss_type == "cispo" else self.epsilon)

    @property
    def reads_entropy(self) -> bool:
        return self.log_entropy or self.top_entropy_quantile < 1


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RewardedConfig):
    stage = "grpo"

    groups: GroupSettings
    grpo: GrpoSettings
    guide: TeacherSettings

    @property
    def has_reference(self) -> bool:
        return self.grpo.beta > 0

    @property
    def trains_on_sampler_log_probs(self) -> bool:
        return self.overlaps or self.grpo.off_policy_sequence_mask_delta is not None

    def check(self) -> Unused:
        return super().check() | _groups(self) | _grpo(self)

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


def _groups(config: GrpoConfig) -> Unused:
    groups, has_rewards = config.groups, bool(config.rewards.count)
    if not (has_rewards or config.teacher.is_given):
        raise UserError("grpo needs `reward_funcs`, `reward_model` or a teacher.")
    if has_rewards and groups.num_generations == 1:
        raise UserError("grpo compares a prompt's answers. Set `num_generations` to 2 or more.")
    if groups.generation_batch_size and groups.steps_per_generation:
        raise UserError(
            "`generation_batch_size` and `steps_per_generation` say the same. Keep one."
        )
    if not has_rewards and (groups.dynamic_sample or config.grpo.scaling == "gdpo"):
        raise UserError("`dynamic_sample` and `scale_rewards: gdpo` need rewards.")
    if config.length.truncation_strategy == "right":
        raise UserError(
            "grpo must keep a prompt's end. Set `truncation_strategy` to left or delete."
        )
    if groups.dynamic_sample:
        return {}
    return dict.fromkeys(changed(groups, "max_resample_"), "`dynamic_sample` is off")


def _grpo(config: GrpoConfig) -> Unused:
    settings, loss = config.grpo, config.grpo.loss_type
    masks = settings.off_policy_sequence_mask_delta is not None
    if config.teacher.is_given and (loss in ("real", "fipo") or masks):
        raise UserError(
            "A teacher gives each token its own advantage, which real, fipo and "
            "`off_policy_sequence_mask_delta` cannot use."
        )
    if settings.scaling == "gdpo" and (
        settings.advantage_estimator != "grpo" or settings.has_kl_in_reward
    ):
        raise UserError("gdpo replaces `advantage_estimator` and `kl_in_reward`. Leave them out.")
    if loss == "cispo" and settings.upper_epsilon <= 1:
        log.warning("In cispo, `epsilon_high` is the ratio's cap itself. Set it above 1.")
    if config.teacher.routes and config.rollout.temperature != 1:
        log.warning("A teacher server scores at temperature 1. Set `temperature: 1` to match it.")

    read = set(changed(settings, *LOSS_KEYS[loss]))
    given = {key for prefixes in LOSS_KEYS.values() for key in changed(settings, *prefixes)}
    if loss == "real" and settings.scale_rewards not in (None, "none"):
        given.add("scale_rewards")
    unused = dict.fromkeys(sorted(given - read), f"`loss_type` is {loss}")
    if not config.teacher.is_given:
        unused |= dict.fromkeys(changed(settings, "teacher_"), "there is no teacher")
    if not settings.beta:
        unused |= dict.fromkeys(changed(config.ref) + changed(settings, "kl_in_"), "`beta` is 0")
    return unused
