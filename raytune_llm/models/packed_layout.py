"""The attention of a packed batch in training: each span sees itself causally, and all its prompt.

On a GPU in 16 bits that is one call of a fused kernel: see `attention_kernels.py`. Elsewhere it is
one call of `attend` for each span.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from raytune_llm.models.attention import (
    AttentionParams,
    Window,
    attend,
    for_each_head,
    suits_varlen_kernel,
)
from raytune_llm.models.attention_kernels import (
    FLEX,
    Kernel,
    drop_kernel,
    trusted_kernel,
    varlen_kernels,
)
from raytune_llm.models.batch import Span
from raytune_llm.models.flex import tree_mask
from raytune_llm.models.hardware import to_device
from raytune_llm.models.indexer import Contexts, IndexerKeys
from raytune_llm.models.two_way import TwoWay

_MOST_KEPT_KEYS = 3  # for each query
# Fewer tokens are not worth a compilation. Nor may `Decoder`'s test with NaNs reach FlexAttention,
# which multiplies a hidden value by zero.
_MIN_FLEX_TOKENS = 256


@dataclass(frozen=True)
class PackedLayout:
    """A batch's spans, and the kernel's indices for them, computed once for all layers."""

    spans: list[Span]
    device: torch.device
    is_shifted: bool = False  # S2-Attn
    two_way: TwoWay | None = None
    _masks: dict[Any, BlockMask] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def query_lengths(self) -> list[int]:
        return [span.length for span in self.spans]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [sum(seen.length for seen in self._seen_by(span)) for span in self.spans]

    @cached_property
    def offsets(self) -> Tensor:
        """[2, spans + 1]: where each span's queries start, and its keys."""
        starts = [[0, *accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths)]
        return to_device(starts, self.device, torch.int32)

    @cached_property
    def key_index(self) -> Tensor | None:
        """Gathers each span's keys behind its prompt's. None if no span has a prompt."""
        if self.key_lengths == self.query_lengths:
            return None
        seen = (seen for span in self.spans for seen in self._seen_by(span))
        index = torch.cat([torch.arange(s.start, s.start + s.length) for s in seen])
        return to_device(index, self.device)

    @cached_property
    def row_lengths(self) -> list[int]:
        """For each span, the longest sequence of its group."""
        groups = [n if span.prompt is None else span.prompt for n, span in enumerate(self.spans)]
        longest = dict(sorted(zip(groups, self.key_lengths, strict=True)))
        return [longest[group] for group in groups]

    @cached_property
    def _contexts(self) -> list[Contexts]:
        contexts = []
        for span in filter(lambda span: span.length, self.spans):
            slots = [s.start + n for s in self._seen_by(span) for n in range(s.length)]
            fields = slots[-span.length :], slots, [len(slots)]
            contexts.append(Contexts(*(to_device([each], self.device) for each in fields)))
        return contexts

    def indexer_inputs(self, indexer: Any, device: Any) -> tuple[IndexerKeys, list[Contexts]]:
        contexts = [Contexts(*(part.to(device) for part in each)) for each in self._contexts]
        return IndexerKeys(sum(self.query_lengths)), contexts

    def mask(self, window: Window | None, device: torch.device) -> BlockMask:
        if (window, device) not in self._masks:
            self._masks[window, device] = tree_mask(self.spans, window, device)
        return self._masks[window, device]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        output = self._attend_causally(query, key, value, params)
        if self.two_way is None:
            return output

        def context(block: slice) -> tuple[Tensor, Tensor]:
            own = next(s for s in self.spans if s.start <= block.start < s.start + s.length)
            seen = [slice(s.start, min(s.start + s.length, block.stop)) for s in self._seen_by(own)]
            keys, values = (torch.cat([t[:, :, s] for s in seen], 2) for t in (key, value))
            return keys, values

        return self.two_way.corrected(output[0], query[0].transpose(0, 1), context, params)[None]

    def _attend_causally(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        suited = self._suited_kernels(query, key, value, params)
        kernel = trusted_kernel(suited, _attend_by_span, query, key, self, params)
        if kernel is FLEX:
            try:
                return kernel.attend(query, key, value, self, params)
            except Exception as error:  # a new length may need a new compilation
                drop_kernel(kernel, query, key, params, error)
        elif kernel:
            # Its keys are gathered for each span. Kept for the backward pass, those of a long
            # prefix would outweigh all of a layer's other activations.
            if sum(self.key_lengths) > _MOST_KEPT_KEYS * query.shape[2] and torch.is_grad_enabled():
                return checkpoint(
                    kernel.attend, query, key, value, self, params, use_reentrant=False
                )
            return kernel.attend(query, key, value, self, params)
        return _attend_by_span(query, key, value, self, params)

    def _suited_kernels(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> list[Kernel]:
        keys = max(self.key_lengths)
        if self.is_shifted:
            return []
        if suits_varlen_kernel(query, value, params, keys):
            return varlen_kernels(query, key)
        rest = replace(params, softcap=None, sinks=None, window=None)
        is_large = query.shape[2] > _MIN_FLEX_TOKENS and query.shape[3] >= 16
        return [FLEX] if is_large and suits_varlen_kernel(query, value, rest, keys) else []

    def _seen_by(self, span: Span) -> list[Span]:
        return [span] if span.prompt is None else [*self._seen_by(self.spans[span.prompt]), span]


def _attend_by_span(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, params: AttentionParams
) -> Tensor:
    # On a CPU, the backward pass of SDPA is faster in fp32 than in 16 bits.
    dtype = query.dtype if query.is_cuda else torch.float32
    queries, keys, values = (
        t.to(dtype).split(layout.query_lengths, 2) for t in (query, key, value)
    )
    outputs = []
    seen: list[tuple[Tensor, Tensor]] = []
    for number, (span, q, k, v) in enumerate(zip(layout.spans, queries, keys, values, strict=True)):
        if span.prompt is not None:
            k, v = (torch.cat(parts, 2) for parts in zip(seen[span.prompt], (k, v), strict=True))
        seen.append((k, v))
        if layout.is_shifted:
            outputs.append(_attend_shifted(q, k, v, params, layout.row_lengths[number]))
        else:
            rows = slice(span.start, span.start + span.length)
            outputs.append(attend(q, k, v, params.for_queries(rows)))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).to(query.dtype)


def _attend_shifted(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, row: int
) -> Tensor:
    """S2-Attn: a token sees only its quarter of the row. For half of the heads the quarters are
    moved by half their size, and the two ends stay apart, where LongLoRA joins them."""
    heads, keys, size = query.shape[1], key.shape[2], 2 * math.ceil(row / 8)
    first = keys - query.shape[2]
    key, value = for_each_head(query, key, value)
    halves = []
    for some, shift in ((slice(heads // 2), 0), (slice(heads // 2, None), size // 2)):
        own = replace(params, sinks=None if params.sinks is None else params.sinks[some])
        blocks = []
        for start in range(first - (first + shift) % size, keys, size):
            seen = slice(max(start, 0), start + size)
            asking = slice(max(start - first, 0), start + size - first)
            blocks.append(
                attend(query[:, some, asking], key[:, some, seen], value[:, some, seen], own)
            )
        halves.append(torch.cat(blocks, 2))
    return torch.cat(halves, 1)
