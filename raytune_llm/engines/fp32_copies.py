"""Computing with float32 weights in a model whose parameters DeepSpeed casts to 16 bits.

DeepSpeed can spare parameters only under ZeRO-3 without offloading, and there only by name. So at
every stage a frozen one becomes a buffer, which it leaves alone. A trained one stays a 16-bit
parameter that takes the gradient, while the model reads a copy of its float32 master.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from raytune_llm.engines.sharding import gathered
from raytune_llm.models.hardware import fp32_weights


class Fp32Copies:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.trained: dict[str, Tensor] = {}  # whole; the engine renews them after each step
        owners = defaultdict(list)
        for module in model.modules():
            for attribute, weight in module.named_parameters(recurse=False):
                owners[id(weight)].append((module, attribute))

        readers: dict[nn.Module, dict[str, property]] = defaultdict(dict)
        for name, weight in fp32_weights(model).items():
            with gathered([weight]):
                copy = weight.detach().to(device, torch.float32, copy=True)
            for module, attribute in owners[id(weight)]:
                if weight.requires_grad:
                    self.trained[name] = copy
                    readers[module][attribute] = property(partial(_read, attribute, copy))
                else:
                    delattr(module, attribute)
                    module.register_buffer(attribute, copy)
        self._classes = [
            (module, type(module), type(type(module).__name__, (type(module),), properties))
            for module, properties in readers.items()
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the model read the copies: in forward, and in backward, which may recompute it."""
        for module, _, reading in self._classes:
            module.__class__ = reading
        try:
            yield
        finally:
            for module, own, _ in self._classes:
                module.__class__ = own


def _read(attribute: str, copy: Tensor, module: nn.Module) -> Tensor:
    """The copy's value, with the parameter's place in the graph."""
    weight = module._parameters[attribute]
    assert weight is not None
    return copy + (weight - weight.detach())
