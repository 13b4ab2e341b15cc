"""The in-process sampler. Any thread or task may ask it, and all that do share one batch."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import UserError, first_line
from raytune_llm.generation.detokenizer import Detokenizer
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.protocol import (
    INITIAL_VERSION,
    Engine,
    Request,
    Sample,
    join_deltas,
    raise_errors,
)
from raytune_llm.generation.vllm_engine import VllmEngine
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.kernels import use_flash_for_sampling
from raytune_llm.models.loading import load_frozen, load_trainable
from raytune_llm.models.model import Weights
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)


Deliver = Callable[[tuple[int, Sample]], object]


class TooLong(UserError):
    """A prompt that leaves no room for an answer."""


class _Live(NamedTuple):
    place: int  # among the requests of its call
    answer: Detokenizer
    deliver: Deliver


class LocalSampler:
    """Everything that touches the engine is a task for one thread, so nothing needs a lock."""

    is_shared = False

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.engine = engine
        self.version = INITIAL_VERSION
        self.fetch: Callable[[int], Iterable[Weights]] | None = None  # another version
        self.failure: Exception | None = None  # after which the engine is not to be trusted
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = frozenset(id for id, token in added.items() if token.special)
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._keys = count()
        self._calls = 0
        self._live: dict[int, _Live] = {}
        self._is_stepping = False

    @property
    def unfinished(self) -> int:
        return len(self._live)

    def publish(self, buckets: Iterable[Weights]) -> int:
        """The buckets are drawn on the caller's thread, since a worker gathers them as they go."""
        self._thread.submit(self._finish_all).result()
        self.engine.load(buckets)
        self.version += 1
        return self.version

    def sample(self, requests: Sequence[Request], version: int = INITIAL_VERSION) -> list[Sample]:
        return raise_errors(list(join_deltas(self.stream(requests, version)).values()))

    def stream(
        self, requests: Sequence[Request], version: int = INITIAL_VERSION
    ) -> Generator[tuple[int, Sample], None, None]:
        """Pieces, each with its request's index. Closing the iterator ends the work."""
        pieces: SimpleQueue[tuple[int, Sample]] = SimpleQueue()
        cancel, left = self._submit(requests, version, pieces.put), len(requests)
        try:
            while left:
                index, piece = pieces.get()
                left -= bool(piece.finish)
                yield index, piece
        finally:
            cancel()

    async def stream_async(
        self,
        requests: Sequence[Request],
        version: int = INITIAL_VERSION,
        pause: Callable[[], float] = lambda: 0.0,
    ) -> AsyncGenerator[dict[int, Sample], None]:
        """As `stream`, with pieces joined: `pause()` seconds apart, or sooner if an answer ends."""
        pieces: asyncio.Queue[tuple[int, Sample]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(piece: tuple[int, Sample]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        cancel, left = self._submit(requests, version, deliver), len(requests)
        held: list[tuple[int, Sample]] = []
        due = 0.0
        try:
            while left:
                held += [await pieces.get(), *(pieces.get_nowait() for _ in range(pieces.qsize()))]
                if held[-1][1].finish or loop.time() >= due:
                    left -= sum(bool(piece.finish) for _, piece in held)
                    yield join_deltas(held)
                    held, due = [], loop.time() + pause()
        finally:
            cancel()

    def _submit(
        self, requests: Sequence[Request], version: int, deliver: Deliver
    ) -> Callable[[], None]:
        keyed = {next(self._keys): request for request in requests}
        self._thread.submit(self._add, keyed, version, deliver)

        def cancel() -> None:
            with suppress(RuntimeError):  # the interpreter is closing
                self._thread.submit(self._remove, *keyed)

        return cancel

    def _add(self, keyed: dict[int, Request], version: int, deliver: Deliver) -> None:
        # Later calls may pass the later requests of this one, so a large call holds no one up.
        self._calls += 1
        for index, (key, given) in enumerate(keyed.items()):
            try:
                self._catch_up(version)
                request = _within_limits(given, self.engine.limit, self.engine.vocabulary)
                self.engine.add(key, request, self._calls + index)
            except Exception as error:  # it fails this request, and no other
                deliver((index, Sample.failed(error)))
            else:
                answer = Detokenizer(request, self._tokenizer, self._special)
                self._live[key] = _Live(index, answer, deliver)
        if not self._is_stepping:
            self._keep_stepping()

    def _remove(self, *keys: int) -> None:
        for key in keys:
            if self._live.pop(key, None):
                self.engine.remove(key)

    def _keep_stepping(self) -> None:
        """A step at a time, so that the tasks that came meanwhile get their turn."""
        if self._is_stepping:
            self._step()
        self._is_stepping = bool(self._live)
        if self._is_stepping:
            with suppress(RuntimeError):  # the interpreter is closing
                self._thread.submit(self._keep_stepping)

    def _step(self) -> None:
        try:
            stepped = self.engine.step() if self._live else {}
            pieces = {key: self._live[key].answer.take(new) for key, new in stepped.items()}
        except Exception as error:  # no one may be left waiting
            log.exception("The sampler failed.")
            self.failure = RuntimeError(f"The sampler failed: {first_line(error)}")
            pieces = {key: Sample.failed(self.failure) for key in self._live}
        for key, piece in pieces.items():
            index, _, deliver = self._live[key]
            deliver((index, piece))
            if piece.finish:
                self._remove(key)

    def _catch_up(self, version: int) -> None:
        if version == self.version:
            return
        if self.fetch is None:
            raise RuntimeError(f"Asked for weights {version}, and holding {self.version}.")
        self._finish_all()
        self.version = -1  # if a bucket cannot be fetched, it holds parts of two
        self.engine.load(self.fetch(version))
        self.version = version

    def _finish_all(self) -> None:
        while self._live:  # no request spans two versions
            self._step()


def require_room(prompt: list[int], limit: int | None) -> None:
    if not prompt:
        raise UserError("The prompt is empty.")
    if limit and len(prompt) >= limit:
        raise TooLong(f"The prompt has {len(prompt)} tokens, and the model takes {limit} in all.")


def _within_limits(request: Request, limit: int, vocabulary: int) -> Request:
    require_room(request.prompt, limit)
    ids = [*request.prompt, *request.logit_bias]
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise UserError(f"Token ids go from 0 to {vocabulary - 1}.")
    return replace(request, max_new_tokens=min(request.max_new_tokens, limit - len(request.prompt)))


def load_sampler(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None = None,
    at_least: int = 0,
) -> LocalSampler:
    """With `tuning` it is built as the trainer's network is, so that it can be sent its weights.

    `at_least` is the longest sequence that it must be able to hold.
    """
    is_export = source.holds_fine_update and not (tuning or source.adapters)
    if is_export and source.settings.torch_dtype == "auto":
        log.info("%s runs in float32, since 16 bits would lose part of its update.", source.name)
        hardware = replace(hardware, dtype=torch.float32)
    load = VllmEngine if settings.infer_backend == "vllm" else _load_own
    # OpenMP keeps a team for each thread that has computed. Beside a second one, the sampler's
    # would sleep between operations.
    with ThreadPoolExecutor(1) as brief:
        engine = brief.submit(load, source, settings, hardware, tuning, at_least).result()
    return LocalSampler(engine, source.tokenizer.load().backend_tokenizer)


def _load_own(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None,
    at_least: int,
) -> Engine:
    if tuning:
        network = cast(load_trainable(source, tuning, hardware).requires_grad_(False), hardware)
    else:
        network = load_frozen(source, hardware)
    engine = BatchingEngine(network, settings, source.positions, at_least, hardware.gpus or 1)
    use_flash_for_sampling(engine.runner.model, source.settings, hardware, engine.runner.is_flat)
    return engine
