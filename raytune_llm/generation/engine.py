"""Continuous batching: in each step the scheduler picks a pass, the model runs it, and each
sequence that has caught up gets one more token."""

import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import first_line
from raytune_llm.generation.choice import Draft, choose, rank
from raytune_llm.generation.protocol import Ranked, Request, Sample
from raytune_llm.generation.runner import Runner, Work
from raytune_llm.generation.scheduler import Piece, Scheduler, Sequence
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import Weights

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    draft: Draft
    sequence: Sequence
    ranks: list[Ranked] = field(default_factory=list)  # of the prompt's tokens, so far

    @property
    def is_new(self) -> bool:
        return len(self.sequence.tokens) == len(self.draft.request.prompt)

    def work(self, piece: Piece) -> Work:
        rows = int(piece.is_last)
        if self.is_new and self.draft.request.prompt_log_probs is not None:
            rows = max(piece.stop - max(piece.start, len(self.ranks)), 0)
        return Work(piece, self.draft.request.adapter, rows)


class BatchingEngine:
    def __init__(
        self, network: Network, settings: SamplerSettings, positions: int | None, at_least: int = 0
    ) -> None:
        """Unless the settings size it, the cache holds `at_least` tokens."""
        self._network = network
        self.runner = Runner(network)
        model = self.runner.model
        is_gpu = model.device.type == "cuda"
        capacity = settings.cache_tokens(is_gpu, self.runner.bytes_per_token(), positions, at_least)
        self.runner.set_capacity(capacity)
        self.limit = min(positions or capacity, capacity)
        self.vocabulary = model.config.get_text_config().vocab_size
        self.scheduler = Scheduler(capacity, settings.sequences(is_gpu), settings.chunk(is_gpu))
        self._entries: dict[int, _Entry] = {}
        self._searched: dict[int, Sample] = {}

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add(self, key: int, request: Request) -> None:
        if request.adapter:  # here, so that one that cannot be had fails only its own request
            self.runner.adapters.load(request.adapter)
        if request.num_beams > 1:
            self._searched[key] = self.runner.search(request)
            return
        sequence = Sequence(
            key,
            list(request.prompt),
            scope=request.adapter.id if request.adapter else "",
            is_flat=self.runner.runs_flat(request),
            reuses=request.prompt_log_probs is None,
        )
        self._entries[key] = _Entry(Draft(request, sequence.tokens), sequence)
        self.scheduler.add(sequence)

    def remove(self, key: int) -> None:
        self._searched.pop(key, None)
        if entry := self._entries.pop(key, None):
            self.scheduler.remove(entry.sequence)
            self.runner.forget(key)

    def step(self) -> dict[int, Sample]:
        searched, self._searched = self._searched, {}
        pieces = self.scheduler.next_pass()
        for sequence in self.scheduler.waiting:
            self.runner.forget(sequence.key)
        try:
            return searched | self._run(pieces)
        except Exception as error:  # such as running out of memory; those that wait may still fit
            log.exception("A forward pass failed.")
            self.scheduler.abandon()
            failure = RuntimeError(f"The model failed: {first_line(error)}")
            return searched | {piece.sequence.key: Sample.failed(failure) for piece in pieces}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        parameters = dict(self._network.named_parameters())
        for name, weight in weights.items():
            parameters[name].copy_(weight)
        self.scheduler.pool.forget()

    @torch.inference_mode()
    def _run(self, pieces: list[Piece]) -> dict[int, Sample]:
        logits = self.runner.run([self._entries[p.sequence.key].work(p) for p in pieces])
        for piece in pieces:
            self._rank_prompt(piece, logits[piece.sequence.key])
        ready = {p.sequence.key: self._entries[p.sequence.key] for p in pieces if p.is_last}
        if not ready:
            return {}
        rows = torch.stack([logits[key][-1] for key in ready])
        samples = choose(rows, [entry.draft for entry in ready.values()])
        for entry, sample in zip(ready.values(), samples, strict=True):
            if entry.is_new:
                sample.prompt_ranks, sample.reused = entry.ranks, entry.sequence.reused
            entry.sequence.tokens += sample.ids
        return dict(zip(ready, samples, strict=True))

    def _rank_prompt(self, piece: Piece, logits: Tensor) -> None:
        if count := len(logits) - piece.is_last:
            entry = self._entries[piece.sequence.key]
            ids = entry.sequence.tokens[len(entry.ranks) + 1 :][:count]
            entry.ranks += rank(logits[:count], ids, entry.draft.request.prompt_log_probs or 0)
