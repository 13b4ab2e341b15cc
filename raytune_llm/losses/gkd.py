"""Generalised knowledge distillation (GKD): a divergence from the teacher at each position.

Logits are too large to leave the model, so `models/student.py` calls `generalized_jsd` on a chunk
of them at a time, and `gkd_loss` gets one number for each token.
"""

import math

import torch
from torch import Tensor

from raytune_llm.losses.terms import PolicyLogProbs, Terms, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """From logits, [positions, vocabulary], to [positions]. At beta 0 and 1 it is the two KLs."""
    student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.exp(), first - second)


def gkd_loss(outputs: Outputs, batch: Batch, sft_alpha: float) -> Terms:
    """The divergence, plus `sft_alpha` times the cross-entropy on the dataset's own completions."""
    assert outputs.divergence is not None and outputs.cross_entropy is not None
    loss, weights = outputs.divergence, batch.weights
    metrics = {"divergence": token_sum(outputs.divergence, weights)}
    if sft_alpha and batch.groups[0].columns.get("is_from_dataset"):
        loss = loss + sft_alpha * outputs.cross_entropy
        metrics["nll_loss"] = token_sum(outputs.cross_entropy, weights)
    if batch.has("sampler_log_probs"):
        metrics |= PolicyLogProbs.of(outputs, batch).sampler_gap(weights)
    return Terms(token_sum(loss, weights), metrics)
