"""The model that a student learns from."""

import copy
from collections.abc import Sequence
from typing import Protocol

import torch

from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.head import OutputHead
from raytune_llm.models.inference import LocalReference, Reference
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.source import ModelSource


class Teacher(Reference, Protocol):
    """In gkd its readings have `states`."""

    def head(self, device: torch.device) -> OutputHead:
        """What makes logits of those."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]: ...


class LocalTeacher(LocalReference):
    def __init__(
        self, source: ModelSource, config: OnlineConfig, hardware: Hardware, longest: int
    ) -> None:
        network, is_gkd = load_frozen(source, hardware), isinstance(config, GkdConfig)
        super().__init__(network, hardware, config.rollout.temperature, states=is_gkd)
        if isinstance(config, GkdConfig) and config.gkd.seq_kd:
            engine = BatchingEngine(
                network, config.sampler, source.positions, longest, hardware.gpus
            )
            self._sampler = LocalSampler(engine, source.tokenizer.load().backend_tokenizer)

    def head(self, device: torch.device) -> OutputHead:
        head = self._model.head
        return head if head.weight.device == device else copy.deepcopy(head).to(device)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self._sampler.sample(requests)
