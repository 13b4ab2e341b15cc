"""The learning rate, and what is due, as functions of the step: resuming needs no state."""

import math
from collections.abc import Callable

import torch
import transformers

from raytune_llm.config.optimizer import OptimizerSettings


def in_steps(amount: float, total_steps: int) -> int:
    """Below 1, it is a share of all steps."""
    return math.ceil(amount * total_steps) if amount < 1 else int(amount)


def is_due(strategy: str, interval: float, step: int, total_steps: int, ends_epoch: bool) -> bool:
    if strategy == "steps":
        return step % in_steps(interval, total_steps) == 0
    return strategy == "epoch" and ends_epoch


def rate_schedule(settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1."""
    peak = settings.learning_rate
    if not (peak and total_steps):
        return lambda step: 0.0
    name = settings.lr_scheduler_type
    scheduler = transformers.get_scheduler(
        "constant_with_warmup" if name == "constant" else name,  # `constant` ignores the warm-up
        torch.optim.SGD([torch.zeros(1)], lr=peak),
        num_warmup_steps=in_steps(settings.warmup_steps, total_steps),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=dict(settings.lr_scheduler_kwargs),
    )
    return lambda step: peak * scheduler.lr_lambdas[0](step - 1)
