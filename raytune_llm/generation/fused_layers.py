"""Llama-style decoder layers in a third of the operations, for steps of few tokens on a CPU.

There the weights stream through the processor's caches, so each small operation starts cold, and
together they cost as much as the matmuls. Here q, k and v are one matmul, gate and up another, and
RoPE a third. Their LoRAs are merged likewise. Other layers and larger steps run the model's own
code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytune_llm.generation.kv_cache import CachedLayout
from raytune_llm.models.attention import AttentionParams
from raytune_llm.models.kernels import PrepackedLinear
from raytune_llm.models.lora import is_plain_lora

_FAMILIES = {
    f"transformers.models.{x}.modeling_{x}" for x in ("llama", "mistral", "qwen2", "qwen3")
}

_PARTS = ("weight", "bias")

Norm = Callable[[Tensor], Tensor]


class FusedLayers:
    """Gives each layer that can be fused a second forward, which runs inside `enabled(True)`."""

    def __init__(self, model: Any) -> None:
        self._is_on = False
        self._cosines, self._rotation = torch.empty(0), torch.empty(0)
        self.layers = [layer for layer in model.modules() if _can_fuse(layer)]
        self.merged: list[MergedLinear] = []
        for layer in self.layers:
            fused = _FusedLayer(layer)
            layer.forward = partial(self._forward, fused, layer.forward)
            self.merged += [each for each in vars(fused).values() if isinstance(each, MergedLinear)]

    @contextmanager
    def enabled(self, is_on: bool) -> Iterator[None]:
        self._is_on = is_on
        try:
            yield
        finally:
            self._is_on = False

    def _forward(
        self, fused: "_FusedLayer", original: Any, states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_on:
            return original(states, *args, **kwargs)
        cosines, sines = kwargs["position_embeddings"]
        if cosines is not self._cosines:
            self._cosines, self._rotation = cosines, _rotation(cosines[0], sines[0])
        return fused(states[0], self._rotation, kwargs["packed_layout"], kwargs["attention_mask"])[
            None
        ]


class _FusedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._input_norm = _norm(layer.input_layernorm)
        self._post_attention_norm = _norm(layer.post_attention_layernorm)
        self._qkv_proj = MergedLinear([attention.q_proj, attention.k_proj, attention.v_proj])
        self._gate_up_proj = MergedLinear([mlp.gate_proj, mlp.up_proj])
        self._o_proj, self._down_proj = (
            MergedLinear([attention.o_proj]),
            MergedLinear([mlp.down_proj]),
        )
        self._head_dim, self._scale = attention.head_dim, attention.scaling
        self._heads = [
            each.out_features // self._head_dim for each in (attention.q_proj, attention.k_proj)
        ]
        self._head_norms = [
            _norm(getattr(attention, n)) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]

    def __call__(self, x: Tensor, rotation: Tensor, layout: CachedLayout, window: Any) -> Tensor:
        heads = self._qkv_proj(self._input_norm(x)).view(len(x), -1, self._head_dim)
        rotated, values = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = zip(self._head_norms, rotated.split_with_sizes(self._heads, 1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in parts], 1)
        queries, keys = rotated.bmm(rotation).split_with_sizes(self._heads, 1)
        params = AttentionParams(self._scale, window, 0.0, None, None)
        attended = layout.attend_rows(queries, keys, values, params).flatten(1)
        x = self._o_proj(attended).add_(x)
        gate, up = self._gate_up_proj(self._post_attention_norm(x)).chunk(2, 1)
        return self._down_proj(F.silu(gate).mul_(up)).add_(x)


def _can_fuse(layer: Any) -> bool:
    """A known family, with no adapter but a plain LoRA, no quantisation and no patched norm."""
    is_known = type(layer).__module__ in _FAMILIES and hasattr(layer, "self_attn")
    if not is_known or layer.self_attn.config.hidden_act != "silu":
        return False
    parts = dict(layer.named_modules())
    linears = [_base_of(part) for name, part in parts.items() if name.endswith("_proj")]
    norms = [part for name, part in parts.items() if name.endswith("norm")]
    return all(type(part) is nn.Linear and part.weight.is_cpu for part in linears) and all(
        hasattr(part, "variance_epsilon") and "forward" not in vars(part) for part in norms
    )


def _norm(norm: Any) -> Norm:
    shape, weight, epsilon = norm.weight.shape, norm.weight, norm.variance_epsilon
    return lambda x: torch.rms_norm(x, shape, weight, epsilon)


class MergedLinear:
    """Linear layers that share an input, as one matmul."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears = linears
        bases = list(map(_base_of, linears))
        self.base = PrepackedLinear(
            *(_merge_in_place([getattr(b, n) for b in bases]) for n in _PARTS)
        )
        self.refresh_lora()

    def refresh_lora(self) -> None:
        self._factors = None
        if any(map(is_plain_lora, self._linears)):
            downs, ups = zip(*map(_factors_of, self._linears), strict=True)
            self._factors = torch.cat(downs), torch.block_diag(*ups).T.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        if self._factors is None:
            return self.base(x)
        down, up = self._factors
        return self.base(x).addmm_(F.linear(x, down), up)


def _base_of(layer: Any) -> Any:
    return layer.base_layer if is_plain_lora(layer) else layer


def _factors_of(layer: Any) -> tuple[Tensor, Tensor]:
    """LoRA's A, and B times the scale. A layer with no adapter has rank 0."""
    if not is_plain_lora(layer):
        return layer.weight[:0], layer.weight[:, :0]
    (name,) = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


def _merge_in_place(parts: list[Any]) -> Any:
    """Concatenates the weights. The originals become views of the result, so updates reach it."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    merged = torch.cat([part.data for part in parts])
    for part, view in zip(parts, merged.split(list(map(len, parts))), strict=True):
        part.data = view
    return merged


def _rotation(cosines: Tensor, sines: Tensor) -> Tensor:
    """RoPE as one matrix per token. Both arguments are [tokens, head size]."""
    first, second = torch.eye(cosines.shape[1], dtype=cosines.dtype).chunk(2, 1)
    return cosines.diag_embed() + torch.cat([-second, first], 1) * sines[:, None]
