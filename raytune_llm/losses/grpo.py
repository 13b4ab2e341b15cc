"""GRPO's loss and its variants.

To add a loss, write its policy term and list it in `GRPO_LOSSES`. The choices of `loss_type`, its
checks and its help come from that table. An option of its own is a field of `VariantSettings`.

Loading a config imports this module, and must not wait for torch. So the code here uses methods
only: `a.where(condition, b)` in place of `torch.where(condition, a, b)`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from raytune_llm.config.option import option
from raytune_llm.losses.terms import (
    ByCompletion,
    PolicyLogProbs,
    Sum,
    Terms,
    clipped_surrogate,
    completion_index,
    optional_column,
    slices_of,
    token_sum,
)

if TYPE_CHECKING:
    from torch import Tensor

    from raytune_llm.config.grpo import GrpoSettings
    from raytune_llm.data.groups import Completion
    from raytune_llm.losses.own import OwnLoss
    from raytune_llm.models.batch import Batch
    from raytune_llm.models.model import Outputs
else:  # the settings' own annotations are read at run time, so none can be postponed
    Tensor = Batch = Completion = Outputs = OwnLoss = Any

_MAX_EXPONENT = 20

# The losses, and the metrics: each a value for each token, or else summed already.
PolicyTerm = tuple[Tensor, dict[str, Tensor | Sum]]


@dataclass(frozen=True)
class Tokens(ByCompletion):
    """What a policy term is given: a micro-batch's sampled tokens, one completion after another.

    Tensors are [tokens] unless they say otherwise. An episode's branches are one completion here.
    """

    log_probs: Tensor  # with gradient
    old_log_probs: Tensor  # before the step's first update
    stale_log_probs: Tensor | None  # the sampler's, if its weights may be older still
    staleness_weights: Tensor  # importance weights that correct for that; else 1
    advantages: Tensor
    branch_index: Tensor  # which sequence each token belongs to
    shares: Tensor  # [completions] 1, unless some of its branches are in other micro-batches
    group_sizes: list[int]  # completions in each group
    max_length: int  # the most tokens that a completion may have
    batch: Batch  # for its other columns

    def ratio(self, level: str) -> Tensor:
        """The importance ratio to the old policy, at an `importance_sampling_level`."""
        log_ratio = self.log_probs - self.old_log_probs
        if level == "token":
            return log_ratio.exp()
        mean = self.means(log_ratio)[self.completion_index]
        if level == "sequence":
            return mean.exp()
        return (mean.detach() + log_ratio - log_ratio.detach()).exp()


@dataclass(frozen=True, kw_only=True)
class VariantSettings:
    """The options that only one policy term reads. `GrpoSettings` has these and the shared ones."""

    tau_pos: float = option(1.0, help="Steepness of the gate for positive advantages (sapo).", gt=0)
    tau_neg: float = option(1.05, help="Steepness of the gate for other advantages (sapo).", gt=0)
    fipo_decay_rate: float = option(
        32.0, help="Half-life of the future KL's discount, in tokens (fipo).", gt=0
    )
    fipo_clip_range: float = option(
        0.2, help="Clip range of the influence weight around 1; 0 does not clip (fipo).", ge=0
    )
    fipo_clip_high_only: bool = option(True, help="Keep the influence weight at 1 or more (fipo).")
    fipo_safety_threshold: float = option(
        4.0,
        help="Importance ratio above which a token of negative advantage has its influence weight "
        "clipped to between 0.8 and 1 (fipo).",
        gt=0,
    )
    real_tau: float = option(0.5, help="Temperature of the completions' scores (real).", gt=0)
    vespo_k_pos: float = option(2.0, help="Kernel's power for advantages from 0 up (vespo).", ge=0)
    vespo_lambda_pos: float = option(
        3.0, help="Kernel's decay for advantages from 0 up (vespo).", gt=0
    )
    vespo_k_neg: float = option(3.0, help="Kernel's power for negative advantages (vespo).", ge=0)
    vespo_lambda_neg: float = option(
        2.0, help="Kernel's decay for negative advantages (vespo).", gt=0
    )


# Policy terms


def clipped(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """PPO's clipped surrogate."""
    ratio = t.ratio(s.importance_sampling_level)
    losses, metrics = _clip(ratio, t.advantages, s)
    return t.staleness_weights * losses, metrics


