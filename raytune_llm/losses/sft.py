"""Supervised fine-tuning: the token mean of the negative log-likelihood."""

from raytune_llm.losses.terms import Terms, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def sft_loss(outputs: Outputs, batch: Batch) -> Terms:
    assert outputs.log_probs is not None
    return Terms(token_sum(-outputs.log_probs, batch), {})
