"""What `do_predict` writes for a row, from what the model made of its groups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from raytune_llm.data.groups import Group
from raytune_llm.losses.preference import PreferenceObjective
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.training.reference import log_probs_of

Readings = Sequence[Sequence[CompletionOutputs]]  # for each group, one for each completion
Predict = Callable[[Sequence[Group], Readings], dict[str, Any]]


def nothing(groups: Sequence[Group], readings: Readings) -> dict[str, Any]:
    return {}


def cross_entropy(groups: Sequence[Group], readings: Readings) -> dict[str, Any]:
    log_probs = torch.cat(log_probs_of(readings))
    return {"loss": -float(log_probs.mean()), "tokens": len(log_probs)}


def scores(groups: Sequence[Group], readings: Readings) -> dict[str, Any]:
    ((chosen, rejected),) = readings
    return {"chosen": chosen.score, "rejected": rejected.score}


def pair_rewards(
    objective: PreferenceObjective, groups: Sequence[Group], readings: Readings
) -> dict[str, Any]:
    reference = torch.tensor([groups[0].columns.get("reference", [0.0, 0.0])], dtype=torch.float64)
    pairs = objective.pairs(log_probs_of(readings), reference)
    ((chosen, rejected),) = objective.rewards(pairs).tolist()
    return {"chosen": chosen, "rejected": rejected}


def labelled_reward(beta: float, groups: Sequence[Group], readings: Readings) -> dict[str, Any]:
    columns, ((answer,),) = groups[0].columns, readings
    reward = beta * (sum(answer.log_probs) - columns["reference"][0])
    return {"label": columns["desirable"], "reward": reward}
