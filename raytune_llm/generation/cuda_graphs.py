"""Decoding through CUDA graphs, which spare the host from launching each kernel of each pass.

A graph repeats fixed operations on fixed memory. So a pass of single tokens is padded to a bucket,
by its number of sequences and its longest history, and is copied into that bucket's tensors. The
weights and the cache are read where they lie, so new values in them need no new graph.
"""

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
from raytune_llm.generation.kv_cache import MOST_GATHERED, FixedLayout, KvCache
from raytune_llm.generation.scheduler import Piece
from raytune_llm.models.hardware import tolerance

Compute = Callable[[], Tensor]

aten = torch.ops.aten

# torch allows a process one capture, and it may have two samplers.
_ONE_AT_A_TIME = threading.Lock()
_FROM_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# No tag says so, but these read their inputs on the host, at least on some GPUs or in some dtypes.
_READ_INSIDE = ("grouped_mm", "bitsandbytes::int8")


class Capturer:
    """Its graphs share their memory, so a replay's result lasts only until the next of any."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, compute: Compute) -> Compute:
        graph, side = torch.cuda.CUDAGraph(), self._stream
        usual = torch.cuda.current_stream(side.device)
        side.wait_stream(usual)
        # `torch.cuda.graph` would leave this thread on the side stream if the capture failed.
        with _ONE_AT_A_TIME, torch.cuda.stream(side):
            try:
                compute()  # libraries set themselves up for a stream when they first meet it
                with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                    result = compute()
            finally:
                usual.wait_stream(side)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def host_operation(compute: Compute) -> str | None:
    """Runs it, and names its first operation that moves a value to or from the host.

    Unlike `torch.cuda.set_sync_debug_mode`, this leaves other threads alone.
    """
    with _Watch() as watch:
        compute()
    return watch.found


class _Watch(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, an operation that is made of others arrives whole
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
    return bool(_FROM_VALUES & set(op.tags)) or any(name in op.name() for name in _READ_INSIDE)


log = logging.getLogger(__name__)

_SHORTEST = 256  # of the buckets' histories. With `MOST_GATHERED`, that allows at most 55 graphs.


def can_use_graphs(model: Any, is_flat: bool) -> bool:
    if model.device.type != Capturer.device_type:
        _warn("it needs a GPU")
    elif len({weight.device for weight in model.parameters()}) > 1:
        _warn("the model is spread over several devices")
    elif not is_flat:
        _warn("the model runs on plain rows")
    else:
        return True
    return False


class Bucket(NamedTuple):
    rows: int
    history: int


class DecodeGraphs:
    """They belong to one cache, which a pass has already gone through."""

    def __init__(self, model: Any, cache: KvCache) -> None:
        self._model, self._cache = model, cache
        self._capture = Capturer(model.device)
        self._is_on = True
        self.captured: dict[Bucket, tuple[_FixedPass, Compute]] = {}

    def run(self, pieces: Sequence[Piece], eager: Compute) -> Tensor:
        """The logits of pieces of one token each. `eager` gives them without a graph."""
        bucket = self._bucket(pieces)
        if not self._is_on or bucket.rows * bucket.history > MOST_GATHERED:
            return eager()
        if bucket in self.captured:
            return self._replay(bucket, pieces)
        try:
            self._add(bucket)
            found = self._replay(bucket, pieces)
        except Exception as error:  # if the graph was not the cause, `eager` fails too
            self._stop(f"a pass cannot be captured ({first_line(error)})")
            return eager()
        expected = eager()  # second, so that its keys and values are the ones that stay
        if not _agree(found, expected, tolerance(self._model.dtype)):
            self._stop("a graph's logits differ from the model's own")
        return expected

    def _bucket(self, pieces: Sequence[Piece]) -> Bucket:
        history = _power_of_two(max(_SHORTEST, *(piece.stop for piece in pieces)))
        widest = max(min(window or history, history) for window in self._cache.windows)
        return Bucket(_power_of_two(len(pieces)), max(widest, _SHORTEST))

    def _add(self, bucket: Bucket) -> None:
        """It is captured on padding alone, so the first replay shows if it ignores an input."""
        fixed = _FixedPass(self._model, self._cache, bucket)
        if operation := host_operation(fixed.logits):
            raise RuntimeError(f"the model needs the host for {operation}")
        self.captured[bucket] = fixed, self._capture(fixed.logits)

    def _replay(self, bucket: Bucket, pieces: Sequence[Piece]) -> Tensor:
        fixed, replay = self.captured[bucket]
        fixed.fill(pieces)
        return replay()[: len(pieces)].clone()

    def _stop(self, reason: str) -> None:
        _warn(reason)
        self._is_on = False
        self.captured.clear()


class _FixedPass:
    """A bucket's inputs, and the forward pass over them."""

    def __init__(self, model: Any, cache: KvCache, bucket: Bucket) -> None:
        self._model = model
        idle = scheduler.Sequence(-1, [0], "", slots=np.array([cache.spare_slot], np.int64))
        self._padding = [Piece(idle, 0, 1)] * bucket.rows
        self._tokens = torch.zeros(2, 1, bucket.rows, dtype=torch.long, device=model.device)
        self._layout = FixedLayout(cache, self._padding, bucket.history, model.device)

    def fill(self, pieces: Sequence[Piece]) -> None:
        pieces = [*pieces, *self._padding[len(pieces) :]]
        ids, positions = [p.sequence.tokens[p.start] for p in pieces], [p.start for p in pieces]
        self._tokens.copy_(torch.tensor([[ids], [positions]]))
        self._layout.fill(pieces)

    def logits(self) -> Tensor:
        ids, positions = self._tokens
        self._layout.rewind()
        return self._model(
            input_ids=ids,
            position_ids=positions,
            attention_mask=torch.ones_like(ids, dtype=torch.bool),  # see `Decoder`
            packed_layout=self._layout,
            use_cache=False,
        ).logits[0]


def _agree(found: Tensor, expected: Tensor, gap: float) -> bool:
    """A row that is NaN both ways is its request's trouble, and not the graph's."""
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    return bool(((found - expected).norm(dim=-1) <= gap * expected.norm(dim=-1)).all())


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _warn(reason: str) -> None:
    log.warning("`cuda_graphs` has no effect, because %s.", reason)
