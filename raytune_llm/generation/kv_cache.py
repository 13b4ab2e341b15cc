"""The tensors of the KV cache, and attention over it for one forward pass."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytune_llm.generation.scheduler import Piece
from raytune_llm.generation.slot_manager import Slots
from raytune_llm.models.attention import AttentionParams, attend, attend_from_last

MOST_GATHERED = 2**17  # slots in one call; a prefix that is stored once is read for each sequence


class KvCache:
    """It learns its layers' shapes, devices and windows from the first pass."""

    def __init__(self, capacity: int) -> None:
        self._size = capacity + 1
        self.spare_slot = capacity  # no sequence is given it, so padding may write there
        self.windows: set[int | None] = set()
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, heads, head size]

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if number == len(self._layers):
            shapes = [(self._size, *each.shape[1:]) for each in (key, value)]
            self._layers.append(list(map(key.new_empty, shapes)))
        return self._layers[number]

    @property
    def bytes_per_token(self) -> int:
        return sum(table.nbytes for layer in self._layers for table in layer) // self._size


class _Bundle(NamedTuple):
    """Pieces that one call serves: a long piece, or single tokens with histories of like length."""

    rows: Tensor | slice  # where their tokens are in the pass
    slots: Tensor  # [pieces x history]
    is_single: bool
    is_real: Tensor | None = None  # [pieces, 1, 1, history], if some histories are padded


class CachedLayout:
    def __init__(self, cache: KvCache, pieces: Sequence[Piece]) -> None:
        self._cache = cache
        self._pieces = pieces
        self._layers = count()
        self._indices: dict[tuple[int | None, torch.device], tuple[Tensor, list[_Bundle]]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: AttentionParams) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        return self.attend_rows(query, key, value, scores)[None]

    def attend_rows(
        self, query: Tensor, key: Tensor, value: Tensor, scores: AttentionParams
    ) -> Tensor:
        """All are [tokens, heads, head size]."""
        kind = scores.window, query.device
        if kind not in self._indices:
            self._cache.windows.add(scores.window)
            self._indices[kind] = self._index(*kind)
        new, bundles = self._indices[kind]
        tables = self._cache.layer(next(self._layers), key, value)
        for table, states in zip(tables, (key, value), strict=True):
            table.index_copy_(0, new, states)
        if len(bundles) == 1:
            return _attend(query, tables, bundles[0], scores)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for bundle in bundles:
            output[bundle.rows] = _attend(query[bundle.rows], tables, bundle, scores)
        return output

    def _index(self, window: int | None, device: torch.device) -> tuple[Tensor, list[_Bundle]]:
        bundles = []
        singles: dict[int, dict[int, Slots]] = defaultdict(dict)
        ends = accumulate(piece.stop - piece.start for piece in self._pieces)
        for piece, end in zip(self._pieces, ends, strict=True):
            seen, length = _seen_by(piece, window), piece.stop - piece.start
            if length == 1:  # padding at most doubles a history that is long
                singles[max(len(seen), 255).bit_length()][end - 1] = seen
            else:
                rows = slice(end - length, end)
                bundles.append(_Bundle(rows, torch.tensor(seen, device=device), False))
        for bits, histories in singles.items():
            items, size = list(histories.items()), max(MOST_GATHERED >> bits, 1)
            bundles += [
                _padded(dict(items[at : at + size]), device) for at in range(0, len(items), size)
            ]
        new = np.concatenate([p.sequence.slots[p.start : p.stop] for p in self._pieces])
        return torch.tensor(new, device=device), bundles


class FixedLayout(CachedLayout):
    """For a set number of single tokens. Its tensors stay where they are from pass to pass."""

    def __init__(
        self, cache: KvCache, pieces: Sequence[Piece], history: int, device: torch.device
    ) -> None:
        super().__init__(cache, pieces)
        rows = len(pieces)
        self._new = torch.empty(rows, dtype=torch.long, device=device)
        self._histories: dict[int | None, tuple[Tensor, Tensor]] = {}
        for window in cache.windows:
            slots = self._new.new_empty(rows, min(window or history, history))
            is_real = torch.empty_like(slots, dtype=torch.bool)
            self._histories[window] = slots, is_real
            bundle = _Bundle(slice(rows), slots.view(-1), True, is_real[:, None, None])
            self._indices[window, device] = self._new, [bundle]
        self.fill(pieces)

    def fill(self, pieces: Sequence[Piece]) -> None:
        self._new.copy_(torch.tensor([piece.sequence.slots[piece.start] for piece in pieces]))
        for window, tensors in self._histories.items():
            arrays = _table([_seen_by(piece, window) for piece in pieces], tensors[0].shape[1])
            for tensor, array in zip(tensors, arrays, strict=True):
                tensor.copy_(torch.from_numpy(array))

    def rewind(self) -> None:
        """The next call is the first layer's."""
        self._layers = count()


def _seen_by(piece: Piece, window: int | None) -> Slots:
    return piece.sequence.slots[max(piece.start - window + 1, 0) if window else 0 : piece.stop]


def _table(histories: list[Slots], width: int) -> tuple[Slots, NDArray[np.bool_]]:
    """A row of slots for each history, and which of them are not padding."""
    lengths, columns = np.array(list(map(len, histories))), np.arange(width)
    # A row repeats its own last slot. Any other might hold NaN, which a mask does not hide.
    slots = np.stack([each.take(columns, mode="clip") for each in histories])
    return slots, columns < lengths[:, None]


def _padded(histories: dict[int, Slots], device: torch.device) -> _Bundle:
    slots, is_real = _table(list(histories.values()), max(map(len, histories.values())))
    return _Bundle(
        rows=torch.tensor(list(histories), device=device),
        slots=torch.tensor(slots.ravel(), device=device),
        is_single=True,
        is_real=None if is_real.all() else torch.tensor(is_real, device=device)[:, None, None],
    )


def _attend(
    queries: Tensor, tables: list[Tensor], bundle: _Bundle, scores: AttentionParams
) -> Tensor:
    shape = len(queries) if bundle.is_single else 1, -1, tables[0].shape[1]
    key, value = [
        t.index_select(0, bundle.slots).view(*shape, t.shape[2]).transpose(1, 2) for t in tables
    ]
    if bundle.is_single:
        return attend_from_last(queries, key, value, scores, bundle.is_real)
    return attend(queries.transpose(0, 1)[None], key, value, scores)[0].transpose(0, 1)
