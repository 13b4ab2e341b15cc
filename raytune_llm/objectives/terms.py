"""What an objective returns: sums, each with the thing that it is to be averaged over.

The loop divides by counts over the whole step. How a step is cut into passes and dealt to workers
then cannot change the result.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs

Unit = Literal["tokens", "completions", "groups", "positions"]  # scored tokens, and all tokens


class Sum(NamedTuple):
    value: Tensor
    over: Unit


class Terms(NamedTuple):
    loss: Sum
    metrics: dict[str, Sum]


Objective = Callable[[Outputs, Batch], Terms]


def token_sum(per_token: Tensor, batch: Batch) -> Sum:
    return Sum((per_token * batch.weights).sum(), "tokens")


def count_units(groups: Iterable[Group]) -> dict[Unit, float]:
    counts: dict[Unit, float] = dict.fromkeys(get_args(Unit), 0.0)
    for group in groups:
        counts["groups"] += 1
        counts["positions"] += group.size
        counts["completions"] += len(group.completions)
        counts["tokens"] += sum(sum(completion.weights) for completion in group.completions)
    return counts
