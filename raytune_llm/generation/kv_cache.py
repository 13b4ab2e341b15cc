"""The tensors of the KV cache, and attention over it for one forward pass."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytune_llm.generation.decode_attention import DecodeAttention, gather_by_length, slot_table
from raytune_llm.generation.scheduler import Chunk
from raytune_llm.generation.slot_manager import Slots
from raytune_llm.models.attention import AttentionParams, Window, attend, attend_from_last
from raytune_llm.models.indexer import Contexts, IndexerKeys
from raytune_llm.models.two_way import TwoWay

MIN_SLOTS_IN_PLACE = 1024  # over all decode tokens; fewer cost less to copy than to merge


class KvCache:
    """It learns its layers' shapes, devices and sliding windows from the first forward pass."""

    def __init__(self, capacity: int) -> None:
        self._size = capacity + 1
        self.padding_slot = capacity  # no sequence is given it, so padding may write there
        self.windows: set[Window | None] = set()
        self.indexers: dict[object, IndexerKeys] = defaultdict(partial(IndexerKeys, self._size))
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, heads, head size]

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if number == len(self._layers):
            shapes = [(self._size, *each.shape[1:]) for each in (key, value)]
            self._layers.append(list(map(key.new_empty, shapes)))
        return self._layers[number]

    @property
    def tables(self) -> list[Tensor]:
        layers = [*self._layers, *(keys.tables.values() for keys in self.indexers.values())]
        return [table for layer in layers for table in layer]

    @property
    def bytes_per_token(self) -> int:
        return sum(table.nbytes for table in self.tables) // self._size


class _AttentionGroup(NamedTuple):
    """The chunks of one attention call: one prefill, or decodes of similar context length."""

    rows: Tensor | slice  # where their tokens are in the packed row
    slots: Tensor  # [chunks x context]
    is_decode: bool
    mask: Tensor | None = None  # [chunks, 1, 1, context], false at padding; None if there is none

    def as_contexts(self) -> Contexts:
        rows = self.rows
        if isinstance(rows, slice):
            rows = torch.arange(rows.start or 0, rows.stop, device=self.slots.device)
        rows = rows[:, None] if self.is_decode else rows[None]
        slots = self.slots.view(len(rows), -1)
        if self.mask is None:
            return Contexts(rows, slots, torch.full_like(rows[:, :1], slots.shape[1]))
        return Contexts(rows, slots, self.mask[:, 0].sum(-1))


class _Reads:
    """What one step's layers read, if they have this window and device."""

    def __init__(
        self, chunks: Sequence[Chunk], window: Window | None, device: torch.device
    ) -> None:
        self._device = device
        self._decodes: dict[int, Slots] = {}  # the contexts, by row
        self.prefills: list[_AttentionGroup] = []
        ends = accumulate(chunk.stop - chunk.start for chunk in chunks)
        for chunk, end in zip(chunks, ends, strict=True):
            context, length = _context_slots(chunk, window), chunk.stop - chunk.start
            if length == 1:
                self._decodes[end - 1] = context
            else:
                slots = torch.tensor(context, device=device)
                self.prefills.append(_AttentionGroup(slice(end - length, end), slots, False))
        new_slots = np.concatenate([c.sequence.slots[c.start : c.stop] for c in chunks])
        self.new_slots = torch.tensor(new_slots, device=device)

    @cached_property
    def gathered(self) -> list[_AttentionGroup]:
        """All the chunks, with a copy of each one's context."""
        decodes = gather_by_length(self._decodes, self._device)
        return self.prefills + [_AttentionGroup(d.rows, d.slots, True, d.mask) for d in decodes]

    @cached_property
    def in_place(self) -> tuple[Tensor, DecodeAttention] | None:
        """The decode tokens' rows and their attention, unless the contexts cost less to copy."""
        if sum(map(len, self._decodes.values())) < MIN_SLOTS_IN_PLACE:
            return None
        rows = torch.tensor(list(self._decodes), device=self._device)
        return rows, DecodeAttention(list(self._decodes.values()), self._device)


