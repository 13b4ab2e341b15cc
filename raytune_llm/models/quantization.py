"""Quantising a base model to 4 or 8 bits, with bitsandbytes."""

import logging
import sys
from functools import cache, partial, wraps
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import transformers

from raytune_llm.models.source import Quantization
from raytune_llm.process import hidden


def _import_bitsandbytes() -> None:
    """On some CPUs the import downloads a kernel and runs it, unless `kernels` seems absent.

    PEFT imports bitsandbytes for any adapter, so this has to come first.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    deferred = partial(_compile_when_called, torch.compile)
    with hidden("kernels"), mock.patch.object(torch, "compile", deferred):
        import bitsandbytes  # noqa: F401


def _compile_when_called(compiler: Any, function: Any = None, **options: Any) -> Any:
    """Just to wrap a function, torch imports its whole compiler, which takes seconds."""
    if function is None:
        return partial(_compile_when_called, compiler, **options)
    compiled = cache(partial(compiler, function, **options))
    return wraps(function)(lambda *arguments, **keys: compiled()(*arguments, **keys))


_import_bitsandbytes()


def quantization_config(
    quantization: Quantization, dtype: torch.dtype, skipped: list[str] | None = None
) -> Any:
    """`skipped` names the modules that stay as they are, in place of transformers' choice."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=quantization.bits == 4,
        load_in_8bit=quantization.bits == 8,
        bnb_4bit_quant_type=quantization.type,
        bnb_4bit_use_double_quant=quantization.double,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    model = model.dequantize(dtype)
    # transformers leaves these set, and PEFT would then refuse to merge some tuners.
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return model


def accept_any_shape(model: torch.nn.Module) -> None:
    """An 8-bit layer takes three axes at most, and latent attention gives it four."""
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt":
            layer.forward = partial(_forward_on_rows, layer.forward)


def _forward_on_rows(forward: Any, x: torch.Tensor) -> torch.Tensor:
    return forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def keep_differentiable(model: torch.nn.Module) -> None:
    """On a CPU with AVX512-BF16, a 4-bit layer repacks its weight on its first call in eval mode.

    From then on it passes no gradient back, and says nothing.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            setattr(layer, "support_avx512bf16_for_cpu", False)  # noqa: B010
