"""GRPO and its relatives. They differ in the policy term, and in what it is averaged over."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raytune_llm.config.grpo import GrpoSettings
from raytune_llm.losses.terms import (
    Sum,
    Terms,
    old_log_probs,
    sampler_gap,
    staleness_weights,
    token_sum,
)
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import to_device
from raytune_llm.models.model import Outputs

_LARGEST_EXPONENT = 20

PerToken = dict[str, Tensor]


class _Answers:
    """Sums over the tokens of each answer in a batch."""

    def __init__(self, batch: Batch) -> None:
        self.lengths = to_device(batch.scored_lengths, batch.ids.device)
        self.of_token = torch.repeat_interleave(self.lengths, output_size=len(batch.targets))

    def sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.lengths)).index_add(0, self.of_token, values)

    def means(self, values: Tensor) -> Tensor:
        return self.sums(values) / self.lengths.clamp(min=1)

    def mean_at_each(self, values: Tensor) -> Tensor:
        return self.means(values)[self.of_token]

    def discounted(self, values: Tensor, decay: float, longest: int) -> Tensor:
        """At each token, the sum of its answer's values from there on. The reach doubles."""
        for reach in (2**power for power in range(longest.bit_length())):
            is_own = self.of_token[:-reach] == self.of_token[reach:]
            values = torch.cat(
                [values[:-reach] + decay**reach * is_own * values[reach:], values[-reach:]]
            )
        return values


