"""How the trainer's log-probs stand to those of the sampler, whose weights may be older."""

from torch import Tensor

from raytune_llm.losses.terms import Sum, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs


def old_log_probs(outputs: Outputs, batch: Batch) -> Tensor:
    """The trainer's own, before the step's first update. In a step of one, they are these."""
    assert outputs.log_probs is not None
    return (
        batch.column("old_log_probs") if batch.has("old_log_probs") else outputs.log_probs.detach()
    )


def staleness_weights(old: Tensor, batch: Batch, cap: float | None) -> Tensor:
    """Truncated importance sampling, from the weights that sampled to those that the step found."""
    if cap is None:
        return old.new_ones(len(old))
    return (old - batch.column("sampler_log_probs")).exp().clamp(max=cap)


def sampler_gap(outputs: Outputs, batch: Batch) -> dict[str, Sum]:
    if not batch.has("sampler_log_probs"):
        return {}
    gaps = old_log_probs(outputs, batch) - batch.column("sampler_log_probs")
    return {"sampler_gap": token_sum(gaps.abs(), batch)}
