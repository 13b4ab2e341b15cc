"""The device that an estimate is for: this machine's, unless the config describes another."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from raytune_llm.config.train_config import TrainConfig

GIB = 2**30


class Device(NamedTuple):
    is_gpu: bool
    dtype: str
    workers: int
    room: float | None  # bytes for each worker; None if the device is not here

    @property
    def width(self) -> int:
        """The bytes of a number."""
        return 4 if self.dtype == "float32" else 2


def find_device(config: TrainConfig) -> Device:
    cluster, gpus = config.cluster, _gpu_sizes()
    is_gpu = bool(cluster.resources_per_worker.get("GPU", len(gpus)))
    workers = (cluster.worker_range or [max(len(gpus) * is_gpu, cluster.sequence_parallel_size)])[0]
    dtype: str = config.model.torch_dtype
    if dtype == "auto":
        flags = re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text())
        dtype = "bfloat16" if is_gpu or flags else "float32"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = min(gpus, default=None) if is_gpu else memory / workers
    return Device(
        is_gpu, dtype, workers, cluster.device_memory * GIB if cluster.device_memory else room
    )


def _gpu_sizes() -> list[float]:
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
        sizes = [float(mib) * 2**20 for mib in listed.stdout.split()]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return sizes if visible is None else sizes[: len(re.findall(r"[^,]+", visible))]
    return []
