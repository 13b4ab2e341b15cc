"""What the driver does while one group of workers runs.

It shows their logs and metrics, kills a worker that stalls, and tells them to pause (save a
checkpoint and return) on Ctrl-C, on an error of its own, when one of their nodes is being drained,
or when there is room for more workers.
"""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray

from raytune_llm.cluster.events import (
    Command,
    EventQueue,
    Heartbeat,
    MicroBatchSize,
    RunCancelled,
    WorkerExited,
    WorkerStarted,
)
from raytune_llm.cluster.failures import DriverDrained
from raytune_llm.cluster.reservations import ScaleUpRequest
from raytune_llm.nodes import this_node
from raytune_llm.process import handled
from raytune_llm.ray_compat import draining_nodes
from raytune_llm.training.callbacks import StopRequested
from raytune_llm.training.run_folder import Record

log = logging.getLogger(__name__)

OnRecord = Callable[[Record], None]  # it may block, and may raise RunCancelled or StopRequested

_POLL_SECONDS = 0.5
_ABORT_SECONDS = 60
_SCALE_UP_DELAY_SECONDS = 10  # nodes that were requested together come at about the same time


class Monitor:
    def __init__(
        self,
        queue: EventQueue,
        on_record: OnRecord,
        stall_timeout: float,
        request_more_workers: Callable[[], ScaleUpRequest],
    ) -> None:
        self.is_interrupted = False  # by Ctrl-C or SIGTERM
        self.error: Exception | None = None  # the driver's own, such as a tracker's
        self.stall: str | None = None  # the message about the worker that it killed
        self.micro_batch_tokens: int | None = None  # once the workers have said
        self.is_drained = False  # a worker's node has given notice
        self._queue, self._on_record = queue, on_record
        self._command: Command = "continue"
        self._stalls = StallDetector(stall_timeout)
        self._actors: dict[int, Any] = {}
        self._nodes: dict[int, str | None] = {}
        self._placement_group: Any = None
        self._request_more_workers = request_more_workers
        self._scale_up: ScaleUpRequest | None = None  # from the first step on
        self._granted_at: float | None = None
        self._next_drain_check = 0.0

    def watch(self, fit: Future[bool]) -> None:
        """Handle events until the workers have returned or failed."""
        with handled(signal.SIGINT, self._interrupt):
            while not fit.done():
                self._poll(_POLL_SECONDS)
                with self._pausing_on_error():
                    if self._command == "continue" and not fit.done() and self._wants_pause():
                        self._command = "pause"
                    self._kill_stalled_worker()
            self._poll(timeout=0)  # their last events

    def close(self, fit: Future[bool]) -> None:
        """Stop any workers that are still running or starting, and free what they held.

        `fit()` cannot be cancelled, but it fails as soon as one of its workers is killed.
        """
        deadline = time.monotonic() + _ABORT_SECONDS
        while not fit.done() and time.monotonic() < deadline:
            for actor in self._actors.values():
                ray.kill(actor)
            try:
                events = self._queue.get("cancel", _POLL_SECONDS)
            except ray.exceptions.RayActorError:  # the cluster is going down
                return
            except Exception:
                wait([fit], _POLL_SECONDS)
                continue
            for started in (each for each in events if isinstance(each, WorkerStarted)):
                self._handle(started)
        if self._scale_up:
            self._scale_up.close()
        if self._placement_group:  # it outlives a Ray Train controller that was killed
            ray.util.remove_placement_group(self._placement_group)

    def _poll(self, timeout: float) -> None:
        for event in self._queue.get(self._command, timeout):
            with self._pausing_on_error():
                self._handle(event)

    def _handle(self, event: Any) -> None:
        match event:
            case logging.LogRecord():
                logging.getLogger(event.name).handle(event)
            case WorkerStarted(rank, actor, placement_group, node):
                self._actors[rank], self._placement_group = actor, placement_group
                self._nodes[rank] = node
            case Heartbeat() if event.rank in self._actors:
                self._stalls.on_heartbeat(event, time.monotonic())
            case MicroBatchSize(tokens):
                self.micro_batch_tokens = tokens
            case WorkerExited(rank):
                self._stalls.forget(rank)
            case dict():
                # Not before the first step, or it would compete with these workers for resources.
                self._scale_up = self._scale_up or self._request_more_workers()
                try:
                    self._on_record(event)
                except RunCancelled:
                    self._command = "cancel"
                except StopRequested:
                    self._command = "stop"
                finally:  # the workers may have waited for a slow callback
                    self._stalls.on_progress(time.monotonic())

    @contextmanager
    def _pausing_on_error(self) -> Iterator[None]:
        """The steps since the last checkpoint are saved before the error ends the run."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            if self._command == "continue":
                self._command = "pause"

    def _interrupt(self, *_: object) -> None:
        """A second Ctrl-C stops at once, and so does one before there is a step to save."""
        if self.is_interrupted or not self._scale_up:
            raise KeyboardInterrupt
        self.is_interrupted = True

    def _wants_pause(self) -> bool:
        if self.is_interrupted:
            log.info("Saving a checkpoint after this step. Ctrl-C again stops at once.")
            return True
        if self._notice_drain():
            return True
        if self._granted_at is None and self._scale_up and self._scale_up.granted():
            self._granted_at = time.monotonic()
            self._scale_up.close()  # it may hold a lost replica's resources, which the step needs
        if self._granted_at is None:
            return False
        return time.monotonic() > self._granted_at + _SCALE_UP_DELAY_SECONDS

    def _notice_drain(self) -> bool:
        """Ray starts nothing new on a draining node, so the next workers will be elsewhere."""
        if time.monotonic() < self._next_drain_check:  # each event ends a poll
            return False
        self._next_drain_check = time.monotonic() + _POLL_SECONDS
        draining = draining_nodes()
        if this_node() in draining:
            raise DriverDrained("The driver's node is being drained, so the run stops.")
        if ranks := [rank for rank, node in self._nodes.items() if node in draining]:
            self.is_drained = True
            log.warning(
                "The node of worker %d is being drained. Saving a checkpoint after this step.",
                min(ranks),
            )
        return self.is_drained

    def _kill_stalled_worker(self) -> None:
        if not self.stall and (found := self._stalls.find_stalled(time.monotonic())):
            rank, self.stall = found
            ray.kill(self._actors[rank])


@dataclass
class _WorkerState:
    heartbeat: Heartbeat
    heard_at: float
    moved_at: float


@dataclass
class StallDetector:
    """Finds the worker that has stopped, among those that only wait for it in a collective."""

    timeout: float
    _workers: dict[int, _WorkerState] = field(default_factory=dict)

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        last = self._workers.get(heartbeat.rank)
        is_unmoved = last and last.heartbeat.stack_hash == heartbeat.stack_hash
        moved_at = last.moved_at if last and is_unmoved else now
        self._workers[heartbeat.rank] = _WorkerState(heartbeat, now, moved_at)

    def on_progress(self, now: float) -> None:
        for worker in self._workers.values():
            worker.moved_at = now

    def forget(self, rank: int) -> None:
        self._workers.pop(rank, None)

    def find_stalled(self, now: float) -> tuple[int, str] | None:
        """Its rank, and a message for the user."""
        workers = list(self._workers.values())
        stuck = [each for each in workers if now - each.moved_at > self.timeout]
        silent = [each for each in workers if now - each.heard_at > self.timeout / 2]
        if silent:  # the others are waiting for it, even if its own timeout has not yet passed
            first = next((each for each in stuck if each in silent), None)
            return self._blame(first.heartbeat, "has sent no heartbeat") if first else None
        computing = [each for each in stuck if not each.heartbeat.in_collective]
        if computing or (stuck and len(stuck) == len(workers)):
            heartbeat = (computing or stuck)[0].heartbeat
            return self._blame(heartbeat, f"has been stuck at {heartbeat.location},")
        return None

    def _blame(self, heartbeat: Heartbeat, state: str) -> tuple[int, str]:
        rank = heartbeat.rank
        return rank, f"Worker {rank} ({heartbeat.process}) {state} for {self.timeout:g} s."
