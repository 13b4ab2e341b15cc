"""A team of workers that shares each pass, as in DeepSpeed-Ulysses.

    outside attention   each member has all heads of its part of the tokens
    in attention        each member has all tokens of its part of the heads

Every member ends with all outputs, and so with the whole loss. The learner counts that once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raytune_llm.errors import UserError
from raytune_llm.models.attention import AttentionLayout, AttentionParams


class _Swap(torch.autograd.Function):
    """Member n gets everyone's row n. Doing that twice undoes it, so it is its own backward."""

    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any) -> Tensor:
        context.group, rows = group, rows.contiguous()
        dist.all_to_all_single(found := torch.empty_like(rows), rows, group=group)
        return found

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Swap.apply(gradient, context.group), None


@dataclass(frozen=True)
class SequenceParallelGroup:
    rank: int = 0
    size: int = 1
    group: Any = None

    def in_parts(self, rows: Tensor) -> Tensor:
        """[size, n, ...], filled up with zeros."""
        each = max(math.ceil(len(rows) / self.size), 1)
        filling = rows.new_zeros(each * self.size - len(rows), *rows.shape[1:])
        return torch.cat([rows, filling]).unflatten(0, (self.size, each))

    def swap(self, parts: Tensor) -> Tensor:
        return _Swap.apply(parts, self.group)

    def joined(self, own: Tensor, length: int) -> Tensor:
        """Everyone's rows, end to end."""
        return self.swap(own.expand(self.size, *own.shape)).flatten(0, 1)[:length]

    def own_tokens(self, values: Tensor) -> Tensor:
        """With one more, which has the largest value. Some RoPEs go by the last position."""
        if self.size == 1:
            return values
        own = self.in_parts(values)[self.rank]
        return torch.cat([own, values.max()[None]])

    def all_tokens(self, own: Tensor, length: int) -> Tensor:
        return own if self.size == 1 else self.joined(own[:-1], length)

    def attending(self, layout: AttentionLayout, length: int) -> AttentionLayout:
        return layout if self.size == 1 else _ByHeads(self, layout, length)

    def map_rows(self, function: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        """For a function that treats each row by itself."""
        if self.size == 1:
            return function(*inputs)
        outputs = function(*(self.in_parts(each)[self.rank] for each in inputs))
        return tuple(self.joined(each, len(inputs[0])) for each in outputs)


NO_SEQUENCE_PARALLEL = SequenceParallelGroup()


def join_sequence_parallel_group(size: int) -> SequenceParallelGroup:
    """Neighbouring ranks, which Ray Train puts on one node."""
    if size == 1:
        return NO_SEQUENCE_PARALLEL
    if not dist.is_initialized() or dist.get_world_size() % size:
        raise UserError(f"`sequence_parallel_size` {size} needs a multiple of {size} workers.")
    return SequenceParallelGroup(dist.get_rank() % size, size, dist.new_subgroups(size)[0])


@dataclass(frozen=True)
class _ByHeads:
    team: SequenceParallelGroup
    layout: AttentionLayout
    length: int

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: AttentionParams) -> Tensor:
        team, heads = self.team, query.shape[1]
        if key.shape[1] % team.size:  # a key head would serve two members
            key, value = (t.repeat_interleave(heads // t.shape[1], dim=1) for t in (key, value))
        if scores.sinks is not None:
            scores = replace(scores, sinks=team.in_parts(scores.sinks)[team.rank])
        query, key, value = map(self._with_all_tokens, (query, key, value))
        output = self.layout.attend(query, key, value, scores)[0]  # [tokens, own heads, size]
        own = team.swap(team.in_parts(output)).transpose(0, 1).flatten(1, 2)[:, :heads]
        return torch.cat([own, torch.zeros_like(own[:1])])[None]

    def _with_all_tokens(self, states: Tensor) -> Tensor:
        parts = self.team.swap(self.team.in_parts(states[0, :, :-1]))
        return parts.transpose(0, 1).flatten(1, 2)[None, :, : self.length]
