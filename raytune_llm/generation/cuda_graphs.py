"""Decoding through CUDA graphs, which spare the host from launching each kernel of each step.

A graph repeats fixed operations on fixed memory. So a decode step is padded to a bucket, by its
batch size and its longest context, and is copied into that bucket's tensors. The weights, the KV
cache and the state pool are read in place, so new values in them need no new graph.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raytune_llm.errors import first_line
from raytune_llm.generation import scheduler
from raytune_llm.generation.decode_attention import MAX_GATHERED_SLOTS
from raytune_llm.generation.kv_cache import KvCache, StaticLayout, context_width
from raytune_llm.generation.scheduler import Chunk
from raytune_llm.generation.state_pool import StatePool, StaticPooledLayout
from raytune_llm.models.hardware import tolerance

Compute = Callable[[], Tensor]
# From ids, positions and the layouts of attention and of the mixers, to every token's logits.
Forward = Callable[[Tensor, Tensor, StaticLayout, StaticPooledLayout], Tensor]

aten = torch.ops.aten

# torch allows one capture at a time in a process, which may have two samplers.
_CAPTURE_LOCK = threading.Lock()
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# No tag says so, but these read their inputs on the host, at least on some GPUs or in some dtypes.
_SYNCING_OPS = ("grouped_mm", "bitsandbytes::int8")


class Capturer:
    """Records functions as graphs. They share memory, so any replay overwrites earlier results."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, compute: Compute) -> Compute:
        graph, side = torch.cuda.CUDAGraph(), self._stream
        current = torch.cuda.current_stream(side.device)
        side.wait_stream(current)
        # `torch.cuda.graph` would leave this thread on the side stream if the capture failed.
        with _CAPTURE_LOCK, torch.cuda.stream(side):
            try:
                compute()  # warm-up: libraries initialise themselves per stream
                with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                    result = compute()
            finally:
                current.wait_stream(side)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def host_operation(compute: Compute) -> str | None:
    """Runs `compute`, and names its first operation that syncs with the host, if any.

    A graph cannot hold one. Unlike `torch.cuda.set_sync_debug_mode`, this leaves other threads
    alone.
    """
    with _HostSyncDetector() as detector:
        compute()
    return detector.found


