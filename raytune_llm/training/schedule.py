"""The learning rate as a function of the step, so that resuming needs no state."""

import math
from collections.abc import Callable

import torch
import transformers

from raytune_llm.config.optimizer import OptimizerSettings


def rate_schedule(settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1."""
    peak = settings.learning_rate
    if not (peak and total_steps):
        return lambda step: 0.0
    warmup = settings.warmup_steps
    name = settings.lr_scheduler_type
    scheduler = transformers.get_scheduler(
        "constant_with_warmup" if name == "constant" else name,  # `constant` ignores the warm-up
        torch.optim.SGD([torch.zeros(1)], lr=peak),
        num_warmup_steps=math.ceil(warmup * total_steps) if warmup < 1 else int(warmup),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=dict(settings.lr_scheduler_kwargs),
    )
    return lambda step: peak * scheduler.lr_lambdas[0](step - 1)
