"""The reference model: the policy as the run found it."""

from collections.abc import Sequence
from typing import Protocol

from raytune_llm.data.groups import Group
from raytune_llm.models.adapters import Network
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import CompletionOutputs, infer
from raytune_llm.models.model import LanguageModel


class Reference(Protocol):
    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        """The log-probs of each group's completions."""


class LocalReference:
    def __init__(
        self, network: Network, hardware: Hardware, temperature: float, states: bool = False
    ) -> None:
        self._model = LanguageModel(network, temperature=temperature, states=states)
        self._hardware = hardware

    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        return infer(self._model, groups, self._hardware)
