"""The engine interface, and the plain torch engine. Ray jobs use DeepSpeed's, in `zero.py`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, NewType

import torch
from torch import Tensor

from raytune_llm.engines.lisa import LayerRotation
from raytune_llm.engines.optimizers import (
    OptimizerFactory,
    clip_and_step,
    set_updates_taken,
)
from raytune_llm.engines.sharding import full_shape, gathered, local_shard
from raytune_llm.models.base import WeightAccess
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.model import Model, Outputs

WEIGHT = "weight"  # the slot of the fp32 master weights

Snapshot = NewType("Snapshot", list[Tensor])  # only the engine that made it can read it


class Part(NamedTuple):
    """What one worker holds of a tensor."""

    elements: range  # of the flattened tensor; it may be empty
    total: int  # how many the whole tensor has
    dtype: torch.dtype


class Engine(ABC):
    """Runs a model, accumulates its gradient and updates its weights.

    Master weights and optimiser state are in fp32, whatever dtype the model computes in. A *slot*
    is one kind of tensor that is kept for each trainable weight: `WEIGHT`, `exp_avg` and so on.

    Any method may be a collective, so every worker makes the same calls in the same order.
    """

    optimizers: list[torch.optim.Optimizer]
    is_replicated: bool  # whether every worker holds every slot whole
    _weights: Mapping[str, Tensor]  # the model's trainable parameters, by name

    @abstractmethod
    def forward(self, batch: Batch) -> Outputs: ...

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is a sum over micro-batches and workers."""

    @abstractmethod
    def step(self, grad_scale: float = 1.0) -> float:
        """Multiply the gradient by `grad_scale` (> 0), clip it, and update the weights.

        Returns the scaled gradient's norm before clipping. If that is not finite, the update is
        skipped. Either way the gradient is reset.
        """

    def close(self) -> None:  # noqa: B027 (most engines have nothing to free)
        """Free the model, in a process that goes on to another run."""

    # The weights that the model computes with.

    def whole_weights(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Each trainable weight whose name starts with `prefix`, in its compute dtype. Read only.

        They are gathered one by one, so even a worker that wants none must exhaust the iterator.
        """
        return ((n, self.whole_weight(n)) for n in self._weights if n.startswith(prefix))

    def whole_weight(self, name: str) -> Tensor:
        return self._weights[name].detach()

    def whole_frozen(self, tensor: Tensor) -> Tensor:
        """One of the model's frozen parameters, or a buffer. Read only."""
        with gathered([tensor]):
            return tensor.detach()

    def whole_shape(self, weight: Tensor) -> torch.Size:
        """Of any of the model's parameters."""
        return full_shape(weight)

    def snapshot(self) -> Snapshot:
        """A copy of this worker's part of the trainable weights, for `swapped`."""
        return Snapshot([weight.detach().clone() for weight in self._local_weights()])

    @contextmanager
    def swapped(self, snapshot: Snapshot) -> Iterator[None]:
        """Run the model with a snapshot's weights, for forward passes without gradient."""

        def swap() -> None:
            for weight, other in zip(self._local_weights(), snapshot, strict=True):
                weight.data, other.data = other.data, weight.data

        swap()
        try:
            yield
        finally:
            swap()

    def zero_weights(self) -> None:
        """Clear NaNs from the model, so that a step can run and hand it loaded master weights."""
        for weight in self._local_weights():
            weight.data.zero_()

    def holders_of(self, weight: Tensor) -> list[Tensor]:
        """The tensors that may hold a weight's values on this worker: itself, and its partition."""
        return [weight, local_shard(weight)]

    # What a checkpoint holds. Of these, only `master_weight` is a collective.

    def shapes(self) -> dict[str, torch.Size]:
        """The whole shape of each trainable weight."""
        return {name: full_shape(weight) for name, weight in self._weights.items()}

    def slots(self) -> list[str]:
        """The slots of the optimisers' state. They exist after the first step."""
        return sorted({slot for name in self._weights for slot in self._slots_of(name)})

    @abstractmethod
    def master_weight(self, name: str) -> Tensor:
        """A trainable weight in fp32, whole. Read only."""

    def parts(self, slot: str) -> dict[str, Part]:
        """This worker's part of the slot, for each weight that has it."""
        names = (name for name in self._weights if slot == WEIGHT or slot in self._slots_of(name))
        return {name: self._part(name, slot) for name in names}

    @abstractmethod
    def read_part(self, name: str, slot: str) -> Tensor:
        """The values of a part that is not empty, flat. Read only."""

    @abstractmethod
    def editing_part(self, name: str, slot: str) -> AbstractContextManager[Tensor]:
        """Those values, to change in place. The model gets changed weights in the next `step`."""

    def set_updates_taken(self, updates: int) -> None:
        """Go on as if from that many updates. Call it after a step at learning rate 0."""
        set_updates_taken(self.optimizers, updates)

    @abstractmethod
    def clear_optimizer_state(self) -> None:
        """Forget what the updates so far have left there. Take a step before reading it again."""

    def loss_scale(self) -> dict[str, float]:
        """The state of float16's dynamic loss scaling. Empty if there is none."""
        return {}

    def restore_loss_scale(self, state: dict[str, float]) -> None:  # noqa: B027
        """The inverse of `loss_scale`."""

    def _local_weights(self) -> list[Tensor]:
        """The tensors on this worker that hold the trainable weights of the next forward pass."""
        return list(self._weights.values())

    @abstractmethod
    def _slots_of(self, name: str) -> list[str]: ...

    @abstractmethod
    def _part(self, name: str, slot: str) -> Part: ...


class Backend:
    """Makes a run's engine. This one makes a `PlainEngine`."""

    def weight_access(self, hardware: Hardware) -> WeightAccess:
        """The hook with which to load a model for this backend's engine."""
        return WeightAccess()

    def engine(self, model: Model, optimizer: OptimizerFactory, hardware: Hardware) -> Engine:
        return PlainEngine(model, optimizer, hardware)


class PlainEngine(Engine):
    """Whole weights and whole optimiser state in one process, with no loss scaling for fp16."""

    is_replicated = True

    def __init__(self, model: Model, optimizer: OptimizerFactory, hardware: Hardware) -> None:
        self._weights = model.trainable()
        self._lisa = LayerRotation(optimizer.lisa, model) if optimizer.lisa else None
        resting = self._lisa.names if self._lisa else set()
        self._masters = {
            name: weight.detach().to("cpu" if name in resting else hardware.device, torch.float32)
            for name, weight in self._weights.items()
        }
        self._model = cast(model, hardware)
        self._max_norm = optimizer.settings.max_grad_norm
        self.optimizers = optimizer(model, self._masters)
        for name in self._masters.keys() - resting:
            self._masters[name].grad = torch.zeros_like(self._masters[name])
        if self._lisa:
            self._lisa.go_to(0, self._masters, self.optimizers)

    @property
    def _gradients(self) -> dict[str, Tensor]:
        """The step's sums in fp32, for the weights that it trains: all, except under LISA."""
        return {name: each.grad for name, each in self._masters.items() if each.grad is not None}

    def forward(self, batch: Batch) -> Outputs:
        return self._model(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for name, total in self._gradients.items():
            if (weight := self._weights[name]).grad is not None:
                total += weight.grad
                weight.grad = None

    @torch.no_grad()
    def step(self, grad_scale: float = 1.0) -> float:
        names, gradients = list(self._gradients), list(self._gradients.values())
        masters = [self._masters[name] for name in names]
        if grad_scale != 1:
            torch._foreach_mul_(gradients, grad_scale)
        norm = clip_and_step(self.optimizers, masters, self._max_norm)
        if math.isfinite(norm):
            torch._foreach_copy_([self._weights[name] for name in names], masters)
        torch._foreach_zero_(gradients)
        del gradients  # or those of the layers that LISA puts to rest would outlive their turn
        if self._lisa and math.isfinite(norm):
            self._lisa.advance(self._masters, self.optimizers)
        return norm

    def set_updates_taken(self, updates: int) -> None:
        super().set_updates_taken(updates)
        if self._lisa:
            self._lisa.go_to(updates, self._masters, self.optimizers)

    def clear_optimizer_state(self) -> None:
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def _slots_of(self, name: str) -> list[str]:
        return [slot for slot in self._state(name) if slot != WEIGHT]

    def master_weight(self, name: str) -> Tensor:
        return self._masters[name].detach()

    def read_part(self, name: str, slot: str) -> Tensor:
        return self._state(name)[slot].detach().flatten()

    @contextmanager
    def editing_part(self, name: str, slot: str) -> Iterator[Tensor]:
        tensor = self._state(name)[slot].detach()
        dense = tensor.contiguous()
        yield dense.view(-1)
        if dense is not tensor:
            tensor.copy_(dense)

    def _part(self, name: str, slot: str) -> Part:
        tensor = self._state(name)[slot]
        return Part(range(tensor.numel()), tensor.numel(), tensor.dtype)

    def _state(self, name: str) -> dict[str, Tensor]:
        master = self._masters[name]
        return {WEIGHT: master} | {
            slot: getattr(value, "ortho_matrix", value)  # GaLore keeps its projection in an object
            for optimizer in self.optimizers
            for slot, value in optimizer.state.get(master, {}).items()
            if slot != "step"
        }
