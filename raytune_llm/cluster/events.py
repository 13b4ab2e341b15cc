"""The event queue: one small actor through which the workers and their driver talk.

    workers --put: logs, metrics, heartbeats--> EventQueue <--get--------- driver
            <--continue, pause, stop or cancel-            <--the command-

It also holds the values that the driver publishes for processes that it started early.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from typing import Any, Literal, NamedTuple

import ray
from ray.util.placement_group import get_current_placement_group

from raytune_llm.nodes import on_node, this_node
from raytune_llm.storage import outages

# To pause is to save a checkpoint and return. To stop is to finish the run after this step.
Command = Literal["continue", "pause", "stop", "cancel"]
Key = Literal["data_checked", "data", "deployments_running"]

_HEARTBEAT_SECONDS = 5
_COLLECTIVE_FILES = ("torch/distributed/", "deepspeed/comm/")
_RUNTIME_FILES = ("/ray/", "/threading.py", "/concurrent/")


class RunCancelled(Exception):
    """The driver no longer wants the run, as when a sweep stops a trial early."""


# The events are these four, `logging.LogRecord`s, and each step's metrics as a dict.


class WorkerStarted(NamedTuple):
    rank: int
    actor: Any
    placement_group: Any
    node: str | None = None


class WorkerExited(NamedTuple):
    rank: int


class MicroBatchSize(NamedTuple):
    tokens: int  # what the workers chose, which may differ from the config's default


class Heartbeat(NamedTuple):
    rank: int
    process: str
    location: str  # the file and line that the training thread is at
    stack_hash: int  # changes whenever that thread moves
    in_collective: bool  # so it is waiting for other workers


# Each waiting process holds calls open. At Ray's default of 1,000 they could shut the driver out.
@ray.remote(max_restarts=-1, max_task_retries=-1, max_concurrency=100_000)
class _EventQueueActor:
    """If it is killed, Ray restarts it and repeats its pending calls."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._command: Command = "continue"
        self._unacknowledged = 0
        self._published: dict[Key, asyncio.Future[Any]] = defaultdict(asyncio.Future)

    async def put(self, event: Any, wait_until_handled: bool) -> Command:
        self._events.put_nowait(event)
        if wait_until_handled:
            await self._events.join()
        return self._command

    async def get(self, command: Command, timeout: float) -> list[Any]:
        self._command, events = command, []
        for _ in range(self._unacknowledged):  # the driver has handled the previous call's
            self._events.task_done()
        self._unacknowledged = 0
        with suppress(TimeoutError):
            events.append(await asyncio.wait_for(self._events.get(), timeout))
        events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        self._unacknowledged = len(events)
        return events

    async def publish(self, key: Key, value: Any) -> None:
        """The call stays pending, so that Ray repeats it after a restart."""
        if not self._published[key].done():
            self._published[key].set_result(value)
        await asyncio.Event().wait()

    async def wait_for(self, key: Key) -> Any:
        return await asyncio.shield(self._published[key])


class EventQueue:
    """A handle on the actor. The driver makes and closes it, and may send it to any process."""

    def __init__(self) -> None:
        self._actor = _EventQueueActor.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]

    def put(self, event: Any, wait_until_handled: bool = False) -> Command:
        """Send an event, and return the driver's latest command."""
        return ray.get(self._actor.put.remote(event, wait_until_handled))

    def put_async(self, event: Any) -> None:
        """The call is pending until the event is handled, so a restart does not lose the event."""
        self._actor.put.remote(event, True)

    def get(self, command: Command, timeout: float) -> list[Any]:
        """Set the command, and return all new events. Waits up to `timeout` for the first."""
        return ray.get(self._actor.get.remote(command, timeout))

    def publish(self, key: Key, value: Any = None) -> None:
        # By reference, or the actor would have to import the value's classes.
        self._actor.publish.remote(key, [ray.put(value)])

    def wait_for(self, key: Key) -> Any:
        """The value that the driver publishes under that key."""
        (value,) = ray.get(self._actor.wait_for.remote(key))
        return ray.get(value)

    def close(self) -> None:
        ray.kill(self._actor)


class Reporter:
    """A worker's side of the queue."""

    def __init__(self, queue: EventQueue, rank: int, has_callbacks: bool = False) -> None:
        self._queue, self._rank, self._has_callbacks = queue, rank, has_callbacks
        self._command: Command = "continue"

    def report(self, record: dict[str, Any]) -> None:
        """Send a step's metrics. Wait for the driver to handle those that may end the run."""
        is_evaluation = any(name.startswith("eval_") for name in record)
        waits = is_evaluation or (self._has_callbacks and record["logged"])
        self._command = self._queue.put(record, wait_until_handled=waits)
        if self._command == "cancel":
            raise RunCancelled

    def report_micro_batch_size(self, tokens: int) -> None:
        self._queue.put(MicroBatchSize(tokens))

    def should_pause(self) -> bool:
        return self._command == "pause"

    def should_stop(self) -> bool:
        return self._command == "stop"

    def put_nowait(self, record: logging.LogRecord) -> None:
        """What `QueueHandler` calls."""
        self._queue.put(record)

    @contextmanager
    def reporting(self, stall_timeout: float) -> Iterator[None]:
        """Meanwhile send the calling thread's heartbeats, and the log.

        All ranks log the same, so only rank 0 sends it. But each has its own link to the storage.
        """
        training_thread, is_over = threading.get_ident(), threading.Event()

        def send_heartbeats() -> None:
            while not is_over.wait(min(stall_timeout / 10, _HEARTBEAT_SECONDS)):
                self._queue.put(heartbeat_of(training_thread, self._rank))

        logger = logging.getLogger("raytune_llm" if self._rank == 0 else outages.__name__)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler := QueueHandler(self))  # type: ignore[arg-type]
        actor, group = ray.get_runtime_context().current_actor, get_current_placement_group()
        # The queue is slow to unpickle an actor's handle, since it imports the actor's class.
        self._queue.put_async(WorkerStarted(self._rank, actor, group, this_node()))
        (sender := threading.Thread(target=send_heartbeats, daemon=True)).start()
        try:
            yield
        finally:
            logger.removeHandler(handler)
            is_over.set()
            sender.join()
            self._queue.put(WorkerExited(self._rank))


def heartbeat_of(thread: int, rank: int) -> Heartbeat:
    """It is read off the thread's stack, so the training loop need report nothing itself."""
    frame = sys._current_frames()[thread]
    stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
    outside_runtime = (at for at in stack if not any(part in at[0] for part in _RUNTIME_FILES))
    file, line = next(outside_runtime, stack[0])
    return Heartbeat(
        rank,
        process=f"pid {os.getpid()} on {socket.gethostname()}",
        location=f"{file}, line {line}",
        stack_hash=hash((id(frame), *stack)),
        in_collective=any(part in file for part in _COLLECTIVE_FILES),
    )
