"""Continuous batching: in each step the scheduler picks a pass, the model runs it, and each
sequence that has caught up gets one more token."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import UserError, first_line
from raytune_llm.generation.model_runner import ModelInput, ModelRunner
from raytune_llm.generation.protocol import PromptLogProb, Request, Sample
from raytune_llm.generation.sampling import SamplingState, rank, sample_tokens
from raytune_llm.generation.scheduler import Piece, Scheduler, Sequence
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import Weights

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 * 2**30
_MOST_FAILURES = 3  # in a row; after some errors a GPU fails every pass


@dataclass
class _Entry:
    draft: SamplingState
    sequence: Sequence
    ranks: list[PromptLogProb] = field(default_factory=list)  # of the prompt's tokens, so far

    @property
    def is_new(self) -> bool:
        return len(self.sequence.tokens) == len(self.draft.request.prompt)

    def work(self, piece: Piece) -> ModelInput:
        rows = int(piece.is_last)
        if self.is_new and self.draft.request.prompt_log_probs is not None:
            rows = max(piece.stop - max(piece.start, len(self.ranks)), 0)
        return ModelInput(piece, self.draft.request.adapter, rows, len(self.draft.request.prompt))


class BatchingEngine:
    def __init__(
        self,
        network: Network,
        settings: SamplerSettings,
        positions: int | None,
        at_least: int = 0,
        gpus: float = 1,
    ) -> None:
        """Unless the settings size it, the cache holds `at_least` tokens. `gpus` is our share."""
        self._network = network
        self.runner = ModelRunner(network, settings.cuda_graphs)
        model = self.runner.model
        is_gpu = model.device.type == "cuda"
        budget = _left_on(model.device, min(gpus, 1)) / 2 if is_gpu else _CPU_CACHE_BYTES
        affordable = int(budget // self.runner.allocate(1))
        useful = settings.sequences(is_gpu) * (at_least or positions or 2**15)
        capacity = settings.kv_cache_tokens or max(min(affordable, useful), at_least, 2)
        try:
            self.runner.allocate(capacity)
        except RuntimeError as error:
            raise UserError(
                f"A KV cache of {capacity:,} tokens does not fit ({first_line(error)}). "
                "Lower `kv_cache_tokens`."
            ) from None
        self.limit = min(positions or capacity, capacity)
        self.vocabulary = model.config.get_text_config().vocab_size
        self.scheduler = Scheduler(capacity, settings.sequences(is_gpu), settings.chunk(is_gpu))
        self._entries: dict[int, _Entry] = {}
        self._searches: dict[int, Request] = {}
        self._failures = 0

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._searches)

    def add(self, key: int, request: Request, turn: int) -> None:
        if request.adapter:  # here, so that one that cannot be had fails only its own request
            self.runner.adapters.load(request.adapter)
        if request.num_beams > 1:
            self._searches[key] = request
            return
        sequence = Sequence(
            key,
            list(request.prompt),
            scope=request.adapter.id if request.adapter else "",
            is_flat=self.runner.runs_flat(request),
            reuses=request.prompt_log_probs is None,
            turn=turn,
        )
        self._entries[key] = _Entry(SamplingState(request, sequence.tokens), sequence)
        self.scheduler.add(sequence)

    def remove(self, key: int) -> None:
        self._searches.pop(key, None)
        if entry := self._entries.pop(key, None):
            self.scheduler.remove(entry.sequence)

    def step(self) -> dict[int, Sample]:
        pieces, searches = self.scheduler.next_pass(), list(self._searches)[:1]
        self.runner.keep_only(piece.sequence.key for piece in pieces)
        try:
            found = self._run(pieces) | {k: self.runner.search(self._searches[k]) for k in searches}
        except Exception as error:  # such as running out of memory; those that wait may still fit
            self.scheduler.abandon()
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                raise
            log.exception("A forward pass failed.")
            failure = Sample.failed(RuntimeError(f"The model failed: {first_line(error)}"))
            return dict.fromkeys([*searches, *(piece.sequence.key for piece in pieces)], failure)
        self._failures = 0
        return found

    @torch.no_grad()
    def load(self, buckets: Iterable[Weights]) -> None:
        parameters, changed = dict(self._network.named_parameters()), []
        for name, weight in (each for bucket in buckets for each in bucket.items()):
            parameters[name].copy_(weight)
            changed.append(name)
        self.runner.take_changes(changed)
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
        samples = sample_tokens(rows, [entry.draft for entry in ready.values()])
        for entry, sample in zip(ready.values(), samples, strict=True):
            if entry.is_new:
                sample.prompt_log_probs, sample.cached_tokens = (
                    entry.ranks,
                    entry.sequence.cached_tokens,
                )
            entry.sequence.tokens += sample.ids
        return dict(zip(ready, samples, strict=True))

    def _rank_prompt(self, piece: Piece, logits: Tensor) -> None:
        if count := len(logits) - piece.is_last:
            entry = self._entries[piece.sequence.key]
            ids = entry.sequence.tokens[len(entry.ranks) + 1 :][:count]
            rivals, rows = entry.draft.request.prompt_log_probs or 0, 256
            for at in range(0, count, rows):
                entry.ranks += rank(logits[:count][at : at + rows], ids[at : at + rows], rivals)


def _left_on(device: torch.device, share: float) -> float:
    """The bytes of our share of a GPU that the weights have left."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * share - torch.cuda.memory_reserved(device))
