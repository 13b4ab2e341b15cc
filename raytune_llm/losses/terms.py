"""What a loss returns, and the terms that several losses share.

A loss returns sums, each with the unit that it is averaged over. The learner divides them by counts
over the whole step, so the result cannot depend on the micro-batches or the number of workers.

The settings import this module through `losses/grpo.py`, so it does not import torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    from torch import Tensor

    from raytune_llm.data.groups import Group
    from raytune_llm.models.batch import Batch
    from raytune_llm.models.model import Outputs

Unit = Literal[
    "groups",
    "completions",
    "positions",  # all tokens
    "tokens",  # the scored tokens, by their weights
    "chosen",  # completions that are a pair's first, or labelled desirable
    "rejected",
    "chosen_tokens",
    "rejected_tokens",
]


class Sum(NamedTuple):
    """A sum over one micro-batch, to be divided by the step's count of `over`."""

    value: Tensor
    over: Unit


class Terms(NamedTuple):
    loss: Sum
    metrics: dict[str, Sum]  # one whose count is 0 in a step is left out
    more_losses: Sequence[Sum] = ()  # parts of the loss that are averaged over another unit


LossFn = Callable[["Outputs", "Batch"], Terms]


def count_units(groups: Iterable[Group]) -> dict[Unit, float]:
    """The denominators for these groups."""
    counts: dict[Unit, float] = dict.fromkeys(get_args(Unit), 0.0)
    for group in groups:
        counts["groups"] += 1
        counts["positions"] += group.size
        for number, completion in enumerate(group.completions):
            is_chosen, tokens = group.columns.get("desirable", number == 0), sum(completion.weights)
            counts["completions"] += completion.share
            counts["tokens"] += tokens
            counts["chosen" if is_chosen else "rejected"] += 1
            counts["chosen_tokens" if is_chosen else "rejected_tokens"] += tokens
    return counts


@dataclass(frozen=True)
class ByCompletion:
    """How a micro-batch's scored tokens, one completion after another, divide among those."""

    completion_index: Tensor  # [tokens] which completion each belongs to
    lengths: Tensor  # [completions]

    def sums(self, values: Tensor) -> Tensor:
        """[tokens] to [completions]"""
        return values.new_zeros(len(self.lengths)).index_add(0, self.completion_index, values)

    def means(self, values: Tensor) -> Tensor:
        """[tokens] to [completions]"""
        return self.sums(values) / self.lengths.clamp(min=1)


def completion_index(lengths: Tensor, tokens: int) -> Tensor:
    """Given the sum of `lengths` as `tokens`, the host need not wait for the device."""
    numbers = lengths.new_ones(len(lengths)).cumsum(0) - 1
    return numbers.repeat_interleave(lengths, output_size=tokens)


def slices_of(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of those sizes."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def token_sum(per_token: Tensor, weights: Tensor) -> Sum:
    return Sum((per_token * weights).sum(), "tokens")


def sft_loss(outputs: Outputs, batch: Batch) -> Terms:
    """Cross-entropy: the weighted token mean of the negative log-likelihood."""
    assert outputs.log_probs is not None
    return Terms(token_sum(-outputs.log_probs, batch.weights), {})


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, low: float, high: float, cap: float = math.inf
) -> Tensor:
    """The policy loss of PPO and GRPO for each token: -min(min(r, cap) A, clip(r, low, high) A)."""
    return -(ratio.clamp(max=cap) * advantages).minimum(ratio.clamp(low, high) * advantages)


class PolicyLogProbs(NamedTuple):
    """The log-probs of sampled tokens under three versions of the policy, each [tokens]."""

    current: Tensor  # with gradient
    old: Tensor  # the trainer's, before the step's first update
    sampler: Tensor | None  # None if the policy did not sample these tokens

    @classmethod
    def of(cls, outputs: Outputs, batch: Batch) -> PolicyLogProbs:
        """A step with one update needs no `old_log_probs` column: they are the current ones."""
        assert outputs.log_probs is not None
        old = optional_column(batch, "old_log_probs")
        sampler = optional_column(batch, "sampler_log_probs")
        return cls(outputs.log_probs, outputs.log_probs.detach() if old is None else old, sampler)

    def staleness_weights(self, cap: float | None) -> Tensor:
        """Truncated importance weights from the sampler to the old policy; 1 without a cap."""
        if cap is None:
            return self.old.new_ones(len(self.old))
        assert self.sampler is not None
        return (self.old - self.sampler).exp().clamp(max=cap)

    def sampler_gap(self, weights: Tensor) -> dict[str, Sum]:
        """The metric that shows whether the sampler and the trainer are the same model."""
        if self.sampler is None:
            return {}
        return {"sampler_gap": token_sum((self.old - self.sampler).abs(), weights)}


def optional_column(batch: Batch, name: str) -> Tensor | None:
    return batch.column(name) if batch.has(name) else None
