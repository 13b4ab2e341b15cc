"""The peak memory of a worker and of a deployment, above that of an idle process."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raytune_llm.config.train_config import TrainConfig, zero_config
from raytune_llm.memory.shape import ModelShape
from raytune_llm.models.budgets import logit_rows, micro_batch_tokens
from raytune_llm.models.source import ModelSource

GIB = 2**30


class Device(NamedTuple):
    """What an estimate is for: this machine's device, unless the config describes another."""

    is_gpu: bool
    dtype: str
    workers: int
    capacity: float | None  # bytes for each worker; None if the device is not here

    @property
    def itemsize(self) -> int:
        """Bytes per number in the compute dtype."""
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
    capacity = min(gpus, default=None) if is_gpu else memory / workers
    return Device(
        is_gpu, dtype, workers, cluster.device_memory * GIB if cluster.device_memory else capacity
    )


def _gpu_sizes() -> list[float]:
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
        sizes = [float(mib) * 2**20 for mib in listed.stdout.split()]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return sizes if visible is None else sizes[: len(re.findall(r"[^,]+", visible))]
    return []


_BYTES_PER_QUANTIZED = {4: 0.53, 8: 1.0}  # with the scales
# Measured on a CPU: the factor that heap fragmentation adds, and the kernels' own buffers.
_CPU_SLACK = 1.4
_CPU_BUFFERS = 150 * 2**20


class Footprint(NamedTuple):
    """A worker's peak memory, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float


class Workload(NamedTuple):
    """The size of the data on one worker, in tokens."""

    longest_group: int
    step: int


def stored_bits(source: ModelSource) -> int | None:
    if source.quantization:
        return source.quantization.bits
    if not source.stored_quantization:
        return None
    stored = source.base_config.get("quantization_config") or {}
    return 8 if stored.get("bits") == 8 or stored.get("load_in_8bit") else 4


def weight_bytes(shape: ModelShape, bits: int | None, device: Device) -> float:
    saved = shape.quantizable * (device.itemsize - _BYTES_PER_QUANTIZED[bits]) if bits else 0
    return shape.weights * device.itemsize - saved


def deployment_bytes(shape: ModelShape, bits: int | None, device: Device, cached: int) -> float:
    """Its weights, one layer's activations, and the KV cache of `cached` tokens."""
    work = micro_batch_tokens(device.is_gpu) * _per_layer(shape, device, trains_base=False)
    cache = cached * shape.layers * 2 * shape.keys * device.itemsize
    has_packed_copy = cached and not (device.is_gpu or bits) and device.dtype == "bfloat16"
    return weight_bytes(shape, bits, device) * (2 if has_packed_copy else 1) + work + cache


@dataclass(frozen=True)
class WorkerEstimate:
    config: TrainConfig
    shape: ModelShape
    bits: int | None
    device: Device
    load: Workload
    other_models: float  # the bytes of the frozen models that run inside this worker

    @property
    def tokens(self) -> int:
        """The tokens in the largest micro-batch."""
        budget = micro_batch_tokens(self.device.is_gpu, self.config)
        parallel = self.config.cluster.sequence_parallel_size
        return max(min(budget, self.load.step // parallel), self.load.longest_group // parallel)

    @property
    def uses_checkpointing(self) -> bool:
        asked = self.config.forward.gradient_checkpointing
        return self.device.is_gpu if asked is None else asked

    def footprint(self) -> Footprint:
        config, device = self.config, self.device
        zero = zero_config(config)["zero_optimization"]
        trained = self.shape.trainable(config.tuning)
        shards = [device.workers if zero["stage"] >= stage else 1 for stage in range(4)]
        weights = weight_bytes(self.shape, self.bits, device)
        weights += trained * device.itemsize * config.tuning.makes_adapter
        if config.compares_log_probs and "reference" not in config.roles:
            weights += trained * device.itemsize  # as they were at the start
        # A micro-batch's gradients, and their sum over the step in fp32.
        gradients = trained * (device.itemsize / shards[2] + 4 / shards[1])
        state = trained * self._state_per_weight() / shards[1]
        if device.is_gpu:  # on a CPU there is nowhere to offload to
            weights *= _stays_on_device(zero, "offload_param")
            gradients, state = (
                _stays_on_device(zero, "offload_optimizer") * n for n in (gradients, state)
            )
        return Footprint(
            weights / shards[3] + self.other_models, gradients, state, self._activations()
        )

    def _state_per_weight(self) -> float:
        """Bytes for the fp32 master, and AdamW's two moments or what replaces them."""
        settings, shape = self.config.optimizer, self.shape
        moments = 2 if settings.optim == "adamw_8bit" else 8
        of_matrices = 4 if settings.use_muon else 0 if settings.use_galore else moments
        is_full = self.config.tuning.finetuning_type == "full"
        others = shape.vocabulary_layers * shape.vocabulary * shape.hidden / shape.weights * is_full
        return 4 + others * moments + (1 - others) * of_matrices

    def _activations(self) -> float:
        shape, device, tuning = self.shape, self.device, self.config.tuning
        # The backward pass ends at the first layer that is trained.
        is_shallow = tuning.freeze_trainable_layers > 0 and not tuning.additional_target
        layers = shape.trained_layers(tuning) if is_shallow else shape.layers
        layer = _per_layer(shape, device, trains_base=not tuning.makes_adapter)
        kept = shape.hidden * device.itemsize if self.uses_checkpointing else layer
        rows = min(logit_rows(shape.vocabulary, device.is_gpu), self.tokens)
        logits = 0 if self.config.stage == "rm" else rows * shape.vocabulary * 12
        states = self.tokens * (layers * kept + layer)
        return logits + (states if device.is_gpu else _CPU_SLACK * states + _CPU_BUFFERS)


def _per_layer(shape: ModelShape, device: Device, trains_base: bool) -> float:
    """The bytes that a token leaves in a layer for the backward pass."""
    itemsize = device.itemsize
    norms = 2 * shape.hidden * (4 + itemsize * (1 + trains_base))
    if device.is_gpu:  # its kernel takes a key and a value for each query
        attention = 4 * shape.queries * itemsize
    else:  # in fp32
        attention = 2 * (shape.queries + shape.keys) * 4 + shape.queries * itemsize
    mlp = (2 + 2 * shape.is_gated) * shape.inner * shape.active_experts * itemsize
    return norms + attention + mlp


def _stays_on_device(zero: dict[str, dict[str, str]], key: str) -> bool:
    return zero.get(key, {}).get("device", "none") == "none"
