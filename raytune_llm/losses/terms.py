"""What an objective returns: sums, each with the thing that it is to be averaged over.

The loop divides by counts over the whole step. How a step is cut into passes and dealt to workers
then cannot change the result.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs

Unit = Literal[
    "groups",
    "completions",
    "positions",  # all tokens
    "tokens",  # the scored ones
    "chosen",  # completions that are a pair's first, or labelled desirable
    "rejected",
    "chosen_tokens",
    "rejected_tokens",
]


class Sum(NamedTuple):
    value: Tensor
    over: Unit


class Terms(NamedTuple):
    loss: Sum
    metrics: dict[str, Sum]  # one whose count is 0 in a step is left out
    more_losses: Sequence[Sum] = ()  # parts that are averaged over something else


Objective = Callable[[Outputs, Batch], Terms]


def token_sum(per_token: Tensor, batch: Batch) -> Sum:
    return Sum((per_token * batch.weights).sum(), "tokens")


def answer_sums(answers: Sequence[Tensor]) -> Tensor:
    return torch.stack([per_token.sum() for per_token in answers])


def by_side(log_probs: Tensor, outputs: Outputs, batch: Batch, is_chosen: Tensor) -> dict[str, Sum]:
    """Metrics of the chosen and of the rejected completions. Both tensors are [completions]."""
    metrics = {
        "logps/chosen": Sum((log_probs * is_chosen).sum(), "chosen"),
        "logps/rejected": Sum((log_probs * ~is_chosen).sum(), "rejected"),
    }
    if outputs.mean_logits is not None:
        logits = answer_sums(outputs.mean_logits.split(batch.scored_lengths))
        metrics["logits/chosen"] = Sum((logits * is_chosen).sum(), "chosen_tokens")
        metrics["logits/rejected"] = Sum((logits * ~is_chosen).sum(), "rejected_tokens")
    return metrics


def count_units(groups: Iterable[Group]) -> dict[Unit, float]:
    counts: dict[Unit, float] = dict.fromkeys(get_args(Unit), 0.0)
    for group in groups:
        counts["groups"] += 1
        counts["positions"] += group.size
        for number, completion in enumerate(group.completions):
            is_chosen, tokens = group.columns.get("desirable", number == 0), sum(completion.weights)
            counts["completions"] += 1
            counts["tokens"] += tokens
            counts["chosen" if is_chosen else "rejected"] += 1
            counts["chosen_tokens" if is_chosen else "rejected_tokens"] += tokens
    return counts


def sft_loss(outputs: Outputs, batch: Batch) -> Terms:
    assert outputs.log_probs is not None
    return Terms(token_sum(-outputs.log_probs, batch), {})


def old_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """The trainer's own, before the step's first update. In a step of one, they are these."""
    assert outputs.log_probs is not None
    return (
        batch.column("old_log_probs") if batch.has("old_log_probs") else outputs.log_probs.detach()
    )


def staleness_weights(old: Tensor, batch: Batch, cap: float | None) -> Tensor:
    """Truncated importance sampling, from the weights that sampled to those that the step found."""
    if cap is None:
        return old.new_ones(len(old))
    return (old - batch.column("sampler_log_probs")).exp().clamp(max=cap)


def sampler_gap(outputs: Outputs, batch: Batch) -> dict[str, Sum]:
    if not batch.has("sampler_log_probs"):
        return {}
    gaps = old_log_probs(outputs, batch) - batch.column("sampler_log_probs")
    return {"sampler_gap": token_sum(gaps.abs(), batch)}