class _HostSyncDetector(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, composite operations arrive undecomposed
            result = op.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            result = op(*args, **(kwargs or {}))
            if not self.found and _needs_host(op, args, result):
                self.found = op.name()
        return result


def _needs_host(op: Any, args: Any, result: Any) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = (index for index in args[1] if index is not None)
        return any(each.dtype == torch.bool or each.device != result.device for each in indices)
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        return any(each.device != result.device for each in args if isinstance(each, Tensor))
    if op is aten.lift_fresh.default:  # `torch.tensor`
        return not result.is_cpu
    return bool(_DATA_DEPENDENT_TAGS & set(op.tags)) or any(
        name in op.name() for name in _SYNCING_OPS
    )


log = logging.getLogger(__name__)

_MIN_CONTEXT = 256  # of a bucket. With `MAX_GATHERED_SLOTS`, that allows at most 55 graphs.


def can_use_graphs(model: Any, is_packed: bool, is_asked: bool = True) -> bool:
    """`is_asked` is whether the user set `cuda_graphs`. If so, a refusal is explained."""
    if model.device.type != Capturer.device_type:
        obstacle = "it needs a GPU"
    elif len({weight.device for weight in model.parameters()}) > 1:
        obstacle = "the model is spread over several devices"
    elif not is_packed:
        obstacle = "the model does not support packed batches"
    else:
        return True
    if is_asked:
        _warn(obstacle)
    return False


class _NeedsHost(Exception):
    """The model has an operation that no graph can hold."""


class Bucket(NamedTuple):
    rows: int
    context_length: int


class DecodeGraphs:
    """The graphs of one KV cache and state pool, which must have been through a forward pass.

    A bucket is captured on first use, and checked against the eager result.
    """

    def __init__(
        self, forward: Forward, model: Any, cache: KvCache, pool: StatePool, is_asked: bool
    ) -> None:
        self._forward, self._model = forward, model
        self._is_on, self._is_asked = True, is_asked
        self._capturable: set[Bucket] = set()  # shown to need no host, which is slow to find out
        self.move_to(cache, pool)

    def move_to(self, cache: KvCache, pool: StatePool) -> None:
        """Drops the graphs, which hold the addresses of the old caches and of the weights."""
        self._cache, self._pool, self._capture = cache, pool, Capturer(self._model.device)
        self.captured: dict[Bucket, tuple[_StaticBatch, Compute]] = {}

    def run(self, chunks: Sequence[Chunk], eager: Compute) -> Tensor:
        """The logits for chunks of one token each. `eager` computes them without a graph."""
        bucket = self._bucket(chunks)
        if not self._is_on or bucket.rows * bucket.context_length > MAX_GATHERED_SLOTS:
            return eager()
        if bucket in self.captured:
            return self._replay(bucket, chunks)
        try:
            self._capture_bucket(bucket)
            with self._pool.restored(chunks):
                found = self._replay(bucket, chunks)
        except Exception as error:  # if the graph was not the cause, `eager` fails too
            reason = f"a decode step cannot be captured ({first_line(error)})"
            self._disable(reason, is_fault=not isinstance(error, _NeedsHost))
            return eager()
        expected = eager()  # second, so that its keys and values are the ones that stay
        if not _agree(found, expected, tolerance(self._model.dtype)):
            self._disable("a graph's logits differ from the model's own")
        return expected

    def _bucket(self, chunks: Sequence[Chunk]) -> Bucket:
        context_length = _power_of_two(max(_MIN_CONTEXT, *(chunk.stop for chunk in chunks)))
        widths = [context_width(window, context_length) for window in self._cache.windows]
        return Bucket(_power_of_two(len(chunks)), max([*widths, _MIN_CONTEXT]))

    def _capture_bucket(self, bucket: Bucket) -> None:
        """Captures on padding alone, so the first replay shows if the graph ignores an input."""
        static = _StaticBatch(self._forward, self._cache, self._pool, bucket, self._model.device)
        if bucket not in self._capturable and (operation := host_operation(static.logits)):
            raise _NeedsHost(f"the model needs the host for {operation}")
        self._capturable.add(bucket)
        self.captured[bucket] = static, self._capture(static.logits)

    def _replay(self, bucket: Bucket, chunks: Sequence[Chunk]) -> Tensor:
        static, replay = self.captured[bucket]
        static.fill(chunks)
        return replay()[: len(chunks)].clone()

    def _disable(self, reason: str, is_fault: bool = True) -> None:
        if self._is_asked:
            _warn(reason)
        elif is_fault:
            log.warning("Decoding does without CUDA graphs, which is slower: %s.", reason)
        self._is_on = False
        self.captured.clear()


class _StaticBatch:
    """A bucket's input tensors, and the forward pass over them."""

    def __init__(
        self,
        forward: Forward,
        cache: KvCache,
        pool: StatePool,
        bucket: Bucket,
        device: torch.device,
    ) -> None:
        self._forward = forward
        idle = scheduler.Sequence(-1, [0], "", slots=np.array([cache.padding_slot], np.int64))
        self._padding = [Chunk(idle, 0, 1)] * bucket.rows
        self._tokens = torch.zeros(2, 1, bucket.rows, dtype=torch.long, device=device)
        self._layout = StaticLayout(cache, self._padding, bucket.context_length, device)
        self._mixing = StaticPooledLayout(pool, bucket.rows, device)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        chunks = [*chunks, *self._padding[len(chunks) :]]
        ids, positions = [c.ids[0] for c in chunks], [c.positions[0] for c in chunks]
        self._tokens.copy_(torch.tensor([[ids], [positions]]))
        self._layout.fill(chunks)
        self._mixing.fill(chunks)

    def logits(self) -> Tensor:
        ids, positions = self._tokens
        self._layout.rewind()
        self._mixing.rewind()
        return self._forward(ids, positions, self._layout, self._mixing)


def _agree(found: Tensor, expected: Tensor, gap: float) -> bool:
    """A row that is NaN in both is the fault of its request, not of the graph."""
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    return bool(((found - expected).norm(dim=-1) <= gap * expected.norm(dim=-1)).all())


def _power_of_two(min_length: int) -> int:
    return 1 << (min_length - 1).bit_length()


def _warn(reason: str) -> None:
    log.warning("`cuda_graphs` has no effect, because %s.", reason)
