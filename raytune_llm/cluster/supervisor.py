"""What the driver does while one group of workers runs: show, watch, and ask for a pause."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from raytune_llm.cluster.desk import Arrived, GivenUp, Left, Order
from raytune_llm.cluster.placement import Spares
from raytune_llm.cluster.stalls import Sign, Stalls
from raytune_llm.process import handled
from raytune_llm.training.run_folder import Record

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 10  # nodes that were asked for together come at about the same time


Show = Callable[[Record], None]  # it may raise GivenUp


class Supervisor:
    def __init__(
        self,
        desk: Any,
        show: Show,
        stall_timeout: float,
        ask: Callable[[], Spares],
        is_preparing: Callable[[], bool],
    ) -> None:
        """`ask` is for more workers. It is called once these have their own resources.

        While the driver `is_preparing` the data and the deployments, they may stand still.
        """
        self.desk = desk
        self.is_interrupted = False  # by Ctrl-C or SIGTERM
        self.error: Exception | None = None  # of its own; the workers save and stop for it
        self.stall: str | None = None
        self._show, self._ask, self._stalls = show, ask, Stalls(stall_timeout)
        self._is_preparing = is_preparing
        self._workers: dict[int, Any] = {}
        self._group: Any = None
        self._spares: Spares | None = None  # from the first step on
        self._granted_at: float | None = None
        self._order: Order = "go on"

    @contextmanager
    def watching(self) -> Iterator[None]:
        is_over = threading.Event()
        thread = threading.Thread(target=self._watch, args=[is_over], daemon=True)
        with handled(signal.SIGINT, self._interrupt):
            thread.start()
            try:
                yield
            finally:
                is_over.set()
                self.desk.tell.remote(None)
                thread.join()
                if self._spares:
                    self._spares.close()
                if self._group:  # it outlives a controller that was killed
                    ray.util.remove_placement_group(self._group)

    def _interrupt(self, *_: object) -> None:
        """Before the first step there is nothing to save."""
        if self.is_interrupted or not self._spares:
            raise KeyboardInterrupt
        self.is_interrupted = True

    def _watch(self, is_over: threading.Event) -> None:
        """A worker waits for this thread at each evaluation, so it must outlast any error."""
        is_last = False
        while not is_last:
            is_last = is_over.is_set()
            try:
                events = ray.get(self.desk.collect.remote(self._order))
            except ray.exceptions.RayActorError:  # the cluster is going down
                return
            except Exception as error:
                self.error = self.error or error
                ray.kill(self.desk)  # which fails the workers, since no order can reach them
                return
            for event in events:
                with self._pausing_on_error():
                    self._handle(event)
            with self._pausing_on_error():
                if self._order == "go on" and not is_last and self._wants_pause():
                    self._order = "pause"
                self._kill_if_stalled()

    @contextmanager
    def _pausing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            if self._order == "go on":
                self._order = "pause"

    def _kill_if_stalled(self) -> None:
        if self._is_preparing():
            self._stalls.see_progress(time.monotonic())
        elif not self.stall and (found := self._stalls.culprit(time.monotonic())):
            rank, self.stall = found
            ray.kill(self._workers[rank])

    def _handle(self, event: Any) -> None:
        match event:
            case logging.LogRecord():
                logging.getLogger(event.name).handle(event)
            case Arrived(rank, worker, group):
                self._workers[rank], self._group = worker, group
            case Sign() if event.rank in self._workers:
                self._stalls.see(event, time.monotonic())
            case Left(rank):
                self._stalls.forget(rank)
            case dict():
                self._spares = self._spares or self._ask()
                self._stalls.see_progress(time.monotonic())
                try:
                    self._show(event)
                except GivenUp:
                    self._order = "give up"

    def _wants_pause(self) -> bool:
        if self.is_interrupted:
            log.info("Saving a checkpoint after this step. Ctrl-C again stops at once.")
            return True
        if self._granted_at is None and self._spares and self._spares.granted():
            self._granted_at = time.monotonic()
            self._spares.close()  # it may be a lost replica's room, and the step needs that
        return bool(self._granted_at and time.monotonic() > self._granted_at + _SETTLING_SECONDS)
