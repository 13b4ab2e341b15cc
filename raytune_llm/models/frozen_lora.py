"""Earlier LoRAs of a chain, computed beside 16-bit weights that would round their update away."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytune_llm.config.model import TuningSettings
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.fused_lora import is_plain_lora
from raytune_llm.models.lineage import Adapter


class LinearWithLora(nn.Linear):
    down: Tensor
    up: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.down), self.up)


def only_adds(later: Adapter | TuningSettings) -> bool:
    """Whether it leaves the layers under it to run themselves. Others read or copy the weights."""
    if isinstance(later, TuningSettings):
        is_plain = later.finetuning_type == "lora" and not (later.use_dora or later.peft_config)
        starts_alone = later.init_lora_weights in ("default", "gaussian")
        return is_plain and starts_alone and not later.additional_target
    config = later.config
    is_plain = config.get("peft_type") == "LORA" and not config.get("use_dora")
    starts_alone = config.get("init_lora_weights", True) in (True, False, "gaussian")
    copied = set(config.get("modules_to_save") or ()) - {"score", "classifier"}
    return is_plain and starts_alone and not copied


@torch.no_grad()
def unload_unrounded(network: Network) -> Any:
    """As `merge_and_unload`, but a 16-bit linear layer of the decoder keeps its LoRA's factors."""
    for layer in unwrap(network).base_model.modules():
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
