"""Our continuous-batching engine.

In each step the scheduler picks chunks, the model runner computes them in one forward pass, and
each sequence whose tokens are all computed samples one more.
"""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raytune_llm.config.sampling import SamplerSettings, SleepLevel
from raytune_llm.data.images.tokens import ImageToken, images_in, vocabulary_ids
from raytune_llm.errors import UserError, first_line
from raytune_llm.generation.cache_sizes import (
    CPU_BUDGET,
    Allowance,
    CacheSizes,
    GpuRoom,
    size_caches,
    size_on_gpus,
)
from raytune_llm.generation.grammar import GrammarCompiler
from raytune_llm.generation.model_runner import ModelInput, ModelRunner
from raytune_llm.generation.protocol import PromptLogProb, Request, Sample
from raytune_llm.generation.sampling import SamplingState, sample_tokens, score_prompt
from raytune_llm.generation.scheduler import Chunk, Scheduler, Sequence
from raytune_llm.generation.state_manager import StateManager
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import Weights
from raytune_llm.models.offload import Offloader, release_cached_memory
from raytune_llm.models.spread import bytes_by_device

log = logging.getLogger(__name__)

WHOLE_GPU = Allowance()
_MAX_FAILURES = 3  # in a row; after some CUDA errors every later step fails
_IDLE_SECONDS = 0.005  # that a step waits for a grammar, if it has nothing else to do


@dataclass
class _RequestState:
    sampling: SamplingState
    sequence: Sequence
    prompt_log_probs: list[PromptLogProb] = field(default_factory=list)  # so far

    @property
    def is_prefill(self) -> bool:
        return len(self.sequence.tokens) == len(self.sampling.request.prompt)

    @property
    def next_scored(self) -> int:
        return self.sampling.request.first_scored + len(self.prompt_log_probs)

    def model_input(self, chunk: Chunk) -> ModelInput:
        request, rows = self.sampling.request, int(chunk.is_last)
        if self.is_prefill and request.prompt_log_probs is not None:
            rows = max(chunk.stop - max(chunk.start, self.next_scored - 1), 0)
        return ModelInput(chunk, request.adapter, rows, len(request.prompt))


