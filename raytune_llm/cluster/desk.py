"""The line between the workers and their driver.

workers --tell: log records, steps, signs of life--> Desk <--collect-- the driver
        <-----------------------whether to pause---
"""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import get_current_placement_group

from raytune_llm.cluster.stalls import sign_of

_LONGEST_POLL = 0.5
_SECONDS_BETWEEN_SIGNS = 5


class Arrived(NamedTuple):
    rank: int
    worker: Any  # its actor
    group: Any  # its placement group


class Left(NamedTuple):
    rank: int


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Desk:
    """It keeps nothing for long, so it can be restarted."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._wants_pause = False

    async def tell(self, event: Any) -> bool:
        self._events.put_nowait(event)
        return self._wants_pause

    async def collect(self, wants_pause: bool) -> list[Any]:
        self._wants_pause, found = wants_pause, []
        with suppress(TimeoutError):
            found.append(await asyncio.wait_for(self._events.get(), _LONGEST_POLL))
        return found + [self._events.get_nowait() for _ in range(self._events.qsize())]


class Line:
    """A worker's end."""

    def __init__(self, desk: Any, rank: int) -> None:
        self._desk, self._rank = desk, rank
        self._is_asked_to_pause = False

    def put_nowait(self, event: Any) -> None:
        self._is_asked_to_pause = ray.get(self._desk.tell.remote(event))

    def should_pause(self) -> bool:
        return self._is_asked_to_pause

    @contextmanager
    def open(self, stall_timeout: float) -> Iterator[None]:
        """Sends signs of the calling thread, and the first worker's log."""
        watched, is_over = threading.get_ident(), threading.Event()

        def send_signs() -> None:
            while not is_over.wait(min(stall_timeout / 10, _SECONDS_BETWEEN_SIGNS)):
                ray.get(self._desk.tell.remote(sign_of(watched, self._rank)))

        if self._rank == 0:
            logger = logging.getLogger("raytune_llm")
            logger.setLevel(logging.INFO)
            logger.addHandler(QueueHandler(self))  # type: ignore[arg-type]
        actor, group = ray.get_runtime_context().current_actor, get_current_placement_group()
        self.put_nowait(Arrived(self._rank, actor, group))
        (signing := threading.Thread(target=send_signs, daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            signing.join()
            self.put_nowait(Left(self._rank))
