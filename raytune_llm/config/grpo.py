"""The config of the grpo stage. The options of a single loss are beside it, in `losses/grpo.py`."""

import logging
from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.online_stages import RewardedConfig
from raytune_llm.config.option import Unused, changed, option
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.errors import UserError
from raytune_llm.losses.advantages import ADVANTAGE_ESTIMATORS, AdvantageEstimator, Scaling
from raytune_llm.losses.grpo import GRPO_LOSSES, OWN_LOSS, LossType, VariantSettings

log = logging.getLogger(__name__)

_TOKEN_MASKS = ("top_entropy_quantile", "off_policy_sequence_mask_delta")


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    num_generations: int = option(8, help="Completions sampled for each prompt (GRPO).", ge=1)
    num_generations_eval: int | None = option(
        None, help="Completions for each prompt in evaluation (default: num_generations).", ge=1
    )
    num_iterations: int = option(1, help="How often each step's completions are trained on.", ge=1)
    generation_batch_size: int | None = option(
        None, help="Completions that a step samples; a multiple of the global batch size.", ge=1
    )
    steps_per_generation: int | None = option(
        None,
        help="Micro-batches that a step samples (default: gradient_accumulation_steps).",
        ge=1,
    )
    dynamic_sample: bool = option(
        False, help="Replace groups whose rewards are all equal with newly sampled ones."
    )
    max_resample_times: int = option(
        3, help="The most further batches that `dynamic_sample` takes in a step.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class _SharedSettings:
    loss_type: str = option(
        "grpo",
        help="The GRPO loss: its policy term and its averaging. Your own is file.py:function.",
        choices=GRPO_LOSSES,
        code=True,
    )
    beta: float = option(0.04, help="Weight of the KL penalty to the reference model.", ge=0)
    advantage_estimator: str = option(
        "grpo", help="How rewards become advantages.", choices=ADVANTAGE_ESTIMATORS
    )
    scale_rewards: Scaling | None = option(
        None,
        help="Which standard deviation divides the advantages (default: set by the estimator).",
        aliases={"true": "group", "false": "none"},
    )
    kl_in_reward: bool | None = option(
        None,
        help="Subtract the KL penalty from the reward, in place of adding it to the loss "
        "(default: set by the estimator).",
    )
    epsilon: float = option(0.2, help="Clip range of the importance ratio, below 1.", gt=0)
    epsilon_high: float | None = option(
        None,
        help="Clip range of the importance ratio, above 1 (default: epsilon). In cispo, the cap on "
        "the ratio itself (default: 5).",
        gt=0,
    )
    delta: float | None = option(
        None, help="Cap on the importance ratio where the advantage is negative.", gt=1
    )
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = option(
        "token", help="Whether the importance ratio is of each token or of the whole completion."
    )
    top_entropy_quantile: float = option(
        1.0, help="Train only this share of the tokens, those of the highest entropy.", gt=0, le=1
    )
    log_entropy: bool = option(False, help="Log the entropy, which takes one more forward pass.")
    overlong_filter: bool = option(False, help="Do not train on truncated completions.")
    off_policy_sequence_mask_delta: float | None = option(
        None,
        help="Mask a completion of negative advantage whose mean log-prob has fallen by more than "
        "this since it was sampled.",
        ge=0,
    )
    teacher_kl_coef: float = option(
        1.0, help="Weight of the teacher's log-ratio in each token's advantage.", gt=0
    )


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(VariantSettings, _SharedSettings):  # the last base's options are listed first
    @property
    def loss(self) -> LossType:
        return OWN_LOSS if ":" in self.loss_type else GRPO_LOSSES[self.loss_type]

    @property
    def estimator(self) -> AdvantageEstimator:
        return ADVANTAGE_ESTIMATORS[self.advantage_estimator]

    @property
    def scaling(self) -> Scaling:
        if self.loss.uses_signs_only:
            return "none"
        return self.scale_rewards or self.estimator.scale_rewards

    @property
    def has_kl_in_reward(self) -> bool:
        given = self.kl_in_reward
        return self.beta > 0 and (self.estimator.kl_in_reward if given is None else given)

    @property
    def couples_tokens(self) -> bool:
        """Whether a token's loss depends on the other tokens of its completion."""
        is_masked = self.off_policy_sequence_mask_delta is not None
        return self.loss.couples_tokens or is_masked or self.importance_sampling_level != "token"

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon_high or self.loss.ratio_cap or self.epsilon

    @property
    def needs_entropy(self) -> bool:
        return self.log_entropy or self.top_entropy_quantile < 1


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RewardedConfig):
    stage = "grpo"

    groups: GroupSettings
    grpo: GrpoSettings
    teacher_settings: TeacherSettings

    @property
    def has_reference(self) -> bool:
        return self.grpo.beta > 0

    @property
    def discards_rollouts(self) -> bool:
        return self.groups.dynamic_sample

    @property
    def trains_on_sampler_log_probs(self) -> bool:
        return self.overlaps or self.grpo.off_policy_sequence_mask_delta is not None

    @property
    def loss_columns(self) -> list[str]:
        others = ["reference"] * self.has_reference + ["teacher"] * self.teacher.is_given
        return ["advantages", *(f"{each}_log_probs" for each in ("old", "sampler", *others))]

    def check(self) -> Unused:
        return super().check() | _check_groups(self) | _check_loss(self)

    def completions_per_step(self, global_batch_size: int) -> int:
        return global_batch_size * self._batches_sampled(global_batch_size)

    def rows_per_step(self, global_batch_size: int) -> int:
        completions = self.completions_per_step(global_batch_size)
        size = self.groups.num_generations
        if (global_batch_size if self.grpo.loss.couples_group else completions) % size:
            raise UserError(
                f"A batch has {global_batch_size} completions, which are not whole groups of "
                f"`num_generations` {size}. Set `global_batch_size` to a multiple of {size}."
            )
        return completions // size

    def updates_per_step(self, global_batch_size: int) -> int:
        return self._batches_sampled(global_batch_size) * self.groups.num_iterations

    def _batches_sampled(self, global_batch_size: int) -> int:
        """At least 1: to sample a batch in parts would give the same completions as at once."""
        key, whole = "generation_batch_size", global_batch_size
        if self.groups.steps_per_generation:
            key, whole = "steps_per_generation", self.batch.gradient_accumulation_steps
        given: int = getattr(self.groups, key) or whole
        if given % whole and whole % given:
            raise UserError(f"`{key}` is {given}, and an update takes {whole}. Give a multiple.")
        return max(given // whole, 1)


def _check_groups(config: GrpoConfig) -> Unused:
    groups, has_rewards = config.groups, config.has_rewards
    if not (has_rewards or config.teacher.is_given):
        raise UserError("grpo needs `reward_funcs`, `reward_model` or a teacher.")
    if has_rewards and groups.num_generations == 1:
        raise UserError("grpo compares a prompt's completions. Set `num_generations` to 2 or more.")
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


def _check_loss(config: GrpoConfig) -> Unused:
    settings, name, loss = config.grpo, config.grpo.loss_type, config.grpo.loss
    masks = settings.off_policy_sequence_mask_delta is not None
    if config.teacher.is_given and (masks or not loss.takes_token_advantages):
        culprit = "off_policy_sequence_mask_delta" if masks else f"loss_type: {name}"
        raise UserError(
            f"A teacher gives each token its own advantage, which `{culprit}` cannot use."
        )
    if settings.scaling == "gdpo" and (
        changed(settings, "advantage_estimator") or settings.has_kl_in_reward
    ):
        raise UserError("gdpo replaces `advantage_estimator` and `kl_in_reward`. Leave them out.")
    if loss.ratio_cap and settings.upper_epsilon <= 1:
        log.warning("In %s, `epsilon_high` is the ratio's cap itself. Set it above 1.", name)
    if config.teacher.routes and config.rollout.temperature != 1:
        log.warning("A teacher server scores at temperature 1. Set `temperature: 1` to match it.")

    ignored = {key for each in GRPO_LOSSES.values() for key in each.options} - set(loss.options)
    if loss.couples_group:
        ignored.update(_TOKEN_MASKS)
    if loss.uses_signs_only and settings.scale_rewards != "none":
        ignored.add("scale_rewards")
    given = sorted(ignored.intersection(changed(settings)))
    unused = dict.fromkeys(given, f"`loss_type` is {name}")
    if not config.teacher.is_given:
        unused |= dict.fromkeys(changed(settings, "teacher_"), "there is no teacher")
    if not settings.beta:
        unused |= dict.fromkeys(changed(config.ref) + changed(settings, "kl_in_"), "`beta` is 0")
    return unused
