"""The in-process sampler: it completes requests with a given version of the weights.

    callers (any thread or task) --requests--> one engine thread: add, step, step, ... remove
                                 <--deltas----

All callers share one batch, and a completion does not depend on the rest of it beyond rounding:
each request has its own seed and sampling parameters (`sampling.py`). It ends at a stop token,
which is kept in its ids, at a stop string, at `max_new_tokens`, or at the model's length limit. Its
log-probs are taken before top-k, top-p and penalties and, for a rollout, after the temperature.
No completion spans two weight versions.
"""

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
from raytune_llm.config.sampling import SamplerSettings, SleepLevel
from raytune_llm.data.chat.tokenizer import special_tokens
from raytune_llm.data.images.tokens import ImageToken, images_in
from raytune_llm.errors import UserError, first_line
from raytune_llm.generation.bans import bannable_ids
from raytune_llm.generation.cache_sizes import Allowance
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
from raytune_llm.memory.estimate import Device, ModelSize, Sampling
from raytune_llm.memory.need import MARGIN
from raytune_llm.models.adapters import Network
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.kernels import use_flash_for_sampling
from raytune_llm.models.loading import load_frozen, load_trainable
from raytune_llm.models.model import Weights
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)

_NO_VERSION = -1

Deliver = Callable[[tuple[int, Sample]], object]


class PromptTooLong(UserError):
    """A prompt that leaves no room for a completion."""


class _Running(NamedTuple):
    request_index: int  # within its call
    detokenizer: Detokenizer
    deliver: Deliver


