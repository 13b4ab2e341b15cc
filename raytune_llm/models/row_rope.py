"""LongRoPE and dynamic RoPE, with each row rotated as if it were alone.

Their frequencies depend on the sequence's length. transformers takes the longest row of a
micro-batch for that, and under dynamic RoPE even the longest of earlier ones.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytune_llm.errors import UserError


class RowRope:
    """Knows which row lengths share frequencies. Under any other RoPE all do, and this is idle."""

    def __init__(self, model: Any) -> None:
        self._config = config = model.config.get_text_config()
        stored: Mapping[str, Any] = getattr(config, "rope_parameters", None) or {}
        ropes = [each for each in (stored, *stored.values()) if isinstance(each, Mapping)]
        # The lengths past which the frequencies change: once, or with every further token.
        self.switches = [
            rope["original_max_position_embeddings"]
            for rope in ropes
            if rope.get("rope_type") == "longrope"
        ]
        is_dynamic = any(rope.get("rope_type") == "dynamic" for rope in ropes)
        self.grows_past = config.max_position_embeddings if is_dynamic else math.inf
        # Up to this length, the frequencies never change.
        self.steady_length = min([self.grows_past, *self.switches])
        self._layers = [each for each in model.modules() if _depends_on_length(each)]
        for layer in self._layers:
            if is_dynamic and getattr(layer.forward, "func", None) is not _reset_and_forward:
                layer.forward = partial(_reset_and_forward, layer.forward)

    def are_alike(self, lengths: Iterable[int]) -> bool:
        """Whether rows of these lengths have the same frequencies."""
        return len(set(map(self._kind, lengths))) <= 1

    def longest_alike(self, lengths: Sequence[int]) -> list[int]:
        """For each length, the longest of them that has its frequencies."""
        longest = {self._kind(length): length for length in sorted(lengths)}
        return [longest[self._kind(length)] for length in lengths]

    @contextmanager
    def by_length(self, lengths: Tensor) -> Iterator[None]:
        """Rotate each token for its row's length: [rows, tokens or 1], from `longest_alike`."""
        if not self._layers:
            raise UserError(
                f"This model's code rotates all rows by the longest one, once that has over "
                f"{self.steady_length} tokens. Set `trust_remote_code: false`, or keep "
                "`cutoff_len` within that."
            )
        hook = partial(_for_each_length, lengths, lengths.unique().tolist())
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            yield

    def _kind(self, length: int) -> tuple[float, int]:
        return max(length - self.grows_past, 0), sum(length > each for each in self.switches)


def _depends_on_length(module: Any) -> bool:
    kinds = getattr(module, "rope_type", None)
    kinds = kinds.values() if isinstance(kinds, Mapping) else [kinds]
    return not {"dynamic", "longrope"}.isdisjoint(kinds)


def _reset_and_forward(
    forward: Any, x: Tensor, position_ids: Tensor, *rest: Any, **keys: Any
) -> Any:
    """Reset dynamic RoPE, which keeps its longest row's frequencies until it sees a short row."""
    forward(x, torch.zeros_like(position_ids[..., :1]), *rest, **keys)
    return forward(x, position_ids, *rest, **keys)


def _for_each_length(
    lengths: Tensor, distinct: list[int], layer: Any, given: Any, keys: Any, output: Any
) -> Any:
    """Run the RoPE layer once for each length, which it reads from the last position."""
    keys = dict(zip(("x", "position_ids", "layer_type"), given, strict=False)) | keys
    x, positions = keys.pop("x"), keys.pop("position_ids")
    tables = _as_tuple(output)
    for length in distinct:
        last = torch.full_like(positions[..., :1], length - 1)
        own = layer.forward(x, torch.cat([positions.clamp(max=length - 1), last], -1), **keys)
        applies = (lengths == length)[..., None].to(tables[0].device)
        pairs = zip(_as_tuple(own), tables, strict=True)
        tables = tuple(torch.where(applies, new[:, :-1], table) for new, table in pairs)
    return tables if isinstance(output, tuple) else tables[0]


def _as_tuple(tables: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Most models have cosines and sines, and some one table of complex numbers."""
    return tables if isinstance(tables, tuple) else (tables,)
