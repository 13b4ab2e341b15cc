"""The losses of the preference stages: rm, kto, and the sum of pair losses that the others use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.config.preference import KtoSettings
from raytune_llm.losses.pairs import PAIR_LOSSES, SORTED_LOSSES, PairLoss, Pairs, logistic
from raytune_llm.losses.terms import Sum, Terms
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import to_device
from raytune_llm.models.model import Outputs


@dataclass(frozen=True, kw_only=True)
class PreferenceLoss:
    """dpo, orpo, cpo and simpo: a weighted sum of pair losses and cross-entropies."""

    losses: Sequence[tuple[str | PairLoss, float]]  # with their weights
    beta: float
    label_smoothing: float = 0.0
    tau: float = 0.05
    excess_weight: float = 1.0  # of the tokens by which one completion is longer than the other
    token_nll: float = 0.0  # the weight of the cross-entropy over all chosen tokens
    completion_nll: float = 0.0  # the weight of each chosen completion's own mean cross-entropy
    rewards_per_token: bool = False
    extra_metrics: Mapping[str, PairLoss] = field(default_factory=dict)

    @property
    def sorts(self) -> bool:
        """Whether a loss needs the `partners` column."""
        return any(loss in SORTED_LOSSES for loss, _ in self.losses)

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        assert outputs.log_probs is not None
        completions = outputs.log_probs.split(batch.scored_lengths)
        has_reference = "reference" in batch.groups[0].columns
        pairs = self.pairs(completions, batch.group_column("reference") if has_reference else None)
        nll = -completion_sums(completions[::2])
        per_pair = self.completion_nll * nll / pairs.chosen_length
        for loss, weight in self.losses:
            per_pair = per_pair + weight * self._loss(loss, pairs, batch)

        rewards = self.rewards(pairs)
        metrics = _ranking_metrics(*rewards.unbind(1))
        metrics |= {name: Sum(of(pairs).sum(), "groups") for name, of in self.extra_metrics.items()}
        sides = torch.arange(len(completions), device=nll.device) % 2 == 0
        metrics |= _side_metrics(
            torch.stack([pairs.chosen, pairs.rejected], 1).flatten(), outputs, batch, sides
        )
        if self.token_nll or self.completion_nll:
            metrics["nll_loss"] = Sum(nll.sum(), "chosen_tokens")
        token_term = Sum(self.token_nll * nll.sum(), "chosen_tokens")
        return Terms(Sum(per_pair.sum(), "groups"), metrics, [token_term] if self.token_nll else [])

    def totals(self, completions: Sequence[Tensor]) -> Tensor:
        """From each completion's per-token log-probs, chosen and rejected in turn, to [pairs, 2].

        In float64: a margin is a small difference of such sums, and fp32 would round it coarsely.
        """
        totals, completions = [], [each.double() for each in completions]
        for sides in zip(completions[::2], completions[1::2], strict=True):
            shared = min(map(len, sides))
            totals += [
                side[:shared].sum() + self.excess_weight * side[shared:].sum() for side in sides
            ]
        return torch.stack(totals).view(-1, 2)

    def pairs(self, completions: Sequence[Tensor], reference: Tensor | None) -> Pairs:
        own = self.totals(completions)
        lengths = to_device(list(map(len, completions)), own.device, own.dtype).view(-1, 2)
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
            return SORTED_LOSSES[loss](pairs, batch.group_column("partners"))
        return PAIR_LOSSES[loss](pairs)


def _ranking_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Sum]:
    metrics = {
        "accuracy": chosen > rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
    }
    return {name: Sum(per_pair.sum(), "groups") for name, per_pair in metrics.items()}


def _side_metrics(
    log_probs: Tensor, outputs: Outputs, batch: Batch, is_chosen: Tensor
) -> dict[str, Sum]:
    """Metrics of the chosen and of the rejected completions. Both tensors are [completions]."""
    metrics = {
        "logps/chosen": Sum((log_probs * is_chosen).sum(), "chosen"),
        "logps/rejected": Sum((log_probs * ~is_chosen).sum(), "rejected"),
    }
    if outputs.mean_logits is not None:
        logits = completion_sums(outputs.mean_logits.split(batch.scored_lengths))
        metrics["logits/chosen"] = Sum((logits * is_chosen).sum(), "chosen_tokens")
        metrics["logits/rejected"] = Sum((logits * ~is_chosen).sum(), "rejected_tokens")
    return metrics


def completion_sums(completions: Sequence[Tensor]) -> Tensor:
    return torch.stack([per_token.sum() for per_token in completions])


def bradley_terry(chosen: Tensor, rejected: Tensor, margin: Tensor) -> Tensor:
    """-log sigmoid(r_chosen - r_rejected - margin), for each pair."""
    return logistic(chosen - rejected - margin)


def rm_loss(outputs: Outputs, batch: Batch, centering: float = 0.0) -> Terms:
    assert outputs.scores is not None
    chosen, rejected = outputs.scores.view(-1, 2).unbind(1)
    loss = bradley_terry(chosen, rejected, batch.group_column("margin", 0.0)).sum()
    metrics = _ranking_metrics(chosen, rejected)
    if centering:
        metrics["center_rewards_loss"] = Sum(((chosen + rejected) ** 2).sum(), "groups")
        loss = loss + centering * metrics["center_rewards_loss"].value
    return Terms(Sum(loss, "groups"), metrics)


def kto(log_ratio: Tensor, baseline: Tensor, is_desirable: Tensor, settings: KtoSettings) -> Tensor:
    """w (1 - sigmoid(+-beta (r - z))), for each row. In `apo_zero_unpaired`, z is 0."""
    gain = settings.pref_beta * torch.where(
        is_desirable, log_ratio - baseline, baseline - log_ratio
    )
    weights = torch.where(is_desirable, settings.kto_chosen_weight, settings.kto_rejected_weight)
    return weights * (1 - gain.sigmoid())


def kto_loss(outputs: Outputs, batch: Batch, settings: KtoSettings) -> Terms:
    assert outputs.log_probs is not None
    log_probs = completion_sums(outputs.log_probs.split(batch.scored_lengths))
    log_ratio = log_probs - batch.group_column("reference")[:, 0]
    is_desirable = batch.group_column("desirable").bool()
    baseline = batch.group_column("baseline", 0.0)
    loss = Sum(kto(log_ratio, baseline, is_desirable, settings).sum(), "groups")
    rewards = settings.pref_beta * log_ratio
    metrics = {
        "kl": Sum(baseline.sum(), "groups"),
        "rewards/chosen": Sum((rewards * is_desirable).sum(), "chosen"),
        "rewards/rejected": Sum((rewards * ~is_desirable).sum(), "rejected"),
    }
    return Terms(loss, metrics | _side_metrics(log_probs, outputs, batch, is_desirable))
