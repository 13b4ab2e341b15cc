"""Other ways to compute the same model. One that cannot apply says so, and changes nothing."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from raytune_llm.config.model import ModelSettings
from raytune_llm.models.hardware import Hardware

log = logging.getLogger(__name__)

_FLASH = {"fa2": ("flash_attn", "flash_attention_2"), "fa3": ("flash_attn_3", "flash_attention_3")}


def can_use(key: str, package: str, install: str, hardware: Hardware) -> bool:
    if not hardware.is_gpu:
        log.warning("`%s` has no effect, because it needs a GPU.", key)
    elif find_spec(package) is None:
        log.warning("`%s` has no effect without its package. Run: pip install %s", key, install)
    else:
        return True
    return False


def insist_on_rows(model: Any, reason: str) -> None:
    """The trunk then leaves the model's attention as it is, and gives it padded rows."""
    model.reason_for_rows = reason


def choose_kernels(model: Any, settings: ModelSettings, hardware: Hardware) -> None:
    if settings.upcast_layernorm:
        for module in model.modules():
            if "Norm" in type(module).__name__ and not any(module.children()):
                module.forward = partial(_in_float32, module, module.forward)
    if settings.flash_attn == "disabled":
        model.set_attn_implementation("eager")
        insist_on_rows(model, "`flash_attn` is disabled")
    elif settings.flash_attn in _FLASH and (not hardware.is_gpu or hardware.dtype == torch.float32):
        log.warning("`flash_attn` has no effect, because it needs a GPU and a 16-bit dtype.")


def use_flash_for_sampling(
    model: Any, settings: ModelSettings, hardware: Hardware, is_flat: bool
) -> None:
    if settings.flash_attn in _FLASH and hardware.is_gpu and hardware.dtype != torch.float32:
        package, name = _FLASH[settings.flash_attn]
        if is_flat:
            log.warning("`flash_attn` has no effect: this model runs on torch's fused attention.")
        elif can_use("flash_attn", package, package.replace("_", "-"), hardware):
            model.set_attn_implementation(name)


def use_liger(model: Any, settings: ModelSettings, hardware: Hardware) -> None:
    """Its kernels run only on a GPU, so this comes after the checks that run on the CPU."""
    if not can_use("enable_liger_kernel", "liger_kernel", "'raytune-llm[liger]'", hardware):
        return
    from liger_kernel.transformers import monkey_patch

    if (kind := model.config.model_type) not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        log.warning("`enable_liger_kernel` has no effect, because Liger does not know %s.", kind)
        return
    norms = not settings.upcast_layernorm
    # Our own head computes the loss.
    monkey_patch._apply_liger_kernel_to_instance(
        model,
        cross_entropy=False,
        fused_linear_cross_entropy=False,
        rms_norm=norms,
        layer_norm=norms,
    )


def _in_float32(norm: nn.Module, forward: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    """The stored weights keep the model's dtype, which DeepSpeed needs. Copies shadow them."""
    wide = {name: weight.float() for name, weight in norm.named_parameters()}
    vars(norm).update(wide)
    try:
        return forward(x.float(), *rest).to(x.dtype)
    finally:
        for name in wide:
            del vars(norm)[name]
