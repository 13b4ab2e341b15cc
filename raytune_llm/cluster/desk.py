"""The line between the workers and their driver.

workers --tell: log records, steps, signs of life--> Desk <--collect-- the driver
        <--------whether to go on, pause or give up---
"""

import asyncio
import logging
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from typing import Any, Literal, NamedTuple

import ray
from ray.util.placement_group import get_current_placement_group

from raytune_llm.cluster.stalls import sign_of
from raytune_llm.nodes import on_node, this_node

_LONGEST_POLL = 0.5
_SECONDS_BETWEEN_SIGNS = 5


class Arrived(NamedTuple):
    rank: int
    worker: Any  # its actor
    group: Any  # its placement group


class Left(NamedTuple):
    rank: int


Order = Literal["go on", "pause", "give up"]


class GivenUp(Exception):
    """The driver no longer wants the run."""


@ray.remote(max_restarts=-1, max_task_retries=-1)
class _Desk:
    """It keeps nothing for long, so it can be restarted."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._order: Order = "go on"
        self._handed_out = 0
        self._promised: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def wait_for(self, name: str) -> Any:
        return await self._promised[name].get()

    async def post(self, name: str, value: Any) -> None:
        self._promised[name].put_nowait(value)

    async def tell(self, event: Any, awaits_verdict: bool = False) -> Order:
        self._events.put_nowait(event)
        if awaits_verdict:
            await self._events.join()
        return self._order

    async def collect(self, order: Order) -> list[Any]:
        self._order, found = order, []
        for _ in range(self._handed_out):  # the driver has dealt with them
            self._events.task_done()
        self._handed_out = 0
        with suppress(TimeoutError):
            found.append(await asyncio.wait_for(self._events.get(), _LONGEST_POLL))
        found += [self._events.get_nowait() for _ in range(self._events.qsize())]
        self._handed_out = len(found)
        return found


@contextmanager
def new_desk() -> Iterator[Any]:
    desk = _Desk.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]
    try:
        yield desk
    finally:
        ray.kill(desk)


class Promise:
    """A value that the driver gives later, to processes that it starts now.

    Once given it is the driver's own object, so a process that comes later needs no desk for it.
    """

    def __init__(self, desk: Any) -> None:
        self._desk, self._name = desk, uuid.uuid4().hex
        self._box = desk.wait_for.remote(self._name)

    def keep(self, value: Any = None) -> None:
        box = [ray.put(value)]  # the desk would have to import the value's classes
        while True:  # a desk that is restarted forgets what was posted
            self._desk.post.remote(self._name, box)
            if ray.wait([self._box], timeout=1)[0]:
                return

    def wait(self) -> Any:
        (value,) = ray.get(self._box)
        return ray.get(value)


class Line:
    """A worker's end."""

    def __init__(self, desk: Any, rank: int) -> None:
        self._desk, self._rank = desk, rank
        self._order: Order = "go on"

    def put_nowait(self, event: Any) -> None:
        ray.get(self._desk.tell.remote(event))

    def show(self, record: dict[str, Any]) -> None:
        """After an evaluation, no step is taken before the driver has seen it."""
        is_evaluated = any(name.startswith("eval_") for name in record)
        self._order = ray.get(self._desk.tell.remote(record, is_evaluated))
        if self._order == "give up":
            raise GivenUp

    def should_pause(self) -> bool:
        return self._order == "pause"

    @contextmanager
    def open(self, stall_timeout: float) -> Iterator[None]:
        """Sends signs of the calling thread, and the first worker's log."""
        watched, is_over = threading.get_ident(), threading.Event()

        def send_signs() -> None:
            while not is_over.wait(min(stall_timeout / 10, _SECONDS_BETWEEN_SIGNS)):
                ray.get(self._desk.tell.remote(sign_of(watched, self._rank)))

        logger, handler = logging.getLogger("raytune_llm"), QueueHandler(self)  # type: ignore[arg-type]
        if self._rank == 0:
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        actor, group = ray.get_runtime_context().current_actor, get_current_placement_group()
        self._desk.tell.remote(Arrived(self._rank, actor, group))  # it has imports to do for this
        (signing := threading.Thread(target=send_signs, daemon=True)).start()
        try:
            yield
        finally:
            logger.removeHandler(handler)
            is_over.set()
            signing.join()
            self.put_nowait(Left(self._rank))
