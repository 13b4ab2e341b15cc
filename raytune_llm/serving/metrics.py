"""A sampler's load and speed, as Ray's metrics. Serve tags them with deployment and replica."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ray.serve.metrics import Counter, Gauge, Histogram

from raytune_llm.generation.protocol import Sample

if TYPE_CHECKING:
    from raytune_llm.generation.sampler import LocalSampler

_PERIOD = 2.0  # seconds
_WAITS = [0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class SamplerMetrics:
    def __init__(self, sampler: "LocalSampler") -> None:
        self._sampler = sampler
        self._tokens = 0
        self._waiting = Gauge("raytune_llm_queue_length", "Sequences that wait for the batch.")
        self._running = Gauge("raytune_llm_batch_size", "Sequences in the batch.")
        self._speed = Gauge("raytune_llm_tokens_per_second", "Tokens written, just now.")
        self._total = Counter("raytune_llm_generated_tokens", "Tokens written.")
        self._first = Histogram(
            "raytune_llm_time_to_first_token_seconds", "From a call's arrival.", _WAITS
        )
        threading.Thread(target=self._report, daemon=True).start()

    def start_call(self) -> Callable[[dict[int, Sample]], None]:
        """Gives the function that counts that call's pieces."""
        started: float | None = time.monotonic()

        def count(pieces: dict[int, Sample]) -> None:
            nonlocal started
            tokens = sum(len(piece.ids) for piece in pieces.values())
            self._tokens += tokens
            if started and tokens:
                self._first.observe(time.monotonic() - started)
                started = None

        return count

    def _report(self) -> None:
        reported, then = 0, time.monotonic()
        while True:
            time.sleep(_PERIOD)
            new, now = self._tokens - reported, time.monotonic()
            waiting = self._sampler.engine.waiting
            self._waiting.set(waiting)
            self._running.set(max(self._sampler.unfinished - waiting, 0))
            self._speed.set(new / (now - then))
            if new:
                self._total.inc(new)
            reported, then = reported + new, now
