"""A plain LoRA layer in fewer passes over its activations.

PEFT writes the adapter's output out, scales it and adds it, and autograd adds the two gradients of
the input. Here each small product accumulates straight into the large one's result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from raytune_llm.models.products import product


def fuse_lora(network: Any) -> None:
    """Layers that are quantised, sharded or more than a plain LoRA keep PEFT's own code."""
    for layer in network.modules():
        if is_plain_lora(layer):
            (name,) = layer.active_adapters
            parts = (layer.base_layer, layer.lora_A[name], layer.lora_B[name])
            layer.forward = partial(_forward, layer, layer.forward, name, *parts)


def is_plain_lora(layer: Any, bases: tuple[type, ...] = (nn.Linear,)) -> bool:
    is_linear = type(layer) is lora.Linear and type(layer.base_layer) in bases
    return is_linear and not (layer.lora_variant or any(layer.lora_bias.values()))


def _forward(
    layer: Any,
    unfused: Callable[[Tensor], Tensor],
    name: str,
    base: nn.Linear,
    down: nn.Linear,
    up: nn.Linear,
    x: Tensor,
) -> Tensor:
    weight, bias, first = base.weight, base.bias, down.weight
    if (
        layer.merged
        or layer.disable_adapters
        or (layer.training and isinstance(layer.lora_dropout[name], nn.Dropout))
        or hasattr(weight, "ds_id")  # ZeRO-3 gathers a weight when its own module is called
        or not x.dtype == weight.dtype == first.dtype
        or any(each is not None and each.requires_grad for each in (weight, bias))
    ):
        return unfused(x)
    rows = x.reshape(-1, x.shape[-1])
    arguments = rows, weight, bias, first, up.weight, layer.scaling[name]
    output = _Fused.apply(*arguments) if torch.is_grad_enabled() else _compute(*arguments)[0]
    return output.view(*x.shape[:-1], len(weight))


def _compute(
    x: Tensor, base: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low = F.linear(x, down)
    return product(x, base, bias).addmm_(low, up.T, alpha=scale), low


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, base: Tensor, bias: Tensor, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        output, low = _compute(x, base, bias, down, up, scale)
        ctx.save_for_backward(x, base, down, up, low * scale)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, base, down, up, low = ctx.saved_tensors
        # A thin product is two to four times as fast if the rank is not its factors' last axis.
        of_low = F.linear(slope, up.T.contiguous()).mul_(ctx.scale)
        of_x = (slope @ base).addmm_(of_low, down) if ctx.needs_input_grad[0] else None
        return of_x, None, None, of_low.T @ x, (low.T @ slope).T, None
