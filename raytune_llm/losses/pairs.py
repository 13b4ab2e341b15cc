"""Pair losses: functions of a chosen and a rejected completion, with one value for each pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_llm.config.preference import PairSettings
from raytune_llm.errors import UserError
from raytune_llm.user_code import UserFunction


@dataclass(frozen=True)
class Pairs:
    """What a pair loss is given. Each tensor has a value for each pair.

    Log-probs are sums over a completion. A stage without a reference has 0 for the reference's.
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


# dpo's other three are not functions of one pair: `sft` is a token mean, and see SORTED_LOSSES.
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
    """ORPO's log odds ratio. The clamp keeps a certain completion's odds finite."""
    means = torch.stack([p.chosen / p.chosen_length, p.rejected / p.rejected_length])
    chosen, rejected = means - (-means.clamp(max=-1e-7).expm1()).log()
    return chosen - rejected


def sorted_partners(step: Pairs) -> Tensor:
    """[pairs, 3]: the values that AOT's sort sets against each pair's gap, chosen and rejected.

    AOT compares sorted lists, and so couples the pairs of a step. A forward pass without gradient
    over the whole step finds these partners. Each pair then takes its own part of the loss and of
    the gradient, in whichever micro-batch it lands.
    """

    def at_rank_of(own: Tensor, others: Tensor) -> Tensor:
        return others.sort().values[own.argsort(stable=True).argsort()]

    gaps = step.chosen - step.rejected, step.reference_chosen - step.reference_rejected
    ratios = step.chosen_ratio, step.rejected_ratio
    return torch.stack([at_rank_of(*gaps), at_rank_of(*ratios), at_rank_of(*ratios[::-1])], 1)


def _aot(p: Pairs, partners: Tensor) -> Tensor:
    return logistic(p.beta * (p.chosen - p.rejected - partners[:, 0]), p.label_smoothing)


def _aot_unpaired(p: Pairs, partners: Tensor) -> Tensor:
    as_chosen = logistic(p.beta * (p.chosen_ratio - partners[:, 1]), p.label_smoothing)
    as_rejected = logistic(p.beta * (partners[:, 2] - p.rejected_ratio), p.label_smoothing)
    return as_chosen + (as_rejected - as_rejected.detach())  # its partner counts that term's value


SORTED_LOSSES = {"aot": _aot, "aot_unpaired": _aot_unpaired}


_TRIAL_PAIRS = [[-9.0, -12.0, -10.0, -11.0, 5.0, 7.0], [-31.0, -20.0, -30.0, -22.0, 9.0, 4.0]]


def try_pair_loss(function: UserFunction, settings: PairSettings) -> None:
    """Runs a user's loss on made-up pairs, so that a mistake shows before any weights load."""
    loss = function.load()
    names = {"label_smoothing": "dpo_label_smoothing", "tau": "discopop_tau", "beta": "pref_beta"}
    scalars = {
        name: getattr(settings, key) for name, key in names.items() if hasattr(settings, key)
    }

    def on(rows: list[list[float]]) -> torch.Tensor:
        chosen, rejected, *rest = torch.tensor(rows).unbind(1)
        tensors: Any = [chosen.clone().requires_grad_(), rejected.clone().requires_grad_(), *rest]
        found = loss(Pairs(*tensors, **scalars))
        if not isinstance(found, torch.Tensor) or found.shape != (len(rows),):
            given = f"the shape {list(found.shape)}" if hasattr(found, "shape") else repr(found)
            raise UserError(
                f"{function} must return a tensor with one loss for each pair, not {given}."
            )
        if not found.requires_grad:
            raise UserError(f"{function} has no gradient. Compute it from `chosen` and `rejected`.")
        with function.blamed():
            found.sum().backward()
        return found.detach()

    if not torch.allclose(
        on(_TRIAL_PAIRS), torch.cat([on([row]) for row in _TRIAL_PAIRS]), equal_nan=True
    ):
        raise UserError(
            f"{function} gives a pair a loss that depends on the other pairs. It is given one "
            "micro-batch at a time, so the result would depend on how a step is split."
        )
