"""The two losses that compare sorted lists, and so couple the pairs of a step.

A first pass without gradient tells each pair whom the sort would set it against. Each then takes
its own part of the loss and of the gradient, in whichever pass it lands.
"""

import torch
from torch import Tensor

from raytune_llm.losses.pairs import Pairs, logistic


def rivals(step: Pairs) -> Tensor:
    """[pairs, 3] for a whole step: what has the same rank as a pair's gap, chosen and rejected."""

    def at_rank_of(own: Tensor, others: Tensor) -> Tensor:
        return others.sort().values[own.argsort(stable=True).argsort()]

    gaps = step.chosen - step.rejected, step.reference_chosen - step.reference_rejected
    ratios = step.chosen_ratio, step.rejected_ratio
    return torch.stack([at_rank_of(*gaps), at_rank_of(*ratios), at_rank_of(*ratios[::-1])], 1)


def _aot(p: Pairs, rivals: Tensor) -> Tensor:
    return logistic(p.beta * (p.chosen - p.rejected - rivals[:, 0]), p.label_smoothing)


def _aot_unpaired(p: Pairs, rivals: Tensor) -> Tensor:
    as_chosen = logistic(p.beta * (p.chosen_ratio - rivals[:, 1]), p.label_smoothing)
    as_rejected = logistic(p.beta * (rivals[:, 2] - p.rejected_ratio), p.label_smoothing)
    return as_chosen + (as_rejected - as_rejected.detach())  # its rival counts that term's value


SORTED_LOSSES = {"aot": _aot, "aot_unpaired": _aot_unpaired}
