"""The engine of every job: DeepSpeed, at any ZeRO stage."""

import copy
import logging
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.errors import UserError
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import Model, Outputs
from raytune_llm.training.engine import WEIGHT, make_optimizer, state_of

log = logging.getLogger(__name__)

# DeepSpeed would compile this on first use, for half a minute, and has no setting against it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# Its own buckets take up to 2 GB each, however few weights are trained.
_BUCKET_ELEMENTS = 50_000_000


class DeepSpeedEngine:
    def __init__(
        self, model: Model, settings: OptimizerSettings, hardware: Hardware, given: dict[str, Any]
    ) -> None:
        self._weights = model.trainable()
        self._max_norm = settings.max_grad_norm or torch.inf
        config = _complete(
            given, settings, hardware, sum(w.numel() for w in self._weights.values())
        )
        self._is_sharded = config["zero_optimization"]["stage"] > 0
        self._device = hardware.device

        # DeepSpeed rounds the model to 16 bits first, and takes its fp32 copy from that.
        exact = {name: w.data for name, w in self._weights.items() if w.dtype != hardware.dtype}
        self.optimizer = make_optimizer(self._weights.values(), settings)
        self._engine, *_ = deepspeed.initialize(
            model=model, optimizer=self.optimizer, config=config
        )
        for name, value in exact.items():
            self.write(name, WEIGHT, value)

    def forward(self, batch: Batch) -> Outputs:
        return self._engine(batch)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the workers, and the factor turns that into a sum.
        self._engine.backward(loss * dist.get_world_size())

    def step(self) -> float:
        if self._is_sharded:
            is_first = not self.optimizer.state
            self._engine.step()
            if is_first:
                _link_optimizer_state(self._engine.optimizer)
            return float(self._engine.get_global_grad_norm())
        # Stage 0 reports no norm, so the gradients are averaged and clipped before its step.
        self._engine.enable_backward_allreduce = False
        self._engine.buffered_allreduce_fallback()
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._max_norm)
        self._engine.step()
        return float(norm)

    def read(self, name: str, slot: str) -> Tensor:
        weight = self._weights[name]
        if not self._is_sharded:
            return state_of(self.optimizer, weight, slot).clone()
        if slot == WEIGHT:
            return zero.safe_get_full_fp32_param(weight)
        return zero.safe_get_full_optimizer_state(weight, slot)

    def write(self, name: str, slot: str, value: Tensor) -> None:
        weight, value = self._weights[name], value.to(self._device, torch.float32)
        if not self._is_sharded:
            state_of(self.optimizer, weight, slot).copy_(value)
        elif hasattr(weight, "ds_id"):
            _write_zero3(weight, slot, value)
        elif slot == WEIGHT:
            zero.safe_set_full_fp32_param(weight, value)
        else:
            zero.safe_set_full_optimizer_state(weight, value, slot)


def _link_optimizer_state(wrapper: Any) -> None:
    """ZeRO-1 and 2 tie weights to their state once the first parameter group has taken a step.

    The other groups have no state by then, so `safe_get_*` would never find theirs.
    """
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        wrapper._lazy_init_hp_params_optimizer_state()


def _write_zero3(weight: Tensor, slot: str, value: Tensor) -> None:
    """ZeRO-3's `safe_set_full_*` fail on a weight that the workers cannot share evenly."""
    workers = dist.get_world_size()
    padded = torch.nn.functional.pad(value.flatten(), (0, -value.numel() % workers))
    part = padded.chunk(workers)[dist.get_rank()]
    if slot == WEIGHT:
        zero.safe_set_local_fp32_param(weight, part)
    else:
        zero.safe_set_local_optimizer_state(weight, part, slot)


def _complete(
    given: dict[str, Any], settings: OptimizerSettings, hardware: Hardware, trainable: int
) -> dict[str, Any]:
    """The user's config, with our defaults under it and our own settings over it."""
    config = copy.deepcopy(given)
    sharding = config["zero_optimization"]
    if sharding["stage"] == 0 and hardware.dtype != torch.float32:
        log.warning("ZeRO-0 takes wrongly scaled steps in 16 bits, so this run uses ZeRO-1.")
        sharding["stage"] = 1
    if hardware.dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("This device cannot train in float16. Use bfloat16 or float32.")
    bucket = min(trainable + 1024, _BUCKET_ELEMENTS)
    sharding.setdefault("reduce_bucket_size", bucket)
    sharding.setdefault("allgather_bucket_size", _BUCKET_ELEMENTS)
    sharding.setdefault("overlap_comm", hardware.is_gpu and sharding["stage"] == 2)
    if hardware.dtype == torch.bfloat16:
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    config.setdefault("bf16", {})["enabled"] = hardware.dtype == torch.bfloat16
    config.setdefault("fp16", {})["enabled"] = hardware.dtype == torch.float16
    return config | {
        # A step has as many passes as it needs, and ends when we call `step`.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.max_grad_norm if sharding["stage"] else 0.0,
        # Its CPU optimiser needs a compiler and half a minute; torch's fused AdamW needs neither.
        "zero_force_ds_cpu_optimizer": False,
    }
