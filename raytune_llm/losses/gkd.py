"""Generalised knowledge distillation: a divergence from the teacher at each position."""

import math

import torch
from torch import Tensor

from raytune_llm.losses.terms import Terms, sampler_gap, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Two tables of logits, [positions, tokens], to [positions]. Its ends are the two KLs."""
    student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.exp(), first - second)


def gkd_loss(outputs: Outputs, batch: Batch, sft_alpha: float) -> Terms:
    assert outputs.divergence is not None and outputs.cross_entropy is not None
    loss, metrics = outputs.divergence, {"divergence": token_sum(outputs.divergence, batch)}
    if sft_alpha and batch.groups[0].columns.get("is_given"):
        loss = loss + sft_alpha * outputs.cross_entropy
        metrics["nll_loss"] = token_sum(outputs.cross_entropy, batch)
    return Terms(token_sum(loss, batch), metrics | sampler_gap(outputs, batch))
