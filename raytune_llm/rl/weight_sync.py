"""Sending the trainer's weights to a sampler."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from raytune_llm.generation.protocol import Sampler
from raytune_llm.models.model import NETWORK
from raytune_llm.training.learner import Learner

_BUCKET_BYTES = 2**28


def publish_weights(learner: Learner, sampler: Sampler) -> int:
    """Every worker calls this, and gets the new version."""
    comm, version = learner.comm, None
    weights = learner.engine.whole_weights(NETWORK)  # not a value head or critic
    if comm.is_rank0 or not sampler.is_shared:
        version = sampler.publish(_buckets(weights))
    else:
        for _ in weights:  # drawing them is a collective
            pass
    return comm.broadcast(version)


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """CPU copies, a few at a time, under the names that the sampler's network has."""
    bucket, size = {}, 0
    for name, weight in weights:
        bucket[name.removeprefix(NETWORK)] = weight.to("cpu", copy=True).contiguous()
        size += weight.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
