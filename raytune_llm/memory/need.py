"""What a process needs of a GPU: an estimate, and the headroom on it. It imports no torch."""

from typing import NamedTuple

GIB = 2**30
PROCESS = GIB  # the CUDA context, and the workspaces of cuBLAS and NCCL
# On all but weights and caches, which are counted exactly. It covers the estimate's worst miss,
# which was 13% of a total that was nearly all activations.
MARGIN = 1.25
USUAL_REQUEST = 2048  # tokens of a sequence, where no one says how long it may be
USEFUL_TOKENS = 8192  # a sampler whose KV cache holds fewer hardly batches


def with_headroom(exact: float, estimated: float) -> float:
    return exact + MARGIN * estimated + PROCESS


class Need(NamedTuple):
    """The bytes of a model that is run and not trained."""

    weights: float = 0
    work: float = 0  # the activations of a forward pass
    cache: float = 0  # the smallest KV cache and state pool that are of use; 0 unless it samples
    full_cache: float = 0  # those that hold all the sequences that it could run at once
    largest_part: float = 0  # a layer or an embedding, which cannot be divided between GPUs
    # Each layer's heads of queries and of keys, if several GPUs divide those and not the layers.
    heads: frozenset[tuple[int, int]] = frozenset()

    def can_span(self, gpus: int) -> bool:
        """vLLM's rule for tensor parallelism. Fewer heads of keys than GPUs are replicated."""
        return all(
            queries % gpus == 0 and max(keys, gpus) % min(keys, gpus) == 0
            for queries, keys in self.heads
        )

    def on_each(self, gpus: int = 1, *, is_roomy: bool = False) -> float:
        """With headroom, on each of the GPUs that its layers are spread over."""
        divided = (self.weights + (self.full_cache if is_roomy else self.cache)) / gpus
        return with_headroom(divided + self.largest_part * (gpus > 1), self.work)

    def beside(self, other: "Need") -> "Need":
        """Two models in one process, which run in turn."""
        return Need(
            self.weights + other.weights,
            max(self.work, other.work),
            self.cache + other.cache,
            self.full_cache + other.full_cache,
            max(self.largest_part, other.largest_part),
            self.heads | other.heads,
        )


class Turns(NamedTuple):
    """What a worker and a policy's replica keep of one GPU, with headroom, while the other runs."""

    worker: float
    policy: float
