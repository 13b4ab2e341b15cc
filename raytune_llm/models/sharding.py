"""Using weights that ZeRO-3 has already spread over the workers. Others are left as they are.

Gathering is a collective: every worker must ask for the same weights in the same order.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn


def shape_of(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def is_one_unit(module: nn.Module) -> bool:
    """A LoRA on experts or on a router reads its parts' weights without calling those parts."""
    return isinstance(module, ParamWrapper)


@contextmanager
def gathered(weights: Iterable[Any]) -> Iterator[None]:
    """To read them. What is written is lost."""
    absent = [w for w in weights if hasattr(w, "ds_id") and w.ds_status.name == "NOT_AVAILABLE"]
    for weight in absent:
        weight.all_gather()
    try:
        yield
    finally:
        for weight in absent:
            weight.partition()


@contextmanager
def gathered_in_turn(model: nn.Module) -> Iterator[None]:
    """Lets a model run before it has an engine: each module gathers its weights while it runs."""
    running: list[ExitStack] = []

    def enter(module: nn.Module, *_: Any) -> None:
        running.append(ExitStack())
        running[-1].enter_context(gathered(module.parameters(recurse=is_one_unit(module))))

    def leave(*_: Any) -> None:
        running.pop().close()

    with ExitStack() as hooks:
        if any(hasattr(weight, "ds_id") for weight in model.parameters()):
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
