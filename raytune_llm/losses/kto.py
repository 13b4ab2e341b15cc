"""KTO: single answers, each labelled desirable or not, against a baseline for the whole step."""

import torch

from raytune_llm.config.preference import KtoSettings
from raytune_llm.losses.terms import Sum, Terms, answer_sums, by_side
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def kto_loss(outputs: Outputs, batch: Batch, settings: KtoSettings) -> Terms:
    """`apo_zero_unpaired` is the same loss with a baseline of 0."""
    assert outputs.log_probs is not None
    log_probs = answer_sums(outputs.log_probs.split(batch.scored_lengths))
    ratios = log_probs - batch.group_column("reference")[:, 0]
    is_good, baseline = batch.group_column("desirable").bool(), batch.group_column("baseline", 0.0)

    gain = settings.pref_beta * torch.where(is_good, ratios - baseline, baseline - ratios)
    weights = torch.where(is_good, settings.kto_chosen_weight, settings.kto_rejected_weight)
    rewards = settings.pref_beta * ratios
    metrics = {
        "kl": Sum(baseline.sum(), "groups"),
        "rewards/chosen": Sum((rewards * is_good).sum(), "chosen"),
        "rewards/rejected": Sum((rewards * ~is_good).sum(), "rejected"),
    }
    loss = Sum((weights * (1 - gain.sigmoid())).sum(), "groups")
    return Terms(loss, metrics | by_side(log_probs, outputs, batch, is_good))
