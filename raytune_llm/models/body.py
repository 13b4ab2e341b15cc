"""A model's body: all that comes before its output layer.

In most models that is the decoder. Some do more between the two, as BERT does with a dense layer
and a norm, and MiniCPM with a scale. Those run whole, with a recorder for their output layer.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from raytune_llm.models.parts import decoder_of


def body_of(model: Any) -> Callable[..., Any]:
    """It takes a decoder's arguments, and its `last_hidden_state` is the output layer's input."""
    decoder, layer = decoder_of(model), model.get_output_embeddings()
    if layer is None or hasattr(model, "score"):
        return decoder
    path = next(name for name, each in model.named_modules() if each is layer)
    whole = partial(_run_whole, model, path, model.config.get_text_config().vocab_size)
    if "head_reads_decoder" not in vars(model):  # later, its attention may need a layout
        model.head_reads_decoder = _are_equal(decoder, whole, model.device)
    return decoder if model.head_reads_decoder else whole


@torch.no_grad()
def _are_equal(decoder: Any, whole: Callable[..., Any], device: torch.device) -> bool:
    inputs = {"input_ids": torch.tensor([[3, 4, 5]], device=device), "use_cache": False}
    expected = whole(**inputs).last_hidden_state
    try:
        found = decoder(**inputs).last_hidden_state
    except (TypeError, AttributeError, ValueError):  # it does not run without its model
        return False
    return torch.equal(found.to(expected), expected)


class _Recorder(nn.Module):
    """Keeps the output layer's input, and gives logits for one token in place of all."""

    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self._width = width
        vars(self)["weight"] = layer.weight  # some models read its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_zeros(len(hidden), 1, self._width)


def _run_whole(model: Any, path: str, width: int, **inputs: Any) -> Any:
    """Another thread may be running the model, so the recorder goes into a shallow copy."""
    recorder = _Recorder(model.get_submodule(path), width)
    output = type(model).forward(with_module(model, path, recorder), **inputs)
    router_logits = getattr(output, "router_logits", None)
    return SimpleNamespace(last_hidden_state=recorder.hidden, router_logits=router_logits)


def with_module(parent: nn.Module, path: str, module: nn.Module) -> nn.Module:
    """A shallow copy of `parent` that has `module` at that path."""
    name, _, rest = path.partition(".")
    child = with_module(parent.get_submodule(name), rest, module) if rest else module
    changed = copy.copy(parent)
    vars(changed).pop("forward", None)  # a hook's, which is bound to the original
    changed._modules = parent._modules | {name: child}
    return changed
