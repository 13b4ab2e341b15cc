"""The DeepSpeed engines, which Ray jobs use, for ZeRO stages 0 to 3."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor

from raytune_llm.engines.base import WEIGHT, Backend, Engine, Part, PlainEngine
from raytune_llm.engines.fp32_copies import Fp32Copies
from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.engines.sharding import (
    Zero3WeightAccess,
    expose_input,
    full_shape,
    is_leaf_module,
    is_sharded,
    local_shard,
)
from raytune_llm.errors import UserError
from raytune_llm.models.base import WeightAccess
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.model import Model, Outputs

log = logging.getLogger(__name__)

# DeepSpeed would compile this on first use, for half a minute, and has no setting against it.
# It reads the table for nothing else, and would take over a second to fill it.
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}

# DeepSpeed's default buckets take up to 2 GB each, however few weights are trained.
_BUCKET_ELEMENTS = 50_000_000
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# A step has as many micro-batches as it needs, and ends when we call `step`.
_MANUAL_ACCUMULATION = {
    "managed_gradient_accumulation": False,
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
}


@dataclass(frozen=True)
class DeepSpeed(Backend):
    """Makes the engine for the configured ZeRO stage."""

    given: dict[str, Any]  # the user's part of DeepSpeed's config

    def weight_access(self, hardware: Hardware) -> WeightAccess:
        if self.given["zero_optimization"]["stage"] < 3:
            return WeightAccess()
        return Zero3WeightAccess(_complete(self.given, hardware))

    def engine(self, model: Model, optimizer: OptimizerFactory, hardware: Hardware) -> Engine:
        if self.given["zero_optimization"]["stage"] == 0 and hardware.dtype != torch.float16:
            return _ReplicatedEngine(model, optimizer, hardware, self.given)
        return _ShardedEngine(model, optimizer, hardware, self.given)


class _ReplicatedEngine(PlainEngine):
    """ZeRO-0. DeepSpeed only averages the gradients: its own 16-bit steps are wrongly scaled."""

    def __init__(
        self, model: Model, optimizer: OptimizerFactory, hardware: Hardware, given: dict[str, Any]
    ) -> None:
        super().__init__(model, optimizer, hardware)
        self._engine, *_ = deepspeed.initialize(model=model, config=given | _MANUAL_ACCUMULATION)

    def backward(self, loss: Tensor) -> None:
        super().backward(_summed_over_workers(loss))

    def step(self, grad_scale: float = 1.0) -> float:
        if dist.get_world_size() > 1:
            self._engine.buffered_allreduce_fallback([*self._gradients.values()], _BUCKET_ELEMENTS)
        return super().step(grad_scale)


class _ShardedEngine(Engine):
    """ZeRO-1, 2 and 3. DeepSpeed holds the master weights, and clips as `clip_and_step` does."""

    is_replicated = False

    def __init__(
        self, model: Model, optimizer: OptimizerFactory, hardware: Hardware, given: dict[str, Any]
    ) -> None:
        self._weights: dict[str, Any] = model.trainable()
        config = _complete(given, hardware)
        config["gradient_clipping"] = optimizer.settings.max_grad_norm
        trainable = sum(full_shape(weight).numel() for weight in self._weights.values())
        bucket = min(trainable + 1024, _BUCKET_ELEMENTS)
        config["zero_optimization"].setdefault("reduce_bucket_size", bucket)

        # DeepSpeed makes its masters from the 16-bit weights, so the exact ones are written later.
        wide: dict[str, Any] = {n: w for n, w in self._weights.items() if w.dtype != hardware.dtype}
        exact = {name: w.data for name, w in wide.items() if not is_sharded(w)}
        exact_shards = {w: w.ds_tensor.data for w in wide.values() if is_sharded(w)}
        self._copies = Fp32Copies(model, hardware.device)
        # DeepSpeed rounds nothing if the base is sharded already.
        for name, weight in cast(model, hardware).named_parameters():
            if name in self._copies.trained:
                weight.data = weight.data.to(hardware.dtype)
            if (part := getattr(weight, "ds_tensor", None)) is not None:
                part.data = part.data.to(hardware.dtype)
        if config["zero_optimization"]["stage"] == 3:
            for module in filter(is_leaf_module, model.modules()):
                zero.set_z3_leaf_module(module, True)
        (adamw,) = self.optimizers = optimizer(model, self._weights)
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)
        if config["zero_optimization"]["stage"] == 3:
            # Only now, since DeepSpeed makes leaves of some families' blocks of experts too.
            for module in filter(zero.z3_leaf_module, model.modules()):
                module.register_forward_pre_hook(expose_input, with_kwargs=True, prepend=True)
        for name, value in exact.items():
            if held := self._part(name, WEIGHT).elements:
                with self.editing_part(name, WEIGHT) as master:
                    master.copy_(value.flatten()[held.start : held.stop])
        for weight, part in exact_shards.items():
            zero.safe_set_local_fp32_param(weight, part)

    def forward(self, batch: Batch) -> Outputs:
        with self._copies.in_use():
            return self._engine(batch)

    def backward(self, loss: Tensor) -> None:
        with self._copies.in_use():
            self._engine.backward(_summed_over_workers(loss))

    def step(self, grad_scale: float = 1.0) -> float:
        is_first = not self.optimizers[0].state
        with self._scaling_gradient(grad_scale):
            self._engine.step()
        for name, held in self._copies.trained.items():
            held.copy_(self.master_weight(name))
        if self._engine.optimizer.overflow:
            return torch.inf
        if is_first:
            _link_optimizer_state(self._engine.optimizer)
        return float(self._engine.get_global_grad_norm()) * grad_scale

    @contextmanager
    def _scaling_gradient(self, scale: float) -> Iterator[None]:
        """Make a step act as if its gradient had been multiplied by `scale` before clipping.

        Each stage keeps the accumulated gradient in private buffers of its own. But clipping
        `scale * g` at `limit` equals clipping `g` at `limit / scale` and scaling afterwards, when
        DeepSpeed hands the fp32 gradient to the torch optimiser, one group or sub-group a call.
        """
        if scale == 1:
            yield
            return

        def multiply(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        weight.grad.mul_(scale)

        wrapper = self._engine.optimizer
        limit = wrapper.clip_grad
        wrapper.clip_grad = limit / scale
        try:
            with self.optimizers[0].register_step_pre_hook(multiply):
                yield
        finally:
            wrapper.clip_grad = limit

    def whole_weight(self, name: str) -> Tensor:
        used = self._copies.trained.get(name, self._weights[name])
        if not is_sharded(used):
            return used.detach()
        # Each worker rounds its own part, which halves what is sent and held.
        part = zero.safe_get_local_fp32_param(used).detach().to(used.dtype)
        joined = part.new_empty(len(part) * dist.get_world_size())
        dist.all_gather_into_tensor(joined, part)
        return joined[: full_shape(used).numel()].view(full_shape(used))

    def _local_weights(self) -> list[Tensor]:
        if self._engine.zero_optimization_partition_weights():
            # ZeRO-3 keeps small weights gathered, and would go on computing with those copies.
            self._engine.optimizer.empty_partition_cache()
        return [*map(local_shard, self._weights.values()), *self._copies.trained.values()]

    def close(self) -> None:
        if dist.get_world_size() == 1:  # a group of several ends with its run
            self._engine.destroy()

    def clear_optimizer_state(self) -> None:
        for slot in self.slots():  # in place, since DeepSpeed keeps views of it
            for name in (name for name, part in self.parts(slot).items() if part.elements):
                with self.editing_part(name, slot) as values:
                    values.zero_()

    def loss_scale(self) -> dict[str, float]:
        scaler = self._scaler()
        return {name: getattr(scaler, name) for name in _SCALER_STATE} if scaler else {}

    def restore_loss_scale(self, state: dict[str, float]) -> None:
        if scaler := self._scaler():
            vars(scaler).update(state)

    def _scaler(self) -> Any:
        scaler = getattr(self._engine.optimizer, "loss_scaler", None)  # bfloat16's has none
        return scaler if scaler and scaler.dynamic else None

    def _slots_of(self, name: str) -> list[str]:
        return ["exp_avg", "exp_avg_sq"]

    def master_weight(self, name: str) -> Tensor:
        return zero.safe_get_full_fp32_param(self._weights[name]).detach()

    def read_part(self, name: str, slot: str) -> Tensor:
        return self._padded_part(name, slot)[: len(self._part(name, slot).elements)]

    @contextmanager
    def editing_part(self, name: str, slot: str) -> Iterator[Tensor]:
        weight, values = self._weights[name], self._padded_part(name, slot)
        yield values[: len(self._part(name, slot).elements)]
        if is_sharded(weight) and slot == WEIGHT:  # ZeRO-3 gives a copy of what it has offloaded
            zero.safe_set_local_fp32_param(weight, values)
        elif is_sharded(weight):
            zero.safe_set_local_optimizer_state(weight, values, slot)

    def _part(self, name: str, slot: str) -> Part:
        """ZeRO-3 cuts each weight into equal parts. ZeRO-1 and 2 cut a whole parameter group."""
        weight, start, length = self._weights[name], 0, 0
        if is_sharded(weight):
            length = weight.ds_tensor.ds_numel
            start = length * dist.get_rank()
        elif fragment := weight._hp_mapping:  # no public function gives their local parts
            start, length = fragment.lp_fragment_address.start, fragment.lp_fragment_address.numel
        total = full_shape(weight).numel()
        return Part(range(start, min(start + length, total)), total, torch.float32)

    def _padded_part(self, name: str, slot: str) -> Tensor:
        weight = self._weights[name]
        if not is_sharded(weight):
            return weight._hp_mapping.get_hp_fragment(None if slot == WEIGHT else slot).detach()
        if slot == WEIGHT:
            return zero.safe_get_local_fp32_param(weight).detach()
        return zero.safe_get_local_optimizer_state(weight, slot).detach()


def _summed_over_workers(loss: Tensor) -> Tensor:
    """DeepSpeed averages over the workers, and the factor turns that into a sum."""
    return loss * dist.get_world_size()


def _link_optimizer_state(wrapper: Any) -> None:
    """ZeRO-1 and 2 tie weights to their state once the first parameter group has taken a step.

    The other groups have no state by then, so `safe_get_*` would never find theirs.
    """
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        wrapper._lazy_init_hp_params_optimizer_state()


def _complete(given: dict[str, Any], hardware: Hardware) -> dict[str, Any]:
    """The user's config, with our defaults under it and our own settings over it."""
    config = copy.deepcopy(given)
    sharding = config["zero_optimization"]
    if sharding["stage"] == 0:
        log.warning("ZeRO-0 cannot scale a float16 loss, so this run uses ZeRO-1.")
        sharding["stage"] = 1
    if hardware.dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("This device cannot train in float16. Use bfloat16 or float32.")
    sharding.setdefault("allgather_bucket_size", _BUCKET_ELEMENTS)
    if sharding["stage"] == 3:  # its step copies this much of the gradient at once, by default 4 GB
        sharding.setdefault("sub_group_size", _BUCKET_ELEMENTS)
    if sharding["stage"] == 3 and not hardware.is_gpu:
        # It would gather a billion weights ahead of their use, which hides waits only on a GPU.
        sharding.setdefault("stage3_max_live_parameters", _BUCKET_ELEMENTS)
        sharding.setdefault("stage3_max_reuse_distance", _BUCKET_ELEMENTS)
    sharding.setdefault("overlap_comm", hardware.is_gpu and sharding["stage"] == 2)
    config.setdefault("data_types", {})["keep_in_fp32_modules"] = []  # `Fp32Copies` sees to them
    if hardware.dtype == torch.bfloat16:
        config["data_types"].setdefault("grad_accum_dtype", "fp32")
    # This timer would wait for the GPU before every micro-batch.
    config.setdefault("timers", {}).setdefault("throughput", {"enabled": False})
    config.setdefault("bf16", {})["enabled"] = hardware.dtype == torch.bfloat16
    config.setdefault("fp16", {})["enabled"] = hardware.dtype == torch.float16
    # DeepSpeed's CPU Adam needs a compiler and half a minute; torch's fused AdamW does not.
    return config | _MANUAL_ACCUMULATION | {"zero_force_ds_cpu_optimizer": False}
