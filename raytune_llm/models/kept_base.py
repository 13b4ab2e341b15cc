"""A base model that one run after another trains an adapter on, and that none of them changes."""

import copy
from typing import Any

import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.models.base import load_base
from raytune_llm.models.source import ModelSource


def leaves_base_alone(source: ModelSource, tuning: TuningSettings) -> bool:
    """A merge, a stored embedding and some ways to start a LoRA write to the base's weights."""
    is_plain = tuning.init_lora_weights in ("default", "gaussian") and not tuning.peft_config
    return tuning.makes_adapter and is_plain and not (source.adapters or tuning.add_tokens)


class KeptBase:
    def __init__(self) -> None:
        self._arguments: tuple[Any, ...] | None = None
        self._model: Any = None

    def load(
        self, source: ModelSource, labels: int | None, dtype: Any, device: torch.device
    ) -> Any:
        """New modules around the same weights."""
        if self._arguments != (arguments := (source, labels, dtype, device)):
            self.forget()
            self._model, self._arguments = load_base(*arguments), arguments
        weights = self._model.base_model.parameters()  # a classifier's head is trained
        return copy.deepcopy(self._model, {id(weight): weight for weight in weights})

    def forget(self) -> None:
        self._arguments = self._model = None