class BatchingEngine:
    def __init__(
        self,
        network: Network,
        settings: SamplerSettings,
        positions: int | None,
        min_length: int = 0,
        allowance: Allowance = WHOLE_GPU,
        load_tokenizer: Callable[[], Any] | None = None,
    ) -> None:
        """Unless set, the KV cache holds at least `min_length` tokens.

        An engine that takes turns on a GPU starts without one, and is sized whenever it wakes.
        Only a request with a grammar needs the tokenizer.
        """
        self._network, self._settings, self._allowance = network, settings, allowance
        self._positions, self._min_length = positions, min_length
        self.runner = ModelRunner(network, settings.cuda_graphs)
        self.vocab_size = self.runner.model.config.get_text_config().vocab_size
        self._offloader = Offloader()
        self._changed: list[str] = []  # weights that the runner has yet to be told of
        if allowance.takes_turns:
            self._schedule_for(CacheSizes(settings.kv_cache_tokens or min_length or 1, 0, 1))
        else:
            self.wake()
        self._requests: dict[int, _RequestState] = {}
        self._beam_searches: dict[int, Request] = {}
        self._grammars = load_tokenizer and GrammarCompiler(load_tokenizer, self.vocab_size)
        self._compiling: dict[int, tuple[_RequestState, Future[Any]]] = {}
        self._failures = 0

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._beam_searches) + len(self._compiling)

    def check_health(self) -> None:
        """It can fail only in a step."""

    def prepare_image(self, token: ImageToken) -> None:
        self.runner.prepare_image(token)

    def prepare_grammars(self) -> None:
        """Indexes the vocabulary now. That holds the GIL, and would pause other requests later."""
        if self._grammars:
            wait([self._grammars.compile('start: "."')])

    def add(self, key: int, request: Request, priority: int, owner: int = 0) -> None:
        if request.adapter:  # load it here, so that a bad adapter fails only its own request
            self.runner.adapters.load(request.adapter)
        if images := images_in(request.prompt):
            self.runner.require_images(request)
        if request.grammar and (request.num_beams > 1 or not self._grammars):
            raise UserError("A constraint needs a tokenizer, and cannot be used with `num_beams`.")
        if request.num_beams > 1:
            self._beam_searches[key] = request
            return
        sequence = Sequence(
            key,
            list(request.prompt),
            scope=request.adapter.id if request.adapter else "",
            is_packed=self.runner.can_pack(request),
            max_cached=None if request.prompt_log_probs is None else request.first_scored - 1,
            priority=priority,
            owner=owner,
            images=images,
            splits_images=self.runner.splits_images,
        )
        entry = _RequestState(SamplingState(request, sequence.tokens), sequence)
        if request.grammar and self._grammars:
            self._compiling[key] = entry, self._grammars.compile(request.grammar)
        else:
            self._enqueue(entry)

    def remove(self, key: int) -> None:
        self._beam_searches.pop(key, None)
        self._compiling.pop(key, None)
        if entry := self._requests.pop(key, None):
            self.scheduler.remove(entry.sequence)

    def step(self) -> dict[int, Sample]:
        return self._enqueue_compiled() or self._step_batch()

    def _enqueue(self, entry: _RequestState) -> None:
        self._requests[entry.sequence.key] = entry
        self.scheduler.add(entry.sequence)

    def _enqueue_compiled(self) -> dict[int, Sample]:
        """Schedules the requests whose grammars are ready. Returns the failures."""
        if not (self._compiling and self._grammars):
            return {}
        if not (self._requests or self._beam_searches):
            wait({future for _, future in self._compiling.values()}, _IDLE_SECONDS, FIRST_COMPLETED)
        failed = {}
        for key in [key for key, (_, future) in self._compiling.items() if future.done()]:
            entry, future = self._compiling.pop(key)
            if error := future.exception():
                is_users = isinstance(error, UserError)
                failed[key] = Sample.failed((UserError if is_users else RuntimeError)(str(error)))
            else:
                stop_ids = entry.sampling.request.stop_ids
                entry.sampling.matcher = self._grammars.start(future.result(), stop_ids)
                self._enqueue(entry)
        return failed

    def _step_batch(self) -> dict[int, Sample]:
        chunks, searches = self.scheduler.schedule(), list(self._beam_searches)[:1]
        self.runner.serial.keep_only(chunk.sequence.key for chunk in chunks)
        try:
            samples = self._run(chunks) | {
                k: self.runner.beam_search(self._beam_searches[k]) for k in searches
            }
        except Exception as error:  # such as out of memory; the waiting requests may still fit
            self.scheduler.invalidate()
            self._failures += 1
            if self._failures >= _MAX_FAILURES:
                raise
            log.exception("A forward pass failed.")
            failure = Sample.failed(RuntimeError(f"The model failed: {first_line(error)}"))
            return dict.fromkeys([*searches, *(chunk.sequence.key for chunk in chunks)], failure)
        self._failures = 0
        return samples

    @torch.no_grad()
    def load(self, buckets: Iterable[Weights]) -> None:
        parameters = dict(self._network.named_parameters())
        for name, weight in (each for bucket in buckets for each in bucket.items()):
            self._offloader.write(parameters[name], weight)
            self._changed.append(name)
        if not self._offloader.is_offloaded:
            self._refresh_weights()
        self.scheduler.reset_prefix_cache()

    def sleep(self, level: SleepLevel) -> None:
        """`DISCARD` is `OFFLOAD` here: `load` writes to the host's copy, which so stays current."""
        self.runner.release()
        if level.frees_weights:
            self._offloader.offload_frozen(self._network)
        release_cached_memory()

    def wake(self) -> None:
        self._offloader.restore()
        self._refresh_weights()
        sizes = self._size_caches()
        try:
            self.runner.allocate(sizes.tokens, sizes.states)
        except RuntimeError as error:
            self.runner.release()
            raise UserError(sizes.describe_failure(first_line(error))) from None
        self._schedule_for(sizes)

    @property
    def _is_gpu(self) -> bool:
        return self.runner.model.device.type == "cuda"

    def _size_caches(self) -> CacheSizes:
        runner, rooms = self.runner, []
        demand = runner.bytes_per_token, runner.bytes_per_state, self._positions, self._min_length
        if not self._is_gpu:
            return size_caches(self._settings, False, CPU_BUDGET, *demand)
        release_cached_memory()
        weights = bytes_by_device([*self._network.parameters(), *self._network.buffers()])
        for device, part in runner.cache_parts.items():
            free, total = torch.cuda.mem_get_info(device)
            rooms.append(GpuRoom(total, free, weights[device], part))
        return size_on_gpus(self._settings, rooms, self._allowance, *demand)

    def _schedule_for(self, sizes: CacheSizes) -> None:
        self.limit = min(self._positions or sizes.tokens, sizes.tokens)
        states = StateManager(sizes.states, self.runner.carries_states) if sizes.states else None
        chunk = self._settings.chunk(self._is_gpu)
        self.scheduler = Scheduler(sizes.tokens, sizes.sequences, chunk, states)

    @torch.no_grad()
    def _refresh_weights(self) -> None:
        if self._changed:
            self.runner.refresh_weights(self._changed)
            self._changed = []

    @torch.inference_mode()
    def _run(self, chunks: list[Chunk]) -> dict[int, Sample]:
        logits = self.runner.run([self._requests[c.sequence.key].model_input(c) for c in chunks])
        for chunk in chunks:
            self._score_prompt(chunk, logits[chunk.sequence.key])
        ready = {c.sequence.key: self._requests[c.sequence.key] for c in chunks if c.is_last}
        if not ready:
            return {}
        rows = torch.stack([logits[key][-1] for key in ready])
        samples = sample_tokens(rows, [entry.sampling for entry in ready.values()])
        for entry, sample in zip(ready.values(), samples, strict=True):
            if entry.is_prefill:
                sample.prompt_log_probs = entry.prompt_log_probs
                sample.cached_tokens = entry.sequence.cached_tokens
            entry.sequence.tokens += sample.ids
        return dict(zip(ready, samples, strict=True))

    def _score_prompt(self, chunk: Chunk, logits: Tensor) -> None:
        if count := len(logits) - chunk.is_last:
            entry = self._requests[chunk.sequence.key]
            ids = vocabulary_ids(entry.sequence.tokens)[entry.next_scored :][:count]
            top_n, rows = entry.sampling.request.prompt_log_probs or 0, 256
            for at in range(0, count, rows):
                entry.prompt_log_probs += score_prompt(
                    logits[:count][at : at + rows], ids[at : at + rows], top_n
                )
