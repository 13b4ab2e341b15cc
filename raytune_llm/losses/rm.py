"""Reward modelling: the Bradley-Terry loss on pairs, chosen first."""

from raytune_llm.losses.pairs import logistic
from raytune_llm.losses.preference import ranking_metrics
from raytune_llm.losses.terms import Sum, Terms
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def rm_loss(outputs: Outputs, batch: Batch, centering: float = 0.0) -> Terms:
    assert outputs.scores is not None
    chosen, rejected = outputs.scores.view(-1, 2).unbind(1)
    loss = logistic(chosen - rejected - batch.group_column("margin", 0.0)).sum()
    metrics = ranking_metrics(chosen, rejected)
    if centering:
        metrics["center_rewards_loss"] = Sum(((chosen + rejected) ** 2).sum(), "groups")
        loss = loss + centering * metrics["center_rewards_loss"].value
    return Terms(Sum(loss, "groups"), metrics)
