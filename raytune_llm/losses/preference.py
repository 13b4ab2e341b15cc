"""The objective of dpo, orpo, cpo and simpo: a weighted sum of pair losses and cross-entropies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.config.preference import KtoSettings
from raytune_llm.losses.pairs import PAIR_LOSSES, SORTED_LOSSES, PairLoss, Pairs, logistic
from raytune_llm.losses.terms import Sum, Terms, answer_sums, by_side
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import to_device
from raytune_llm.models.model import Outputs


@dataclass(frozen=True, kw_only=True)
class PreferenceObjective:
    losses: Sequence[tuple[str | PairLoss, float]]  # with their weights
    beta: float
    label_smoothing: float = 0.0
    tau: float = 0.05
    excess_weight: float = 1.0  # of the tokens by which one answer is longer than the other
    token_nll: float = 0.0  # the weight of the cross-entropy over all chosen tokens
    answer_nll: float = 0.0  # the weight of each chosen answer's own mean cross-entropy
    rewards_per_token: bool = False
    extra_metrics: Mapping[str, PairLoss] = field(default_factory=dict)

    @property
    def sorts(self) -> bool:
        return any(loss in SORTED_LOSSES for loss, _ in self.losses)

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        assert outputs.log_probs is not None
        answers = outputs.log_probs.split(batch.scored_lengths)
        has_reference = "reference" in batch.groups[0].columns
        pairs = self.pairs(answers, batch.group_column("reference") if has_reference else None)
        nll = -answer_sums(answers[::2])
        per_pair = self.answer_nll * nll / pairs.chosen_length
        for loss, weight in self.losses:
            per_pair = per_pair + weight * self._loss(loss, pairs, batch)

        rewards = self.rewards(pairs)
        metrics = ranking_metrics(*rewards.unbind(1))
        metrics |= {name: Sum(of(pairs).sum(), "groups") for name, of in self.extra_metrics.items()}
        sides = torch.arange(len(answers), device=nll.device) % 2 == 0
        metrics |= by_side(
            torch.stack([pairs.chosen, pairs.rejected], 1).flatten(), outputs, batch, sides
        )
        if self.token_nll or self.answer_nll:
            metrics["nll_loss"] = Sum(nll.sum(), "chosen_tokens")
        imitation = Sum(self.token_nll * nll.sum(), "chosen_tokens")
        return Terms(Sum(per_pair.sum(), "groups"), metrics, [imitation] if self.token_nll else [])

    def totals(self, answers: Sequence[Tensor]) -> Tensor:
        """From each answer's per-token log-probs, chosen and rejected in turn, to [pairs, 2].

        In float64: a margin is a small difference of such sums, and fp32 would round it coarsely.
        """
        totals, answers = [], [answer.double() for answer in answers]
        for sides in zip(answers[::2], answers[1::2], strict=True):
            shared = min(map(len, sides))
            totals += [
                side[:shared].sum() + self.excess_weight * side[shared:].sum() for side in sides
            ]
        return torch.stack(totals).view(-1, 2)

    def pairs(self, answers: Sequence[Tensor], reference: Tensor | None) -> Pairs:
        own = self.totals(answers)
        lengths = to_device(list(map(len, answers)), own.device, own.dtype).view(-1, 2)
        reference = torch.zeros_like(own) if reference is None else reference
        return Pairs(
            chosen=own[:, 0],
            rejected=own[:, 1],
            reference_chosen=reference[:, 0],
            reference_rejected=reference[:, 1],
            chosen_length=lengths[:, 0],
            rejected_length=lengths[:, 1],
            beta=self.beta,
            label_smoothing=self.label_smoothing,
            tau=self.tau,
        )

    def rewards(self, pairs: Pairs) -> Tensor:
        """[pairs, 2]: beta times what the loss compares."""
        rewards = self.beta * torch.stack([pairs.chosen_ratio, pairs.rejected_ratio], 1)
        lengths = torch.stack([pairs.chosen_length, pairs.rejected_length], 1)
        return rewards / lengths if self.rewards_per_token else rewards

    def _loss(self, loss: str | PairLoss, pairs: Pairs, batch: Batch) -> Tensor:
        if not isinstance(loss, str):
            return loss(pairs)
        if loss in SORTED_LOSSES:
            return SORTED_LOSSES[loss](pairs, batch.group_column("rivals"))
        return PAIR_LOSSES[loss](pairs)


def ranking_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Sum]:
    metrics = {
        "accuracy": chosen > rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
    }
    return {name: Sum(per_pair.sum(), "groups") for name, per_pair in metrics.items()}


def rm_loss(outputs: Outputs, batch: Batch, centering: float = 0.0) -> Terms:
    assert outputs.scores is not None
    chosen, rejected = outputs.scores.view(-1, 2).unbind(1)
    loss = logistic(chosen - rejected - batch.group_column("margin", 0.0)).sum()
    metrics = ranking_metrics(chosen, rejected)
    if centering:
        metrics["center_rewards_loss"] = Sum(((chosen + rejected) ** 2).sum(), "groups")
        loss = loss + centering * metrics["center_rewards_loss"].value
    return Terms(Sum(loss, "groups"), metrics)


def kto_loss(outputs: Outputs, batch: Batch, settings: KtoSettings) -> Terms:
    """`apo_zero_unpaired` is the same loss with a baseline of 0."""
    assert outputs.log_probs is not None
    log_probs = answer_sums(outputs.log_probs.split(batch.scored_lengths))
    ratios = log_probs - batch.group_column("reference")[:, 0]
    is_good, baseline = batch.group_column("desirable").bool(), batch.group_column("baseline", 0.0)

    gain = settings.pref_beta * torch.where(is_good, ratios - baseline, baseline - ratios)
    weights = torch.where(is_good, settings.kto_chosen_weight, settings.kto_rejected_weight)
    rewards = settings.pref_beta * ratios
    metrics = {
        "kl": Sum(baseline.sum(), "groups"),
        "rewards/chosen": Sum((rewards * is_good).sum(), "chosen"),
        "rewards/rejected": Sum((rewards * ~is_good).sum(), "rejected"),
    }
    loss = Sum((weights * (1 - gain.sigmoid())).sum(), "groups")
    return Terms(loss, metrics | by_side(log_probs, outputs, batch, is_good))
