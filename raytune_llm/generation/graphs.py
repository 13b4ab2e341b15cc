"""Decoding through CUDA graphs, which spare the host from launching each kernel of each pass.

A graph repeats fixed operations on fixed memory. So a pass of single tokens is padded to a bucket,
by its number of sequences and its longest history, and is copied into that bucket's tensors. The
weights and the cache are read where they lie, so new values in them need no new graph.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytune_llm.errors import first_line
from raytune_llm.generation import scheduler
from raytune_llm.generation.capture import Capturer, Compute, host_operation
from raytune_llm.generation.kv_cache import MOST_GATHERED, FixedLayout, KvCache
from raytune_llm.generation.scheduler import Piece
from raytune_llm.models.hardware import tolerance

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