@dataclass(frozen=True)
class GrpoObjective:
    settings: GrpoSettings
    longest: int  # the most tokens in an answer
    staleness_cap: float | None = None  # None if the sampler has the trainer's weights

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        settings, now, answers = self.settings, outputs.log_probs, _Answers(batch)
        assert now is not None
        old, advantages = old_log_probs(outputs, batch), batch.column("advantages")
        metrics: PerToken = {}
        penalty = torch.zeros_like(now)
        if batch.has("reference_log_probs"):
            metrics["kl"] = _kl_estimate(batch.column("reference_log_probs") - now)
            penalty = penalty if settings.has_kl_in_reward else settings.beta * metrics["kl"]
        if batch.has("teacher_log_probs"):
            lead = batch.column("teacher_log_probs") - old
            advantages = advantages + settings.teacher_kl_coef * lead
            metrics["teacher_kl"] = _kl_estimate(lead)

        if settings.loss_type == "real":
            start = batch.column("sampler_log_probs") if self.staleness_cap else old
            loss = self._real(now - start, advantages, answers, batch)
            more = [token_sum(penalty, batch)]
        else:
            policy = self._policy_term(now, old, advantages, answers, batch, metrics)
            kept = self._kept(now, advantages, answers, batch)
            loss, more = self._reduced(policy * kept + penalty, answers), []
        sums = {name: token_sum(values, batch) for name, values in metrics.items()}
        return Terms(loss, sums | sampler_gap(outputs, batch), more)

    def _policy_term(
        self,
        now: Tensor,
        old: Tensor,
        advantages: Tensor,
        answers: _Answers,
        batch: Batch,
        metrics: PerToken,
    ) -> Tensor:
        settings, loss = self.settings, self.settings.loss_type
        ratio = self._ratio(now - old, answers)
        correction = staleness_weights(old, batch, self.staleness_cap)
        if loss == "vespo":
            shift = (now - old).detach().clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
            log_ratio = answers.sums(shift + correction.log())[answers.of_token]
            return -self._vespo_weight(log_ratio, advantages) * advantages * now
        if loss == "cispo":
            metrics["cispo_clip_ratio"] = (ratio > settings.upper_epsilon) & (advantages > 0)
            return -correction * ratio.detach().clamp(max=settings.upper_epsilon) * advantages * now
        if loss == "sapo":
            tau = torch.where(advantages > 0, settings.tau_pos, settings.tau_neg)
            return -correction * advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))

        low, high = 1 - settings.epsilon, 1 + settings.upper_epsilon
        metrics["clip_ratio/low_mean"] = is_low = (ratio < low) & (advantages < 0)
        metrics["clip_ratio/high_mean"] = is_high = (ratio > high) & (advantages > 0)
        metrics["clip_ratio/region_mean"] = is_low | is_high
        capped = ratio.clamp(max=settings.delta or math.inf)
        if loss == "fipo":
            with torch.no_grad():
                future = (now - old) * (ratio <= (settings.delta or math.inf))
                future = answers.discounted(future, 2 ** (-1 / settings.fipo_decay_rate), len(now))
                correction = correction * self._fipo_weight(future, ratio, advantages, metrics)
        return -correction * torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages)

    def _ratio(self, log_ratio: Tensor, answers: _Answers) -> Tensor:
        level = self.settings.importance_sampling_level
        if level == "token":
            return log_ratio.exp()
        mean = answers.mean_at_each(log_ratio)
        if level == "sequence":
            return mean.exp()
        return (mean.detach() + log_ratio - log_ratio.detach()).exp()

    def _vespo_weight(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        settings, is_good = self.settings, advantages >= 0
        power = torch.where(is_good, settings.vespo_k_pos, settings.vespo_k_neg)
        decay = torch.where(is_good, settings.vespo_lambda_pos, settings.vespo_lambda_neg)
        log_ratio = log_ratio.clamp(math.log(1e-8), _LARGEST_EXPONENT)
        return (power * log_ratio + decay * (1 - log_ratio.exp())).exp()

    def _fipo_weight(
        self, future: Tensor, ratio: Tensor, advantages: Tensor, metrics: PerToken
    ) -> Tensor:
        settings, weight = self.settings, future.clamp(max=_LARGEST_EXPONENT).exp()
        if reach := settings.fipo_clip_range:
            weight = weight.clamp(1 if settings.fipo_clip_high_only else 1 - reach, 1 + reach)
        is_unsafe = (advantages < 0) & (ratio > settings.fipo_safety_threshold)
        weight = torch.where(is_unsafe, weight.clamp(0.8, 1), weight)
        metrics["fipo/future_kl_mean"] = future
        metrics["fipo/influence_weight_mean"] = weight
        metrics["fipo/safety_keep_ratio"] = ~is_unsafe
        return weight

    def _kept(self, now: Tensor, advantages: Tensor, answers: _Answers, batch: Batch) -> Tensor:
        """The masks. They leave the KL term, and what the loss is divided by, as they are."""
        kept = batch.column("is_uncertain") if batch.has("is_uncertain") else torch.ones_like(now)
        if (most := self.settings.off_policy_sequence_mask_delta) is None:
            return kept
        fall = answers.mean_at_each(batch.column("sampler_log_probs") - now.detach())
        return kept * ((advantages >= 0) | (fall <= most))

    def _reduced(self, losses: Tensor, answers: _Answers) -> Sum:
        loss = self.settings.loss_type
        if loss in ("grpo", "sapo"):
            return Sum(answers.means(losses).sum(), "completions")
        if loss in ("dr_grpo", "luspo"):
            return Sum(losses.sum() / (self.longest if loss == "dr_grpo" else 1), "completions")
        return Sum(losses.sum(), "tokens")

    def _real(self, log_ratio: Tensor, advantages: Tensor, answers: _Answers, batch: Batch) -> Sum:
        """In each group, the good answers are to be told from the others."""
        scores = answers.means(log_ratio) / self.settings.real_tau
        is_good = answers.sums(advantages) > 0
        is_bad = ~is_good & (answers.lengths > 0)
        sizes = [len(group.completions) for group in batch.groups]
        groups = zip(scores.split(sizes), is_good.split(sizes), is_bad.split(sizes), strict=True)
        losses = [
            (_log1p_sum_exp(-own, good) + _log1p_sum_exp(own, bad)) * (good.any() & bad.any())
            for own, good, bad in groups
        ]
        return Sum(torch.stack(losses).sum(), "groups")


def _log1p_sum_exp(scores: Tensor, counts: Tensor) -> Tensor:
    """log(1 + the sum of e to the power of each score that counts)"""
    return torch.cat([scores.new_zeros(1), scores.masked_fill(~counts, -math.inf)]).logsumexp(0)


def _kl_estimate(lead: Tensor) -> Tensor:
    """Of KL(ours || theirs), from their log-prob less ours. It is never negative."""
    lead = lead.clamp(max=_LARGEST_EXPONENT)
    return lead.expm1() - lead
