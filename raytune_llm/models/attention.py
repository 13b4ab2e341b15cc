"""Attention over a packed batch, registered with transformers under the name `PACKED`.

It hands each layer's queries and keys to the batch's layout: `packed_layout.py` in training, and
the KV cache in the sampler. Where no fused kernel applies, both call `attend` for each sequence.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from raytune_llm.models.budgets import KEYS_WITH_KEPT_SCORES
from raytune_llm.models.packing import required_packing
from raytune_llm.models.parts import attention_of, set_attention

_BLOCK, _MOST_BLOCKS = 96, 8
_MOST_SCORES = 2**28  # at once, where no kernel applies


@dataclass(frozen=True)
class Window:
    """Limits a query to the last `size` keys or, if chunked, to its own chunk of that size."""

    size: int
    is_chunked: bool = False

    def first_key(self, position: Any) -> Any:
        """For a position or a tensor of them. It is negative where the window is not yet full."""
        return position - (position % self.size if self.is_chunked else self.size - 1)

    def __getitem__(self, _: Any) -> "Window":
        """It stands in for a mask, which a model may index."""
        return self


@dataclass(frozen=True)
class AttentionParams:
    """How a layer turns a query and its keys into attention weights."""

    scale: float
    window: Window | None
    dropout: float
    softcap: float | None
    sinks: Tensor | None  # [heads] attention sinks: learned logits that have no value
    # [queries, k] in sparse attention, the positions of the keys that each sees, padded with -1
    selected: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether SDPA can compute it."""
        return self.softcap is None and self.sinks is None

    def for_queries(self, rows: Tensor | slice) -> "AttentionParams":
        return self if self.selected is None else replace(self, selected=self.selected[rows])

    def is_sparse(self, keys: int) -> bool:
        """An indexer that may select this many keys selects them all."""
        return self.selected is not None and keys > self.selected.shape[1]

    def logits(self, query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
        """The scores in fp32, without the sinks."""
        logits = (query @ key.mT).float() * self.scale
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits if visible is None else logits.masked_fill(~visible, -torch.inf)

    def selection_mask(self, keys: int) -> Tensor:
        """[queries, keys], true at the selected keys."""
        assert self.selected is not None
        mask = self.selected.new_zeros(len(self.selected), keys + 1, dtype=torch.bool)
        return mask.scatter_(1, self.selected.long() + 1, True)[:, 1:]


def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Causal attention within one sequence. The queries are the last of the keys' positions."""
    heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
    is_windowed = params.window and params.window.size < keys
    if params.is_plain and queries == keys and not (is_windowed or params.is_sparse(keys)):
        return attend_to_visible(query, key, value, params, None)
    # A mask hides scores that are computed all the same. Blocks of queries skip most of those.
    blocks = min(max(queries // _BLOCK, 1), _MOST_BLOCKS) if query.is_cpu else 1
    compute: Callable[..., Tensor] = _attend_block
    if not params.is_plain:  # no kernel applies, so a block's scores are all in memory
        blocks = max(blocks, min(math.ceil(heads * queries * keys / _MOST_SCORES), queries))
        if keys > KEYS_WITH_KEPT_SCORES and torch.is_grad_enabled():
            compute = partial(checkpoint, _attend_block, use_reentrant=False)
            if params.sinks is not None:  # ZeRO-3 may have released the weight by then
                params = replace(params, sinks=params.sinks.clone())
    outputs, done = [], 0
    for block in query.tensor_split(blocks, 2):
        rows = slice(done, done := done + block.shape[2])
        outputs.append(compute(block, key, value, params.for_queries(rows), keys - queries + done))
    return torch.cat(outputs, 2) if blocks > 1 else outputs[0]


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, end: int
) -> Tensor:
    """The queries are those of the positions just before `end`."""
    start, first, window = 0, end - query.shape[2], params.window
    if params.is_sparse(end):
        visible = params.selection_mask(end)
    else:
        start = max(window.first_key(first), 0) if window else 0
        visible = query.new_ones(end - first, end - start, dtype=torch.bool).tril(first - start)
        if window and window.size < end:
            positions = torch.arange(start, end, device=query.device)
            visible &= positions >= window.first_key(positions[first - start :, None])
    if end - start < key.shape[2]:
        key, value = key[:, :, start:end], value[:, :, start:end]
    return attend_to_visible(query, key, value, params, visible)


def attend_to_visible(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, visible: Tensor | None
) -> Tensor:
    """`visible` is a boolean mask. Without it, attention is causal."""
    if not params.is_plain:
        return _attend_eagerly(query, key, value, params, visible)
    # Inputs that no fused kernel takes go to SDPA's math kernel, which keeps all the scores.
    size = value.shape[-1]
    if query.is_cpu:  # its kernel needs values as wide as the keys, unlike latent attention's
        value = _widened(value, key.shape[-1])
    else:
        # The memory-efficient kernel is the one that takes any mask, fp32 and large heads. It needs
        # a key head for each query head, and head sizes that are multiples of 8.
        query, key, value = (_widened(t, -(-t.shape[-1] // 8) * 8) for t in (query, key, value))
        key, value = for_each_head(query, key, value)
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        visible,
        params.dropout,
        is_causal=visible is None,
        scale=params.scale,
        enable_gqa=query.is_cpu,
    )
    return output[..., :size] if output.shape[-1] > size else output


def _widened(heads: Tensor, size: int) -> Tensor:
    return F.pad(heads, (0, size - heads.shape[-1])) if heads.shape[-1] < size else heads


def attend_from_last(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, visible: Tensor | None
) -> Tensor:
    """Decoding: each row has one query, as [rows, heads, head size], which sees `visible` keys."""
    if params.is_sparse(key.shape[2]):
        visible = params.selection_mask(key.shape[2])[:, None, None]
    if not params.is_plain:
        return _attend_eagerly(query[:, :, None], key, value, params, visible)[:, :, 0]
    # The heads that share a key head pose as its queries, so its keys are read once.
    grouped = query.view(len(query), key.shape[1], -1, query.shape[2])
    output = F.scaled_dot_product_attention(grouped, key, value, visible, scale=params.scale)
    return output.flatten(1, 2)


def _attend_eagerly(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, visible: Tensor | None
) -> Tensor:
    key, value = for_each_head(query, key, value)
    logits = params.logits(query, key, visible)
    if params.sinks is not None:
        logits = torch.cat([logits, params.sinks.view(1, -1, 1, 1).expand(*query.shape[:3], 1)], -1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, params.dropout) @ value


def for_each_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values, repeated for the query heads that share them."""
    if (repeats := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


PACKED = "raytune_llm_packed"


@contextmanager
def own_attention(model: Any) -> Iterator[None]:
    """Inside, a model that is set to packed attention takes ordinary rows."""
    if is_packed := attention_of(model) == PACKED:
        set_attention(model, model.own_attention)
    try:
        yield
    finally:
        if is_packed:
            set_attention(model, PACKED)


class AttentionLayout(Protocol):
    """Knows which keys each token of a packed batch sees. The sampler's reads its KV cache."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor: ...


def _window_as_mask(local_size: int | None = None, config: Any = None, **_: Any) -> Window | None:
    """Where a model builds a layer's mask, it gets that layer's window instead.

    The mask is what decides in the model's own attention; not every model also passes its window.
    """
    if local_size is None:
        return None
    return Window(local_size, local_size == getattr(config, "attention_chunk_size", None))


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: Window | Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,  # see `indexer.py`
    position_bias: Tensor | None = None,
    query_scales: Tensor | None = None,  # [tokens]
    **_: Any,
) -> tuple[Tensor, None]:
    if indices is not None:
        attention_mask, indices = None, indices[0]  # the mask was made from them, for one long row
    if isinstance(attention_mask, Tensor) or position_bias is not None:
        raise TypeError("it builds a mask or a bias of its own")
    if query_scales is not None:
        query = (query * query_scales.to(query.device)[:, None]).to(query.dtype)
    scale = scaling or query.shape[-1] ** -0.5
    params = AttentionParams(scale, attention_mask, dropout, softcap, s_aux, indices)
    return required_packing().attention.attend(query, key, value, params), None


def suits_varlen_kernel(query: Tensor, value: Tensor, params: AttentionParams, keys: int) -> bool:
    """`keys` is the longest sequence's length."""
    size, window = query.shape[-1], params.window
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and params.is_plain
        and not (params.dropout or params.is_sparse(keys))
        and not (window and window.is_chunked and keys > window.size)
        and size == value.shape[-1]
        and size <= 256
        and size % 8 == 0
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


AttentionInterface.register(PACKED, _packed_attention)
AttentionMaskInterface.register(PACKED, _window_as_mask)
