"""Two replacements for PEFT's LoRA layer: a fused one for speed, and an unmerged one for accuracy.

Fused: PEFT writes the adapter's output out, scales it and adds it, and autograd adds the two
gradients of the input. Here each small matmul accumulates straight into the large one's result.

Unmerged: adding an earlier LoRA of a chain to 16-bit weights would round most of its update away,
so its factors stay beside them, frozen.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from raytune_llm.config.model import TuningSettings
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import DIRECT, WeightAccess
from raytune_llm.models.expert_lora import fuse_expert_lora, is_expert_lora, keep_beside
from raytune_llm.models.kernels import linear, thin_linear
from raytune_llm.models.lineage import Adapter
from raytune_llm.models.parts import decoder_path, is_within, tower_paths


def fuse_lora(network: Any, access: WeightAccess = DIRECT) -> None:
    """Fuse each plain LoRA layer. Quantised layers and variants such as DoRA keep PEFT's code."""
    fuse_expert_lora(network)
    if not access.is_direct:  # a fused layer reads its submodules' weights without calling them
        return
    for layer in network.modules():
        if is_plain_lora(layer):
            layer.forward = _FusedForward(layer)


def is_plain_lora(layer: Any, bases: tuple[type, ...] = (nn.Linear,)) -> bool:
    is_linear = type(layer) is lora.Linear and type(layer.base_layer) in bases
    return is_linear and not (layer.lora_variant or any(layer.lora_bias.values()))


class LoraWeights(NamedTuple):
    base: Tensor
    bias: Tensor | None
    down: Tensor
    up: Tensor
    scale: float


class _FusedForward:
    def __init__(self, layer: Any) -> None:
        self._layer, self._unfused = layer, layer.forward
        (self._name,) = layer.active_adapters
        self._parts = layer.base_layer, layer.lora_A[self._name], layer.lora_B[self._name]

    def weights(self, dtype: torch.dtype) -> LoraWeights | None:
        """None while the layer needs PEFT's code for an input of this dtype."""
        layer, (base, down, up) = self._layer, self._parts
        found = LoraWeights(
            base.weight, base.bias, down.weight, up.weight, layer.scaling[self._name]
        )
        needs_peft = (
            layer.merged
            or layer.disable_adapters
            or (layer.training and isinstance(layer.lora_dropout[self._name], nn.Dropout))
            or not dtype == found.base.dtype == found.down.dtype
            or any(each is not None and each.requires_grad for each in (found.base, found.bias))
        )
        return None if needs_peft else found

    def __call__(self, x: Tensor) -> Tensor:
        if (weights := self.weights(x.dtype)) is None:
            return self._unfused(x)
        rows = x.reshape(-1, x.shape[-1])
        if torch.is_grad_enabled():
            output = _FusedLora.apply(rows, *weights)
        else:
            output, _ = lora_forward(rows, weights)
        return output.view(*x.shape[:-1], len(weights.base))


def fused_weights(layer: nn.Module, dtype: torch.dtype) -> LoraWeights | None:
    """The weights of a fused LoRA layer, if computing with them is the same as calling it."""
    is_hooked = layer._forward_hooks or layer._forward_pre_hooks
    forward = layer.forward
    return forward.weights(dtype) if isinstance(forward, _FusedForward) and not is_hooked else None


def lora_forward(x: Tensor, weights: LoraWeights) -> tuple[Tensor, Tensor]:
    """The layer's output, and its input at the LoRA's rank."""
    low = thin_linear(x, weights.down)
    return linear(x, weights.base, weights.bias).addmm_(low, weights.up.T, alpha=weights.scale), low


def lora_backward(
    grad_output: Tensor, kept: Sequence[Tensor], scale: float, needs_input_grad: bool = True
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of the input, of `low` and of `up`. `kept` is `low`, `base`, `down`, `up`."""
    low, base, down, up = kept
    # A thin matmul is two to four times as fast if the rank is not its factors' last axis.
    grad_low = thin_linear(grad_output, up.T.contiguous()).mul_(scale)
    grad_x = (grad_output @ base).addmm_(grad_low, down) if needs_input_grad else None
    return grad_x, grad_low, ((low * scale).T @ grad_output).T


class _FusedLora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Any) -> Tensor:
        given = LoraWeights(*weights)
        output, low = lora_forward(x, given)
        ctx.save_for_backward(x, low, given.base, given.down, given.up)
        ctx.scale = given.scale
        return output.detach()  # if it stayed a view, the model could not add to it in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors
        needs_input_grad = ctx.needs_input_grad[0]
        grad_x, grad_low, grad_up = lora_backward(grad_output, kept, ctx.scale, needs_input_grad)
        return grad_x, None, None, grad_low.T @ x, grad_up, None


class LinearWithLora(nn.Linear):
    """A linear layer with a frozen LoRA, whose factors are buffers."""

    down: Tensor
    up: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.down), self.up)


def only_adds(later: Adapter | TuningSettings) -> bool:
    """Whether an adapter only adds to its base layers' outputs, and so works on `LinearWithLora`.

    Other adapters read or copy the base's weights, and would miss the unmerged update.
    """
    if isinstance(later, TuningSettings):
        is_plain = later.finetuning_type == "lora" and not (later.use_dora or later.peft_config)
        ignores_base = later.init_lora_weights in ("default", "gaussian")
        return is_plain and ignores_base and not later.additional_target
    config = later.config
    is_plain = config.get("peft_type") == "LORA" and not config.get("use_dora")
    ignores_base = config.get("init_lora_weights", True) in (True, False, "gaussian")
    copied = set(config.get("modules_to_save") or ()) - {"score", "classifier"}
    return is_plain and ignores_base and not copied


@torch.no_grad()
def unload_without_rounding(network: Network) -> Any:
    """As `merge_and_unload`, but 16-bit linear maps below the head keep their LoRA's factors."""
    model = unwrap(network)
    below_head = [decoder_path(model), *tower_paths(model)]
    for layer in (each for name, each in model.named_modules() if is_within(name, below_head)):
        if is_expert_lora(layer) and layer.get_param().dtype != torch.float32:
            keep_beside(layer)
            layer.lora_B["default"].weight.zero_()
        base = getattr(layer, "base_layer", None)
        is_plain = is_plain_lora(layer, (nn.Linear, LinearWithLora))
        if base is None or not is_plain or base.weight.dtype == torch.float32:
            continue
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        factors = {"down": (down, 0), "up": (up * layer.scaling["default"], 1)}
        for name, (factor, rank_axis) in factors.items():
            earlier = [getattr(base, name)] if isinstance(base, LinearWithLora) else []
            joined = torch.cat([*earlier, factor.to(base.weight)], rank_axis)
            base.register_buffer(name, joined, persistent=False)
        base.__class__ = LinearWithLora
        up.zero_()  # so the merge adds nothing here
    return network.merge_and_unload()
