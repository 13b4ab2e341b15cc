"""A linear layer's product, in the form that is fastest for its number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 128


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width = weight.shape[1]
    if not (4 <= x.numel() // width <= FEW_ROWS and x.dtype == torch.float32 and x.is_cpu):
        return F.linear(x, weight, bias)
    # With so few rows, MKL's fp32 product is up to twice as fast if the weight is its left side.
    output = (weight @ x.reshape(-1, width).T).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], -1)


class SteadyProduct:
    """The product with a weight that seldom changes, and without gradient.

    In bfloat16, oneDNN rearranges the weight at every call, which with few rows is over half of the
    work. This keeps the rearranged copy. In float32 it needs none, and for up to three rows it
    reads the weight in three fifths of MKL's time.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._packs = (
            weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        is_wide = weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._most_rows = FEW_ROWS if self._packs else 3 if is_wide else 0
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not 0 < x.numel() <= self._most_rows * x.shape[-1]:
            return product(x, self._weight, self._bias)
        if self._packs and self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, 16)
        weight = self._packed if self._packs else self._weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, self._bias, "none", [], "")

    def forget(self) -> None:
        """The weight has changed."""
        self._packed = None
