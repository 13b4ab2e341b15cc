"""The update rule: optimisers, weight decay, learning rates and gradient clipping.

Muon and GaLore take the hidden matrices, and AdamW takes the rest.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import peft
import torch
from peft.optimizers import create_loraplus_optimizer
from torch import Tensor
from torch.optim import Optimizer

from raytune_llm.config.model import VisionPart
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.engines.sharding import full_shape
from raytune_llm.models.adapters import unwrap
from raytune_llm.models.model import Model
from raytune_llm.models.towers import VisionParts

Named = Mapping[str, Tensor]
Groups = list[dict[str, Any]]


def _adam(settings: OptimizerSettings) -> dict[str, Any]:
    return {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}


def _adamw(groups: Groups, settings: OptimizerSettings) -> Optimizer:
    return torch.optim.AdamW(groups, fused=True, **_adam(settings))


def _adamw_8bit(groups: Groups, settings: OptimizerSettings) -> Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups, **_adam(settings))


def _muon(groups: Groups, settings: OptimizerSettings) -> Optimizer:
    # Scaled like this, it takes the same learning rate as AdamW does for the other weights.
    return torch.optim.Muon(groups, adjust_lr_fn="match_rms_adamw")


def _galore(groups: Groups, settings: OptimizerSettings) -> Optimizer:
    from galore_torch import GaLoreAdamW

    projection = {
        "rank": settings.galore_rank,
        "update_proj_gap": settings.galore_update_interval,
        "scale": settings.galore_scale,
        "proj_type": "std",
    }
    groups = [group | projection for group in groups]
    return GaLoreAdamW(groups, no_deprecation_warning=True, **_adam(settings))


_OPTIMIZERS: dict[str, Callable[[Groups, OptimizerSettings], Optimizer]] = {
    "adamw_torch": _adamw,
    "adamw_8bit": _adamw_8bit,
    "muon": _muon,
    "galore": _galore,
}


@dataclass(frozen=True)
class LisaSchedule:
    layers: int  # how many are trained at a time
    interval: int  # updates between draws
    seed: int

    def draw(self, updates: int, depth: int) -> list[int]:
        """The layers that are trained after so many updates. It has no state to checkpoint."""
        chance = random.Random(f"{self.seed} {updates // self.interval}")
        return sorted(chance.sample(range(depth), self.layers))


@dataclass(frozen=True)
class OptimizerFactory:
    """Builds a run's optimisers, once an engine has decided which tensors they update."""

    settings: OptimizerSettings
    total_updates: int = 1  # for AdaLoRA's pruning schedule
    lisa: LisaSchedule | None = None  # only an engine with whole weights can follow it

    def __call__(self, model: Model, weights: Named) -> list[Optimizer]:
        """`weights` are the model's trainable ones, or their fp32 copies, by name.

        Biases and norms get no weight decay. The learning rate is 0 until `set_learning_rate`.
        """
        settings, factors = self.settings, _lr_factors(model, self.settings)
        for_matrices = "muon" if settings.use_muon else "galore" if settings.use_galore else None
        matrices = _hidden_matrices(model)
        members: dict[tuple[str, float, float], list[Tensor]] = {}
        for name, weight in weights.items():
            kind = for_matrices if for_matrices and name in matrices else settings.optim
            decay = settings.weight_decay if len(full_shape(weight)) > 1 else 0.0
            members.setdefault((kind, decay, factors.get(name, 1.0)), []).append(weight)

        groups: dict[str, Groups] = {}
        for (kind, decay, factor), params in members.items():
            group = {"params": params, "lr": 0.0, "weight_decay": decay, "lr_factor": factor}
            groups.setdefault(kind, []).append(group)
        optimizers = [_OPTIMIZERS[kind](each, settings) for kind, each in groups.items()]
        if isinstance(tuner := model.network.base_model, peft.AdaLoraModel):
            optimizers.append(_RankPruner(tuner.rankallocator, weights, self.total_updates))
        return optimizers


def clip_and_step(optimizers: list[Optimizer], weights: list[Tensor], max_norm: float) -> float:
    """Clip the weights' gradient to a global norm of `max_norm` (0: never), and update them.

    Returns the norm before clipping. If that is not finite, the update is skipped.
    """
    norm = float(torch.nn.utils.clip_grad_norm_(weights, max_norm or torch.inf))
    if math.isfinite(norm):
        for optimizer in optimizers:
            optimizer.step()
    return norm


