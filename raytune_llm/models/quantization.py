"""Holding a base model in 4 or 8 bits, with bitsandbytes."""

import logging
import sys
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from raytune_llm.models.source import Quantization


def _import_bitsandbytes() -> None:
    """On some CPUs the import downloads a kernel and runs it, unless `kernels` seems absent.

    PEFT imports bitsandbytes for any adapter, so this has to come first.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


_import_bitsandbytes()


def quantization_config(quantization: Quantization, dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=quantization.bits == 4,
        load_in_8bit=quantization.bits == 8,
        bnb_4bit_quant_type=quantization.type,
        bnb_4bit_use_double_quant=quantization.double,
        bnb_4bit_compute_dtype=dtype,
    )


def keep_differentiable(model: torch.nn.Module) -> None:
    """On a CPU with AVX512-BF16, a 4-bit layer repacks its weight in its first evaluation pass.

    From then on it passes no gradient back, and says nothing.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            setattr(layer, "support_avx512bf16_for_cpu", False)  # noqa: B010