def _clip(ratio: Tensor, advantages: Tensor, s: "GrpoSettings") -> PolicyTerm:
    low, high = 1 - s.epsilon, 1 + s.upper_epsilon
    is_low, is_high = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    return clipped_surrogate(ratio, advantages, low, high, s.delta or math.inf), {
        "clip_ratio/low_mean": is_low,
        "clip_ratio/high_mean": is_high,
        "clip_ratio/region_mean": is_low | is_high,
    }


def cispo(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """-min(r, cap) A log p, with no gradient through the ratio r."""
    ratio, cap = t.ratio(s.importance_sampling_level), s.upper_epsilon
    losses = -t.staleness_weights * ratio.detach().clamp(max=cap) * t.advantages * t.log_probs
    return losses, {"cispo_clip_ratio": (ratio > cap) & (t.advantages > 0)}


def sapo(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """-A (4 / tau) sigmoid(tau (r - 1)): a soft gate in place of the clip."""
    ratio = t.ratio(s.importance_sampling_level)
    tau = _select(t.advantages > 0, s.tau_pos, s.tau_neg)
    return -t.staleness_weights * t.advantages * 4 / tau * (tau * (ratio - 1)).sigmoid(), {}


def fipo(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """The clipped surrogate, weighted by the discounted log-ratios of the tokens that follow."""
    ratio = t.ratio(s.importance_sampling_level)
    losses, metrics = _clip(ratio, t.advantages, s)

    future_kl = (t.log_probs - t.old_log_probs).detach() * (ratio <= (s.delta or math.inf))
    decay, index = 2 ** (-1 / s.fipo_decay_rate), t.branch_index
    for reach in (2**power for power in range(len(index).bit_length())):  # a scan by doubling
        future_kl[:-reach] += decay**reach * (index[:-reach] == index[reach:]) * future_kl[reach:]

    weight = future_kl.clamp(max=_MAX_EXPONENT).exp()
    if clip := s.fipo_clip_range:
        weight = weight.clamp(1 if s.fipo_clip_high_only else 1 - clip, 1 + clip)
    is_unsafe = (t.advantages < 0) & (ratio > s.fipo_safety_threshold)
    weight = weight.clamp(0.8, 1).where(is_unsafe, weight)
    return t.staleness_weights * weight * losses, metrics | {
        "fipo/future_kl_mean": future_kl,
        "fipo/influence_weight_mean": weight,
        "fipo/safety_keep_ratio": ~is_unsafe,
    }


def real(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """For each group, a classifier's loss that tells positive completions from the others."""
    start = t.old_log_probs if t.stale_log_probs is None else t.stale_log_probs
    scores = t.means(t.log_probs - start) / s.real_tau
    is_positive = t.sums(t.advantages) > 0
    is_negative = ~is_positive & (t.lengths > 0)
    losses = scores.new_zeros(len(t.group_sizes))
    for number, group in enumerate(slices_of(t.group_sizes)):
        own, positive, negative = scores[group], is_positive[group], is_negative[group]
        loss = _log1p_sum_exp(-own, positive) + _log1p_sum_exp(own, negative)
        losses[number] = loss * (positive.any() & negative.any())
    return losses, {}


def vespo(t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """-A log p, weighted by w^k exp(lambda (1 - w)), where w is the whole completion's ratio."""
    per_token = (t.log_probs - t.old_log_probs).detach().clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
    log_w = t.sums(per_token + t.staleness_weights.log())[t.completion_index]
    log_w = log_w.clamp(math.log(1e-8), _MAX_EXPONENT)
    k = _select(t.advantages >= 0, s.vespo_k_pos, s.vespo_k_neg)
    decay = _select(t.advantages >= 0, s.vespo_lambda_pos, s.vespo_lambda_neg)
    return -(k * log_w + decay * (1 - log_w.exp())).exp() * t.advantages * t.log_probs, {}


def _users_term(own: OwnLoss, t: Tokens, s: "GrpoSettings") -> PolicyTerm:
    """The function that `loss_type` names. A completion's loss goes to each of its tokens."""
    columns = {"advantages": t.advantages, "old_log_probs": t.old_log_probs}
    losses, sums = own.on(t.log_probs, t.batch, t, **columns)
    losses = losses if own.is_per_token else losses[t.completion_index]
    return t.staleness_weights * losses, dict(sums)


def _select(condition: Tensor, if_true: float, if_false: float) -> Tensor:
    return condition.float().fill_(if_false).masked_fill(condition, if_true)


def _log1p_sum_exp(scores: Tensor, mask: Tensor) -> Tensor:
    """log(1 + sum(exp(scores[mask])))"""
    with_zero = scores.new_zeros(len(scores) + 1)
    with_zero[1:] = scores.masked_fill(~mask, -math.inf)
    return with_zero.logsumexp(0)


# Reductions: what a loss is averaged over


def token_mean(losses: Tensor, t: Tokens) -> Sum:
    return Sum(losses.sum(), "tokens")


def seq_mean_token_mean(losses: Tensor, t: Tokens) -> Sum:
    return Sum((t.means(losses) * t.shares).sum(), "completions")


def seq_mean_token_sum(losses: Tensor, t: Tokens) -> Sum:
    return Sum(losses.sum(), "completions")


def seq_mean_over_max_length(losses: Tensor, t: Tokens) -> Sum:
    return Sum(losses.sum() / t.max_length, "completions")


def group_mean(losses: Tensor, t: Tokens) -> Sum:
    return Sum(losses.sum(), "groups")


@dataclass(frozen=True)
class LossType:
    """An entry of `GRPO_LOSSES`: all that the step and the config need to know of a loss."""

    policy_term: Callable[[Tokens, "GrpoSettings"], PolicyTerm] | None  # see `OWN_LOSS`
    reduction: Callable[[Tensor, Tokens], Sum]
    # The settings that the policy term reads. Under a loss that does not list one, it is unused.
    options: tuple[str, ...] = ()
    # If the loss takes `epsilon_high` as a cap on the ratio itself: that cap's default.
    ratio_cap: float | None = None
    # The term gives one loss for each group, and not each token. Groups are then never divided.
    couples_group: bool = False
    # A token's loss depends on all of its completion. An episode's branches then stay together.
    couples_tokens: bool = False
    # It reads only the advantages' signs, so `scale_rewards` does not apply.
    uses_signs_only: bool = False
    # Advantages may differ between a completion's tokens, as they do with a teacher.
    takes_token_advantages: bool = True
    # Where the advantages are 0, so are the term and its metrics. Such groups need not be run.
    vanishes_with_advantages: bool = True


_LEVEL = "importance_sampling_level"
_CLIP = ("epsilon", "epsilon_high", "delta", _LEVEL)
_FIPO = ("fipo_decay_rate", "fipo_clip_range", "fipo_clip_high_only", "fipo_safety_threshold")
_VESPO = ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")

GRPO_LOSSES: dict[str, LossType] = {
    "grpo": LossType(clipped, seq_mean_token_mean, _CLIP),
    "bnpo": LossType(clipped, token_mean, _CLIP),
    "dr_grpo": LossType(clipped, seq_mean_over_max_length, _CLIP),
    "dapo": LossType(clipped, token_mean, _CLIP),
    "cispo": LossType(cispo, token_mean, ("epsilon_high", _LEVEL), ratio_cap=5.0),
    "sapo": LossType(sapo, seq_mean_token_mean, ("tau_pos", "tau_neg", _LEVEL)),
    "fipo": LossType(
        fipo,
        token_mean,
        _CLIP + _FIPO,
        takes_token_advantages=False,
        vanishes_with_advantages=False,
    ),
    "real": LossType(
        real,
        group_mean,
        ("real_tau",),
        couples_group=True,
        uses_signs_only=True,
        takes_token_advantages=False,
    ),
    "luspo": LossType(clipped, seq_mean_token_sum, _CLIP),
    "vespo": LossType(vespo, token_mean, _VESPO, couples_tokens=True),
}
# For `loss_type: file.py:function`. It lacks its policy term until a worker has loaded that.
OWN_LOSS = LossType(None, token_mean, couples_tokens=True, vanishes_with_advantages=False)


def _entry_for(own: OwnLoss) -> LossType:
    reduction = token_mean if own.is_per_token else seq_mean_token_mean
    return replace(OWN_LOSS, policy_term=partial(_users_term, own), reduction=reduction)


@dataclass(frozen=True)
class GrpoLoss:
    """What every entry shares: its inputs from the batch, the teacher, the masks, the KL term."""

    settings: "GrpoSettings"
    max_length: int  # the most tokens that a completion may have
    staleness_cap: float | None = None  # None if the sampler has the trainer's weights
    own: OwnLoss | None = None  # the policy term, if `loss_type` names a function

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        s, log_probs = self.settings, PolicyLogProbs.of(outputs, batch)
        advantages, metrics = batch.column("advantages"), {}
        kl_penalty = log_probs.old.new_zeros(len(advantages))
        if (reference := optional_column(batch, "reference_log_probs")) is not None:
            metrics["kl"] = _kl_estimate(reference - log_probs.current)
            kl_penalty = kl_penalty if s.has_kl_in_reward else s.beta * metrics["kl"]
        if (teacher := optional_column(batch, "teacher_log_probs")) is not None:
            advantages = advantages + s.teacher_kl_coef * (teacher - log_probs.old)
            metrics["teacher_kl"] = _kl_estimate(teacher - log_probs.old)

        entry = _entry_for(self.own) if self.own else s.loss
        assert entry.policy_term
        tokens = self._tokens(log_probs, advantages, batch)
        losses, of_term = entry.policy_term(tokens, s)
        sums = {
            name: values if isinstance(values, Sum) else token_sum(values, batch.weights)
            for name, values in (of_term | metrics).items()
        }
        sums |= log_probs.sampler_gap(batch.weights)
        if entry.couples_group:
            kl_term = token_sum(kl_penalty, batch.weights)
            return Terms(entry.reduction(losses, tokens), sums, [kl_term])
        masked = self._masked(losses, tokens)
        return Terms(entry.reduction(masked + kl_penalty, tokens), sums)

    def _tokens(self, log_probs: PolicyLogProbs, advantages: Tensor, batch: Batch) -> Tokens:
        by_group = [_episodes(group.completions) for group in batch.groups]
        episodes, scored = [each for own in by_group for each in own], iter(batch.scored_lengths)
        lengths = batch.on_device([sum(next(scored) for _ in each) for each in episodes])
        return Tokens(
            log_probs=log_probs.current,
            old_log_probs=log_probs.old,
            stale_log_probs=log_probs.sampler if self.staleness_cap else None,
            staleness_weights=log_probs.staleness_weights(self.staleness_cap),
            advantages=advantages,
            completion_index=completion_index(lengths, len(advantages)),
            branch_index=completion_index(batch.scored_counts, len(advantages)),
            lengths=lengths,
            shares=batch.on_device([sum(b.share for b in each) for each in episodes]),
            group_sizes=list(map(len, by_group)),
            max_length=self.max_length,
            batch=batch,
        )

    def _masked(self, losses: Tensor, t: Tokens) -> Tensor:
        """The masks leave the KL term and the denominator as they are."""
        if (entropy_mask := optional_column(t.batch, "entropy_mask")) is not None:
            losses = losses * entropy_mask
        if (limit := self.settings.off_policy_sequence_mask_delta) is not None:
            drop = t.means(t.batch.column("sampler_log_probs") - t.log_probs.detach())
            losses = losses * ((t.advantages >= 0) | (drop[t.completion_index] <= limit))
        return losses


def _episodes(completions: Sequence[Completion]) -> list[Sequence[Completion]]:
    """A group's completions, with the branches of each episode together."""
    starts = [at for at, each in enumerate(completions) if not (at and each.branch)]
    return [completions[start:end] for start, end in pairwise([*starts, len(completions)])]


def _kl_estimate(log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(ours || theirs), from log(theirs / ours). It is never negative."""
    log_ratio = log_ratio.clamp(max=_MAX_EXPONENT)
    return log_ratio.expm1() - log_ratio