def set_learning_rate(optimizers: list[Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_factor"]


def updates_taken(optimizers: list[Optimizer]) -> int:
    """The optimisers' step count, which Adam's bias correction uses."""
    return max((int(state["step"]) for state in _states_with_step(optimizers)), default=0)


def set_updates_taken(
    optimizers: list[Optimizer], updates: int, weights: Iterable[Tensor] | None = None
) -> None:
    """For some of the optimisers' weights, or by default for all."""
    for state in _states_with_step(optimizers, weights):
        state["step"] = state["step"] * 0 + updates  # some keep a tensor, and some a number


def _states_with_step(
    optimizers: list[Optimizer], weights: Iterable[Tensor] | None = None
) -> list[dict[str, Any]]:
    wanted = None if weights is None else set(map(id, weights))
    states = (pair for each in optimizers for pair in each.state.items())
    return [s for w, s in states if "step" in s and (wanted is None or id(w) in wanted)]


def _hidden_matrices(model: Model) -> set[str]:
    """The trainable matrices in the layers: not embeddings, heads, or stacks of experts."""
    stacks = (m for m in unwrap(model.network).modules() if isinstance(m, torch.nn.ModuleList))
    inside = {id(weight) for stack in stacks for weight in stack.parameters()}
    trainable = model.trainable().items()
    return {n for n, w in trainable if id(w) in inside and w.ndim == 2 and min(w.shape) > 1}


def _lr_factors(model: Model, settings: OptimizerSettings) -> dict[str, float]:
    """Each weight's learning rate as a multiple of the scheduled one, where that may not be 1."""
    factors = _lora_plus_factors(model, settings)
    for name, factor in _vision_factors(model, settings).items():
        factors[name] = factor * factors.get(name, 1.0)
    return factors


def _vision_factors(model: Model, settings: OptimizerSettings) -> dict[str, float]:
    rates = {part: getattr(settings, part.rate_key) for part in VisionPart}
    if set(rates.values()) == {None}:
        return {}
    inner = unwrap(model.network)
    parts = VisionParts.of(inner)
    factors = {
        id(weight): rates[part] / settings.learning_rate
        for name, weight in inner.named_parameters()
        if (part := parts.part_of(name)) and rates[part] is not None
    }
    return {name: factors[id(w)] for name, w in model.trainable().items() if id(w) in factors}


def _lora_plus_factors(model: Model, settings: OptimizerSettings) -> dict[str, float]:
    """LoRA+'s factors on the learning rate, read from an optimiser that PEFT builds with lr=1."""
    if not (ratio := settings.loraplus_lr_ratio):
        return {}
    optimizer = create_loraplus_optimizer(
        model.network, torch.optim.SGD, lr=1.0, loraplus_lr_ratio=ratio, loraplus_lr_embedding=1.0
    )
    groups = optimizer.param_groups
    factors = {id(weight): group["lr"] for group in groups for weight in group["params"]}
    return {name: factors[id(w)] for name, w in model.trainable().items() if ".lora_" in name}


class _RankPruner(Optimizer):
    """AdaLoRA's pruning after each update. As an optimiser, its scores go into checkpoints."""

    def __init__(self, allocator: Any, weights: Named, total_updates: int) -> None:
        self._weights = {name: weight for name, weight in weights.items() if ".lora_" in name}
        super().__init__(self._weights.values(), {"lr": 0.0, "lr_factor": 0.0})
        self._allocator = allocator
        allocator.set_total_step(total_updates)
        config = allocator.peft_config
        config.tfinal = min(config.tfinal or total_updates // 5, total_updates - 1)
        config.tinit = min(config.tinit, total_updates - config.tfinal - 1)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # A step with no gradient only creates the state, or hands loaded weights to the model.
        if self.state and not any(
            w.grad is not None and w.grad.any() for w in self._weights.values()
        ):
            return
        step = updates_taken([self]) + 1 if self.state else 0
        allocator = self._allocator
        if not self.state:
            allocator.reset_ipt()
        allocator.update_and_allocate(SimpleNamespace(named_parameters=self._weights.items), step)
        for name, weight in self._weights.items():
            importance, uncertainty = allocator.exp_avg_ipt[name], allocator.exp_avg_unc[name]
            # These keys name the files of a checkpoint.
            self.state[weight] = {"step": step, "importance": importance, "doubt": uncertainty}