class LocalSampler:
    """Every use of the engine is a task on one thread, so nothing needs a lock."""

    is_shared = False

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        sleep_level: SleepLevel = SleepLevel.AWAKE,
        *,
        predicts_past_limit: bool = False,
    ) -> None:
        """With `predicts_past_limit`, a sequence may have one token more than the model takes.

        The last token is never an input, so our engine needs no position and no slot for it. vLLM
        does, and stays within its limit.
        """
        self.engine = engine
        self._past_limit = int(predicts_past_limit and isinstance(engine, BatchingEngine))
        self.version = INITIAL_VERSION
        self.fetch: Callable[[int], Iterable[Weights]] | None = None  # gets a version that it lacks
        self.failure: Exception | None = None  # once set, the engine is not to be trusted
        self._tokenizer = tokenizer
        self._special = frozenset(special_tokens(tokenizer).values())
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._image_thread = ThreadPoolExecutor(1, "sampler-images")
        self._keys, self._owners = count(), count(1)
        self._calls = 0
        self._running: dict[int, _Running] = {}
        self._is_stepping = False
        self._sleep_level, self._is_asleep = sleep_level, False
        self._published = count(INITIAL_VERSION + 1)

    @property
    def limit(self) -> int:
        """The most tokens in a prompt with its completion."""
        return self.engine.limit + self._past_limit

    @property
    def unfinished(self) -> int:
        return len(self._running)

    def publish(self, buckets: Iterable[Weights]) -> int:
        """Finishes the running requests, loads new weights, and returns their version.

        `buckets` is consumed on the caller's thread, since a sharded trainer gathers each on
        demand.
        """
        self._thread.submit(self._finish_all).result()
        self.engine.load(buckets)
        self.version = next(self._published)
        return self.version

    def sleep(self) -> bool:
        """Finishes the running requests, and frees what its level says. A request wakes it."""
        if self._sleep_level.frees_cache:
            self._thread.submit(self._sleep).result()
        return self._sleep_level.frees_cache

    def close(self) -> None:
        """Waits for the engine's thread to end, which holds the weights. Abort requests first."""
        self._thread.shutdown()

    def sample(self, requests: Sequence[Request], version: int = INITIAL_VERSION) -> list[Sample]:
        """One completion for each request, in order. Raises if any request failed."""
        return raise_errors(list(join_deltas(self.stream(requests, version)).values()))

    async def sample_async(self, request: Request, version: int, session: str = "") -> Sample:
        """It wakes the event loop once, and not for each token."""
        loop, sample, finished = asyncio.get_running_loop(), Sample(), asyncio.Event()

        def deliver(delta: tuple[int, Sample]) -> None:
            sample.extend(delta[1])
            if sample.finish:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(finished.set)

        cancel = self._submit([request], version, deliver)
        try:
            await finished.wait()
        finally:
            cancel()
        return raise_errors([sample])[0]

    def stream(
        self, requests: Sequence[Request], version: int = INITIAL_VERSION
    ) -> Generator[tuple[int, Sample], None, None]:
        """Yields (request index, delta). Closing the iterator aborts the requests."""
        deltas: SimpleQueue[tuple[int, Sample]] = SimpleQueue()
        cancel, unfinished = self._submit(requests, version, deltas.put), len(requests)
        try:
            while unfinished:
                index, delta = deltas.get()
                unfinished -= bool(delta.finish)
                yield index, delta
        finally:
            cancel()

    async def stream_async(
        self,
        requests: Sequence[Request],
        version: int = INITIAL_VERSION,
        pause: Callable[[], float] = lambda: 0.0,
        is_client: bool = True,
    ) -> AsyncGenerator[dict[int, Sample], None]:
        """Like `stream`, but yields joined deltas every `pause()` seconds, or when one ends.

        A client's call gets a fair share of the engine, for which others' sequences are preempted.
        All other calls have one owner: to preempt part of a rollout would only slow the whole.
        """
        deltas: asyncio.Queue[tuple[int, Sample]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delta: tuple[int, Sample]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deltas.put_nowait, delta)

        if is_client:
            for token in _images_of(requests):
                await loop.run_in_executor(self._image_thread, self._prepare_image, token)
        owner = next(self._owners) if is_client else 0
        cancel, unfinished = self._submit(requests, version, deliver, owner), len(requests)
        buffered: list[tuple[int, Sample]] = []
        due = 0.0
        try:
            while unfinished:
                buffered += [
                    await deltas.get(),
                    *(deltas.get_nowait() for _ in range(deltas.qsize())),
                ]
                if buffered[-1][1].finish or loop.time() >= due:
                    unfinished -= sum(bool(delta.finish) for _, delta in buffered)
                    yield join_deltas(buffered)
                    buffered, due = [], loop.time() + pause()
        finally:
            cancel()

    def _prepare_image(self, token: ImageToken) -> None:
        """Outside the steps, which a large image would hold up for seconds.

        It runs on a thread that then ends, for the reason in `load_sampler`. If it fails, the step
        meets the same error and reports it.
        """
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.engine.prepare_image, token)

    def _submit(
        self, requests: Sequence[Request], version: int, deliver: Deliver, owner: int = 0
    ) -> Callable[[], None]:
        """Queues the requests, and returns a function that aborts them."""
        by_key = {next(self._keys): request for request in requests}
        self._thread.submit(self._add, by_key, version, deliver, owner)

        def cancel() -> None:
            with suppress(RuntimeError):  # the interpreter is closing
                self._thread.submit(self._remove, *by_key)

        return cancel

    def _add(self, by_key: dict[int, Request], version: int, deliver: Deliver, owner: int) -> None:
        # Priority is the call's number plus the request's index. So a later call overtakes the
        # tail of a large one, instead of waiting for all of it.
        self._calls += 1
        for index, (key, given) in enumerate(by_key.items()):
            try:
                self._ensure_version(version)
                self._wake()
                request = _fit_to_limits(given, self.limit, self.engine.vocab_size)
                self.engine.add(key, request, self._calls + index, owner)
            except Exception as error:  # fails only this request
                deliver((index, Sample.failed(error)))
            else:
                detokenizer = Detokenizer(request, self._tokenizer, self._special)
                self._running[key] = _Running(index, detokenizer, deliver)
        if not self._is_stepping:
            self._step_loop()

    def _remove(self, *keys: int) -> None:
        for key in keys:
            if self._running.pop(key, None):
                self.engine.remove(key)

    def _step_loop(self) -> None:
        """Runs one step and queues itself again, so that other tasks run between steps."""
        if self._is_stepping:
            self._step()
        self._is_stepping = bool(self._running)
        if self._is_stepping:
            with suppress(RuntimeError):  # the interpreter is closing
                self._thread.submit(self._step_loop)

    def _step(self) -> None:
        try:
            outputs = self.engine.step() if self._running else {}
            deltas = {
                key: self._running[key].detokenizer.update(new) for key, new in outputs.items()
            }
        except Exception as error:  # every caller must get a result
            log.exception("The sampler failed.")
            self.failure = RuntimeError(f"The sampler failed: {first_line(error)}")
            deltas = {key: Sample.failed(self.failure) for key in self._running}
        for key, delta in deltas.items():
            index, _, deliver = self._running[key]
            deliver((index, delta))
            if delta.finish:
                self._remove(key)

    def _ensure_version(self, version: int) -> None:
        """A replica that is asked for a version that it does not hold fetches it."""
        if version == self.version:
            return
        if self.fetch is None:
            raise RuntimeError(f"Asked for weights {version}, and holding {self.version}.")
        self._finish_all()
        self.version = _NO_VERSION  # if the fetch fails midway, the weights are of no version
        self.engine.load(self.fetch(version))
        self.version = version

    def _sleep(self) -> None:
        self._finish_all()
        if not self._is_asleep:
            self.engine.sleep(self._sleep_level)
            self._is_asleep = True
            if self._sleep_level is SleepLevel.DISCARD:
                self.version = _NO_VERSION

    def _wake(self) -> None:
        if self._is_asleep:
            self.engine.wake()
            self._is_asleep = False

    def _finish_all(self) -> None:
        while self._running:  # no request spans two versions
            self._step()


