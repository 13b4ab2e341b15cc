"""The weights that transformers keeps in float32 in a 16-bit model, such as DeepSeek's routers."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn


def kept_by_transformers(meta_model: Any) -> dict[str, Tensor]:
    """The parameters and buffers that a 16-bit model lists as float32, or creates so."""
    globs = set(meta_model._keep_in_fp32_modules_strict or ())
    if meta_model.config.dtype == torch.float16:
        globs |= set(meta_model._keep_in_fp32_modules or ())
    return {
        name: tensor
        for name, tensor in (*meta_model.named_parameters(), *meta_model.named_buffers())
        if tensor.is_floating_point()
        and (
            tensor.dtype == torch.float32
            or any(re.search(glob.replace("*", ".*"), name) for glob in globs)
        )
    }


def keep_in_fp32(model: nn.Module, names: Collection[str]) -> None:
    """The mark is on the module that owns a weight, so it holds when PEFT wraps or copies that."""
    for path, module in model.named_modules():
        own = module.named_parameters(path, recurse=False)
        if kept := {name.rpartition(".")[2] for name, _ in own if name in names}:
            vars(module)["kept_in_fp32"] = kept


def fp32_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that `keep_in_fp32` has marked, by their names in this model."""
    marked = {
        id(weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name in vars(module).get("kept_in_fp32", ()) and weight.is_floating_point()
    }
    return {name: weight for name, weight in model.named_parameters() if id(weight) in marked}
