"""Where a model runs, and in which arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytune_llm.config.model import DtypeName
from raytune_llm.models.passes import tokens_per_pass


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    gpus: float = 1  # how much of the visible GPUs is ours; a frozen model is spread over several

    @classmethod
    def detect(cls, dtype: DtypeName = "auto", *, gpu: bool | None = None) -> "Hardware":
        if gpu is None:
            gpu = torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        if dtype == "auto":
            dtype = "bfloat16" if _has_bfloat16(device) else "float32"
        return cls(device, getattr(torch, dtype))

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def tokens_per_pass(self) -> int:
        return tokens_per_pass(self.is_gpu)


def to_device(
    values: Sequence[Any] | Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Send values from the host. A plain copy would wait for all the work that a GPU has queued."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # torch does not reuse this memory until the copy is done
    return tensor.to(device, non_blocking=True)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
