"""Trying a user's pair loss on a few made-up pairs, before any weights load."""

from typing import Any

import torch

from raytune_llm.config.preference import PairSettings
from raytune_llm.errors import UserError
from raytune_llm.losses.pairs import Pairs
from raytune_llm.user_code import UserFunction

_ROWS = [[-9.0, -12.0, -10.0, -11.0, 5.0, 7.0], [-31.0, -20.0, -30.0, -22.0, 9.0, 4.0]]


def try_pair_loss(function: UserFunction, settings: PairSettings) -> None:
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

    if not torch.allclose(on(_ROWS), torch.cat([on([row]) for row in _ROWS]), equal_nan=True):
        raise UserError(
            f"{function} gives a pair a loss that depends on the other pairs. It is given one "
            "pass at a time, so the result would depend on how a step is split."
        )