class CachedLayout:
    """One step's attention: it writes the new keys and values, and reads each context.

    A prefill copies its context, which is little beside its attention. So does sparse attention,
    whose indexer selects keys by their places in one.
    """

    def __init__(
        self, cache: KvCache, chunks: Sequence[Chunk], two_way: TwoWay | None = None
    ) -> None:
        self._cache, self._chunks, self._two_way = cache, chunks, two_way
        self._layers = count()
        self._reads: dict[tuple[Window | None, torch.device], _Reads] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        return self.attend_rows(query, key, value, params)[None]

    def attend_rows(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """All are [tokens, heads, head size]."""
        reads = self._reads_for(params.window, query.device)
        tables = self._cache.layer(next(self._layers), key, value)
        for table, states in zip(tables, (key, value), strict=True):
            table.index_copy_(0, reads.new_slots, states)
        output = self._attend_causally(query, tables, reads, params)
        if self._two_way is None:
            return output
        return self._two_way.corrected(output, query, partial(self._context, tables), params)

    def _context(self, tables: list[Tensor], block: slice) -> tuple[Tensor, Tensor]:
        """The keys and values of a sequence, up to the end of these tokens of the packed row."""
        ends = accumulate(chunk.stop - chunk.start for chunk in self._chunks)
        chunk, end = next(
            pair for pair in zip(self._chunks, ends, strict=True) if pair[1] >= block.stop
        )
        slots = chunk.sequence.slots[: chunk.stop - (end - block.stop)]
        index = torch.tensor(slots, device=tables[0].device)
        key, value = (table.index_select(0, index).transpose(0, 1)[None] for table in tables)
        return key, value

    def _attend_causally(
        self, query: Tensor, tables: list[Tensor], reads: _Reads, params: AttentionParams
    ) -> Tensor:
        in_place = reads.in_place if params.selected is None else None
        groups = reads.prefills if in_place else reads.gathered
        if in_place and not groups:
            return in_place[1](query, tables[0], tables[1], params)
        if len(groups) == 1 and not in_place:
            return _attend(query, tables, groups[0], params)
        output = query.new_empty(*query.shape[:2], tables[1].shape[-1])
        for group in groups:
            output[group.rows] = _attend(query[group.rows], tables, group, params)
        if in_place:
            rows, attention = in_place
            output[rows] = attention(query[rows], tables[0], tables[1], params)
        return output

    def indexer_inputs(
        self, indexer: object, device: torch.device
    ) -> tuple[IndexerKeys, list[Contexts]]:
        groups = self._reads_for(None, device).gathered
        return self._cache.indexers[indexer], [group.as_contexts() for group in groups]

    def _reads_for(self, window: Window | None, device: torch.device) -> _Reads:
        if (window, device) not in self._reads:
            self._cache.windows.add(window)
            self._reads[window, device] = _Reads(self._chunks, window, device)
        return self._reads[window, device]


class StaticLayout(CachedLayout):
    """For a CUDA graph: a fixed number of decode tokens, in tensors that never move.

    Its shapes are fixed too, so it copies every context.
    """

    def __init__(
        self, cache: KvCache, chunks: Sequence[Chunk], context_length: int, device: torch.device
    ) -> None:
        super().__init__(cache, chunks)
        rows = len(chunks)
        self._new_slots = torch.empty(rows, dtype=torch.long, device=device)
        self._contexts: dict[Window | None, tuple[Tensor, Tensor]] = {}
        for window in list(cache.windows):
            slots = self._new_slots.new_empty(rows, context_width(window, context_length))
            mask = torch.empty_like(slots, dtype=torch.bool)
            self._contexts[window] = slots, mask
            group = _AttentionGroup(slice(rows), slots.view(-1), True, mask[:, None, None])
            reads = self._reads_for(window, device)
            reads.new_slots, reads.gathered, reads.in_place = self._new_slots, [group], None
        self.fill(chunks)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        self._new_slots.copy_(torch.tensor([chunk.sequence.slots[chunk.start] for chunk in chunks]))
        for window, tensors in self._contexts.items():
            arrays = slot_table(
                [_context_slots(chunk, window) for chunk in chunks], tensors[0].shape[1]
            )
            for tensor, array in zip(tensors, arrays, strict=True):
                tensor.copy_(torch.from_numpy(array))

    def rewind(self) -> None:
        """Starts a new forward pass: the next call is the first layer's."""
        self._layers = count()


def context_width(window: Window | None, length: int) -> int:
    """The most keys that a query sees in a sequence of this length."""
    return min(window.size, length) if window else length


def _context_slots(chunk: Chunk, window: Window | None) -> Slots:
    return chunk.sequence.slots[max(window.first_key(chunk.start), 0) if window else 0 : chunk.stop]


def _attend(
    queries: Tensor, tables: list[Tensor], group: _AttentionGroup, params: AttentionParams
) -> Tensor:
    shape = len(queries) if group.is_decode else 1, -1, tables[0].shape[1]
    key, value = [
        t.index_select(0, group.slots).view(*shape, t.shape[2]).transpose(1, 2) for t in tables
    ]
    params = params.for_queries(group.rows)
    if group.is_decode:
        return attend_from_last(queries, key, value, params, group.mask)
    return attend(queries.transpose(0, 1)[None], key, value, params)[0].transpose(0, 1)