def _images_of(requests: Sequence[Request]) -> list[ImageToken]:
    prompts = {id(request.prompt): request.prompt for request in requests}  # `n` share one
    found = (placed.token for prompt in prompts.values() for placed in images_in(prompt))
    return list(dict.fromkeys(found))


def require_room(prompt: list[int], limit: int | None) -> None:
    if not prompt:
        raise UserError("The prompt is empty.")
    if limit and len(prompt) >= limit:
        raise PromptTooLong(
            f"The prompt has {len(prompt)} tokens, and the model takes {limit} in all."
        )


def _fit_to_limits(request: Request, limit: int, vocab_size: int) -> Request:
    """Validates the prompt, and lowers `max_new_tokens` to what the length limit leaves."""
    require_room(request.prompt, limit)
    ids = [id for id in (*request.prompt, *request.logit_bias) if not isinstance(id, ImageToken)]
    ids += bannable_ids(request)
    if min(ids, default=0) < 0 or max(ids, default=0) >= vocab_size:
        raise UserError(f"Token ids go from 0 to {vocab_size - 1}.")
    return replace(request, max_new_tokens=min(request.max_new_tokens, limit - len(request.prompt)))


def load_sampler(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None = None,
    min_length: int = 0,
    sleep_level: SleepLevel = SleepLevel.AWAKE,
    *,
    expects_grammars: bool = False,
    predicts_past_limit: bool = False,
) -> LocalSampler:
    """Loads the model into the engine that `infer_backend` names.

    With `tuning`, the network is built like the trainer's, so that it can receive its weights.
    `min_length` is the length of the longest sequence that the KV cache must hold. A sampler with
    a `sleep_level` starts asleep.
    """
    is_export = source.holds_fine_update and not (tuning or source.adapters)
    if is_export and source.settings.torch_dtype == "auto":
        log.info("%s runs in float32, since 16 bits would lose part of its update.", source.name)
        hardware = replace(hardware, dtype=torch.float32)
    load = VllmEngine if settings.infer_backend == "vllm" else _load_batching_engine
    # Load on a thread that then ends. OpenMP keeps a thread pool for each thread that has computed,
    # and with a second pool alive, the sampler's would sleep between operations.
    with ThreadPoolExecutor(1) as loader:
        loading = loader.submit(load, source, settings, hardware, tuning, min_length, sleep_level)
    tokenizer = source.tokenizer.load().backend_tokenizer
    engine = loading.result()
    sampler = LocalSampler(engine, tokenizer, sleep_level, predicts_past_limit=predicts_past_limit)
    if expects_grammars and isinstance(engine, BatchingEngine):
        engine.prepare_grammars()
    sampler.sleep()
    return sampler


def _load_batching_engine(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None,
    min_length: int,
    sleep_level: SleepLevel,
) -> Engine:
    if tuning:
        network = cast(load_trainable(source, tuning, hardware).requires_grad_(False), hardware)
    else:
        network = load_frozen(source, hardware)
    engine = batching_engine(network, source, settings, hardware, min_length, sleep_level)
    use_flash_for_sampling(engine.runner.model, source.settings, hardware, engine.runner.is_packed)
    return engine


def batching_engine(
    network: Network,
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    min_length: int,
    sleep_level: SleepLevel,
    *,
    also_scores: bool = False,
) -> BatchingEngine:
    """On a GPU, it leaves as much to its forward passes as the placement has planned for."""
    allowance = Allowance(hardware.gpus or 1, takes_turns=sleep_level.frees_cache)
    if hardware.is_gpu:
        device = Device(True, str(hardware.dtype).removeprefix("torch."), 1, None)
        sampling = Sampling(settings, min_length, settings.sequences(is_gpu=True), 0)
        model = ModelSize.of(source)
        work = model.need(device, min_length, sampling).work
        if also_scores and not allowance.takes_turns:  # it then scores beside its cache
            work = max(work, model.need(device, min_length).work)
        allowance = allowance._replace(work=MARGIN * work)
    return BatchingEngine(
        network, settings, source.positions, min_length, allowance, source.tokenizer.load
    )
