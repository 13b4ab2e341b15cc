"""What turns losses into updates. Jobs use DeepSpeed; the plain engine needs only torch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import cast
from raytune_llm.models.model import Model, Outputs

WEIGHT = "weight"


class Engine(Protocol):
    """It keeps trainable weights and optimiser state in fp32, whatever the arithmetic.

    Every worker makes the same calls in the same order.
    """

    optimizer: torch.optim.Optimizer

    def forward(self, batch: Batch) -> Outputs: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is a sum over passes and workers."""

    def step(self) -> float:
        """Update the weights, and return the gradient's norm before clipping."""

    def read(self, name: str, slot: str) -> Tensor:
        """A whole fp32 tensor: a trainable weight (`WEIGHT`), or a slot of its optimiser state."""

    def write(self, name: str, slot: str, value: Tensor) -> None:
        """The inverse of `read`. The model computes with a written weight after the next step."""


EngineFactory = Callable[[Model, OptimizerSettings, Hardware], Engine]


def make_optimizer(weights: Iterable[Tensor], settings: OptimizerSettings) -> torch.optim.Optimizer:
    """The loop sets the learning rate before each step."""
    by_decay: dict[float, list[Tensor]] = {}
    for weight in weights:
        by_decay.setdefault(settings.weight_decay if weight.ndim > 1 else 0.0, []).append(weight)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    return torch.optim.AdamW(groups, lr=0.0, fused=True)


def state_of(optimizer: torch.optim.Optimizer, weight: Tensor, slot: str) -> Tensor:
    return weight.data if slot == WEIGHT else optimizer.state[weight][slot]


class PlainEngine:
    """One process, for tests and benchmarks of the core. It does not scale fp16 losses."""

    def __init__(self, model: Model, settings: OptimizerSettings, hardware: Hardware) -> None:
        self._working: Mapping[str, Tensor] = model.trainable()
        self._masters = {
            name: weight.detach().to(hardware.device, torch.float32, copy=True)
            for name, weight in self._working.items()
        }
        self._model = cast(model, hardware)
        self._max_norm = settings.max_grad_norm or torch.inf
        self.optimizer = make_optimizer(self._masters.values(), settings)
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)

    def forward(self, batch: Batch) -> Outputs:
        return self._model(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for name, weight in self._working.items():
            total = self._masters[name].grad
            if weight.grad is not None and total is not None:
                total += weight.grad
                weight.grad = None

    @torch.no_grad()
    def step(self) -> float:
        masters = list(self._masters.values())
        norm = torch.nn.utils.clip_grad_norm_(masters, self._max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        torch._foreach_copy_(list(self._working.values()), masters)
        return float(norm)

    def read(self, name: str, slot: str) -> Tensor:
        return state_of(self.optimizer, self._masters[name], slot).clone()

    def write(self, name: str, slot: str, value: Tensor) -> None:
        state_of(self.optimizer, self._masters[name], slot).copy_(value)
