"""The losses of a preferred and a rejected answer: each is one number for each pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pairs:
    """What a pair loss is given. Each tensor has a value for each pair.

    Log-probs are sums over an answer. A stage without a reference has 0 for the reference's.
    """

    chosen: Tensor
    rejected: Tensor
    reference_chosen: Tensor
    reference_rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor
    beta: float
    label_smoothing: float = 0.0
    tau: float = 0.05

    @property
    def chosen_ratio(self) -> Tensor:
        return self.chosen - self.reference_chosen

    @property
    def rejected_ratio(self) -> Tensor:
        return self.rejected - self.reference_rejected

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen_ratio - self.rejected_ratio)

    @property
    def ratio_gap_per_token(self) -> Tensor:
        return self.chosen_ratio / self.chosen_length - self.rejected_ratio / self.rejected_length


PairLoss = Callable[[Pairs], Tensor]


def logistic(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def _robust(p: Pairs) -> Tensor:
    flips = p.label_smoothing
    return ((1 - flips) * logistic(p.margin) - flips * logistic(-p.margin)) / (1 - 2 * flips)


def _exo_pair(p: Pairs) -> Tensor:
    flips = p.label_smoothing or 1e-3  # its logarithm is taken
    sides = ((p.margin, 1 - flips), (-p.margin, flips))
    first, second = (h.sigmoid() * (F.logsigmoid(h) - math.log(chance)) for h, chance in sides)
    return first + second


def _nca_pair(p: Pairs) -> Tensor:
    chosen, rejected = p.beta * p.chosen_ratio, p.beta * p.rejected_ratio
    return logistic(chosen) + (logistic(-chosen) + logistic(-rejected)) / 2


def _sppo_hard(p: Pairs) -> Tensor:
    return (p.chosen_ratio - 0.5 / p.beta) ** 2 + (p.rejected_ratio + 0.5 / p.beta) ** 2


def _discopop(p: Pairs) -> Tensor:
    gate = (p.margin / p.tau).sigmoid()
    return (1 - gate) * logistic(p.margin) + gate * (-p.margin).exp()


def _udpo(p: Pairs) -> Tensor:
    odds = p.margin.new_full((), p.label_smoothing / (1 - p.label_smoothing))
    either = torch.logaddexp(F.logsigmoid(p.margin), odds.log() + F.logsigmoid(-p.margin))
    return -(1 + odds.sqrt()) / (1 - odds.sqrt()) * either


# The other three of dpo are not functions of one pair: `sft` is a token mean, and `aot.py` has two.
PAIR_LOSSES: dict[str, PairLoss] = {
    "sigmoid": lambda p: logistic(p.margin, p.label_smoothing),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (p.ratio_gap_per_token - 0.5 / p.beta) ** 2,
    "robust": _robust,
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "bco_pair": lambda p: logistic(p.beta * p.chosen_ratio) + logistic(-p.beta * p.rejected_ratio),
    "sppo_hard": _sppo_hard,
    "apo_zero": lambda p: (
        1 - (p.beta * p.chosen_ratio).sigmoid() + (p.beta * p.rejected_ratio).sigmoid()
    ),
    "apo_down": lambda p: (p.beta * p.chosen_ratio).sigmoid() + 1 - p.margin.sigmoid(),
    "discopop": _discopop,
    "sigmoid_norm": lambda p: logistic(p.beta * p.ratio_gap_per_token),
    "udpo": _udpo,
}


def simpo(p: Pairs, gamma: float) -> Tensor:
    return logistic(p.beta * p.ratio_gap_per_token - gamma, p.label_smoothing)


def log_odds_gap(p: Pairs) -> Tensor:
    """ORPO's. An answer that the model is sure of would have infinite odds."""
    means = torch.stack([p.chosen / p.chosen_length, p.rejected / p.rejected_length])
    chosen, rejected = means - (-means.clamp(max=-1e-7).expm1()).log()
    return chosen - rejected
