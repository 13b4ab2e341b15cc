"""Reward modelling: the Bradley-Terry loss on pairs, chosen first."""

import torch.nn.functional as F

from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs
from raytune_llm.objectives.terms import Sum, Terms


def rm_loss(outputs: Outputs, batch: Batch) -> Terms:
    assert outputs.scores is not None
    chosen, rejected = outputs.scores.view(-1, 2).unbind(1)
    metrics = {
        "accuracy": chosen > rejected,
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
    }
    return Terms(
        Sum(-F.logsigmoid(chosen - rejected).sum(), "groups"),
        {name: Sum(per_pair.sum(), "groups") for name, per_pair in metrics.items()},
    )
