"""Two-way attention inside an image, as in Gemma: its tokens also see those of it that follow.

Any kernel first computes causal attention for the whole batch. Each image's rows are then
computed again.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from raytune_llm.models.attention import AttentionParams

# For a block: the keys and the values up to its end, each [1, key heads, keys, head size].
Context = Callable[[slice], tuple[Tensor, Tensor]]


class TwoWay(NamedTuple):
    blocks: list[slice]  # of the packed row; the tokens of each see one another
    layers: frozenset[bool]  # it applies to those with a sliding window (True), or without one

    def corrected(
        self, output: Tensor, query: Tensor, context: Context, params: "AttentionParams"
    ) -> Tensor:
        """`output` is causal attention's. It and `query` are [tokens, heads, head size]."""
        from raytune_llm.models.attention import attend_to_visible  # that module imports this one

        if (params.window is not None) not in self.layers:
            return output
        parts, done = [], 0
        for block in self.blocks:
            key, value = context(block)
            keys = torch.arange(key.shape[2], device=key.device)
            queries = keys[block.start - block.stop :, None]
            first = params.window.first_key(queries) if params.window else 0 * queries
            own = query[block].transpose(0, 1)[None]
            found = attend_to_visible(own, key, value, params, keys >= first)
            parts += [output[done : block.start], found[0].transpose(0, 1)]
            done = block.stop
        return torch.cat([*parts, output[done:]])
