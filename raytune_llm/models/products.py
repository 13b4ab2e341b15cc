"""A linear layer's product, in the form that is fastest for its number of rows."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# With so few rows, MKL's fp32 product is up to twice as fast if the weight is its left side.
_FEW_ROWS = range(4, 129)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width = weight.shape[1]
    if x.numel() // width not in _FEW_ROWS or x.dtype != torch.float32 or not x.is_cpu:
        return F.linear(x, weight, bias)
    output = (weight @ x.reshape(-1, width).T).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)


def use_product(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.forward = partial(product, weight=layer.weight, bias=layer.bias)  # type: ignore
