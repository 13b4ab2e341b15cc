"""The settings of GRPO and its relatives."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option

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
