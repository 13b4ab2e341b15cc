"""What turns losses into updates. Jobs use DeepSpeed; the plain engine needs only torch."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.loading import Sharding
from raytune_llm.models.model import Model, Outputs

WEIGHT = "weight"


class Engine(Protocol):
    """It keeps trainable weights and optimiser state in fp32, whatever the arithmetic.

    Every worker makes the same calls in the same order.
    """

    optimizers: list[torch.optim.Optimizer]
    fp32_copies: Mapping[str, Tensor]  # what the model computes with in place of these weights

    def forward(self, batch: Batch) -> Outputs: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is a sum over passes and workers."""

    def step(self) -> float:
        """Update the weights, and return the gradient's norm before clipping.

        If that is not finite, nothing changes.
        """

    def release(self) -> None:
        """Drop any whole copies of sharded weights, so that the next pass reads the shards."""

    def close(self) -> None:
        """Let go of the model, for a process that goes on."""

    def loss_scale(self) -> dict[str, float]:
        """Where float16's search for one stands."""

    def restore_loss_scale(self, state: dict[str, float]) -> None: ...

    def slots(self, name: str) -> list[str]:
        """What the optimisers keep for a trainable weight."""

    def read(self, name: str, slot: str) -> Tensor:
        """A whole tensor: a trainable weight in fp32 (`WEIGHT`), or one of its slots."""

    def write(self, name: str, slot: str, value: Tensor) -> None:
        """The inverse of `read`. The model computes with a written weight after the next step."""


class Backend:
    """Makes a run's engine. This one needs only torch."""

    def sharding(self, hardware: Hardware) -> Sharding | None:
        """How to load the model, if no worker is to hold all of it."""
        return None

    def engine(self, model: Model, recipe: OptimizerFactory, hardware: Hardware) -> Engine:
        return PlainEngine(model, recipe, hardware)


class PlainEngine:
    """Whole weights and whole state, in one process. It does not scale fp16 losses."""

    def __init__(self, model: Model, recipe: OptimizerFactory, hardware: Hardware) -> None:
        self._working: Mapping[str, Tensor] = model.trainable()
        self._masters = {
            name: weight.detach().to(hardware.device, torch.float32)
            for name, weight in self._working.items()
        }
        self._model = cast(model, hardware)
        self.fp32_copies: Mapping[str, Tensor] = {}
        self._max_norm = recipe.settings.max_grad_norm or torch.inf
        self.optimizers = recipe(model, self._masters)
        self._gradients = [torch.zeros_like(master) for master in self._masters.values()]
        for master, gradient in zip(self._masters.values(), self._gradients, strict=True):
            master.grad = gradient

    def forward(self, batch: Batch) -> Outputs:
        return self._model(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for weight, total in zip(self._working.values(), self._gradients, strict=True):
            if weight.grad is not None:
                total += weight.grad
                weight.grad = None

    @torch.no_grad()
    def step(self) -> float:
        masters = list(self._masters.values())
        norm = float(torch.nn.utils.clip_grad_norm_(masters, self._max_norm))
        if math.isfinite(norm):
            for optimizer in self.optimizers:
                optimizer.step()
            torch._foreach_copy_(list(self._working.values()), masters)
        torch._foreach_zero_(self._gradients)
        return norm

    def release(self) -> None:
        pass

    def close(self) -> None:
        pass

    def loss_scale(self) -> dict[str, float]:
        return {}

    def restore_loss_scale(self, state: dict[str, float]) -> None:
        pass

    def slots(self, name: str) -> list[str]:
        return [slot for slot in self._kept(name) if slot != WEIGHT]

    def read(self, name: str, slot: str) -> Tensor:
        return self._kept(name)[slot].clone(memory_format=torch.contiguous_format)

    def write(self, name: str, slot: str, value: Tensor) -> None:
        self._kept(name)[slot].copy_(value)

    def _kept(self, name: str) -> dict[str, Tensor]:
        master = self._masters[name]
        return {WEIGHT: master} | {
            slot: getattr(value, "ortho_matrix", value)  # GaLore keeps its projection in an object
            for optimizer in self.optimizers
            for slot, value in optimizer.state.get(master, {}).items()
            if slot != "step"
        }
