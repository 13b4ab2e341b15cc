"""Attention within one sequence, which training and the sampler share."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK, _MOST_BLOCKS = 96, 8


@dataclass(frozen=True)
class Scores:
    """How an architecture turns a query and its keys into weights."""

    scale: float
    window: int | None
    dropout: float
    softcap: float | None
    sinks: Tensor | None  # [heads] a learned score that takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    """The queries are the last of the keys' positions."""
    queries, keys = query.shape[2], key.shape[2]
    if scores.is_plain and queries == keys and keys <= (scores.window or keys):
        return _attend_to_visible(query, key, value, scores, None)
    # A mask hides scores that are computed all the same. Blocks of queries skip most of those.
    blocks = min(max(queries // _BLOCK, 1), _MOST_BLOCKS) if query.is_cpu else 1
    outputs, end = [], keys - queries
    for block in query.tensor_split(blocks, 2):
        first, end = end, end + block.shape[2]
        visible = query.new_ones(end - first, end, dtype=torch.bool).tril(first)
        if scores.window:
            visible = visible.triu(first - scores.window + 1)
        seen = (key, value) if end == keys else (key[:, :, :end], value[:, :, :end])
        outputs.append(_attend_to_visible(block, *seen, scores, visible))
    return torch.cat(outputs, 2) if blocks > 1 else outputs[0]


def _attend_to_visible(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, visible: Tensor | None
) -> Tensor:
    """Without `visible`, it is causal."""
    if scores.is_plain:
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            visible,
            scores.dropout,
            is_causal=visible is None,
            scale=scores.scale,
            enable_gqa=True,
        )
    return _attend_by_formula(query, key, value, scores, visible)


def attend_from_last(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, visible: Tensor | None
) -> Tensor:
    """One query in each row, as [rows, heads, head size], which sees all the row's visible keys."""
    if not scores.is_plain:
        return _attend_by_formula(query[:, :, None], key, value, scores, visible)[:, :, 0]
    # The heads that share a key head pose as its queries, so its keys are read once.
    grouped = query.view(len(query), key.shape[1], -1, query.shape[2])
    output = F.scaled_dot_product_attention(grouped, key, value, visible, scale=scores.scale)
    return output.flatten(1, 2)


def _attend_by_formula(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, visible: Tensor | None
) -> Tensor:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    logits = (query @ key.mT).float() * scores.scale
    if scores.softcap:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    if visible is not None:
        logits = logits.masked_fill(~visible, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.view(1, -1, 1, 1).expand(*query.shape[:3], 1)], -1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, scores.dropout) @ value
