"""The Ray side of a `TrainingClient`: a run's workers, which serve calls until they are closed.

    driver --call--> Mailbox <--next call-- every worker
           <-reply--         <--reply------ rank 0

Their logs and heartbeats go through the event queue, as in a run. After a failure, the next call
starts new workers.
"""

import asyncio
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar

import ray
import ray.train
from ray import cloudpickle

from raytune_llm.cluster import trainer
from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.events import EventQueue, Reporter
from raytune_llm.cluster.failures import describe_fault, find_cause, user_errors_unwrapped
from raytune_llm.cluster.launch import place_on_gpus
from raytune_llm.cluster.monitor import Monitor
from raytune_llm.cluster.restarts import WorkerGroups
from raytune_llm.cluster.worker import WorkerSpec, ranks_in_trainer, worker_context
from raytune_llm.config.train_config import zero_config
from raytune_llm.console import divert_output
from raytune_llm.errors import Refusal, UserError, WorkersLost, first_line
from raytune_llm.nodes import find_capacity, on_node, this_node
from raytune_llm.placement.planner import place_without_memory, uses_gpus
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 20


@ray.remote
class _Mailbox:
    """Calls are numbered. They and their replies are bytes, so it imports none of their classes."""

    def __init__(self) -> None:
        self._calls: dict[int, asyncio.Future[bytes]] = defaultdict(asyncio.Future)
        self._replies: dict[int, asyncio.Future[bytes]] = defaultdict(asyncio.Future)

    async def call(self, number: int, call: bytes) -> bytes:
        self._calls[number].set_result(call)
        reply = await self._replies[number]
        del self._calls[number], self._replies[number]
        return reply

    async def next_call(self, number: int) -> bytes:
        return await self._calls[number]

    async def reply(self, number: int, reply: bytes) -> None:
        self._replies[number].set_result(reply)


def _serve(spec_reference: ray.ObjectRef, plan: Plan, queue: EventQueue, mailbox: Any) -> bool:
    """What `TorchTrainer` calls on each worker."""
    spec: WorkerSpec = ray.get(spec_reference)
    ranks = ranks_in_trainer()
    reporter = Reporter(queue, ranks.rank)
    with reporter.reporting(spec.job.config.cluster.stall_timeout):
        context = worker_context(spec, reporter, ranks)
        from raytune_llm.client.session import open_session

        with open_session(spec.job, plan, context) as session:
            for number in count():
                name, arguments = cloudpickle.loads(ray.get(mailbox.next_call.remote(number)))
                if name is None:
                    break
                try:
                    reply = getattr(session, name)(*arguments)
                except Refusal as refusal:
                    reply = refusal
                context.comm.barrier()  # the reply says that every worker is done
                if context.comm.is_rank0:
                    mailbox.reply.remote(number, cloudpickle.dumps(reply))
    return True


class _CallMonitor(Monitor):
    """It never pauses the workers, since they have nowhere to save."""

    def wait_for(self, reply: Future[bytes], fit: Future[bool]) -> None:
        self._stalls.on_progress(monotonic())  # waiting for a call is no stall
        either: list[Future[Any]] = [reply, fit]
        while True:
            is_over = wait(either, _POLL_SECONDS, FIRST_COMPLETED).done
            self._poll(timeout=0)
            if is_over:
                return
            self._kill_stalled_worker()


class _Connection:
    """Clients share one connection to Ray, which the last to close ends."""

    _users = 0
    _stack: ClassVar[ExitStack] = ExitStack()

    @classmethod
    @contextmanager
    def held(cls) -> Iterator[None]:
        if not cls._users:
            cls._stack.enter_context(connected(dashboard=False))
        cls._users += 1
        try:
            yield
        finally:
            cls._users -= 1
            if not cls._users:
                cls._stack.close()


class ClientWorkers(WorkerGroups):
    monitor_class = _CallMonitor

    def __init__(self, job: Job, plan: Plan) -> None:
        with tempfile.NamedTemporaryFile(
            prefix="raytune-llm-", suffix=".log", delete=False
        ) as file:
            self._log = Path(file.name)
        log.info("Starting. Ray's own output goes to %s.", self._log)
        self._plan, self._mailbox = plan, None
        with self._quiet(), user_errors_unwrapped(), ExitStack() as stack:
            stack.enter_context(_Connection.held())
            capacity = find_capacity()
            self.placement = place_without_memory(job.config, capacity)
            if uses_gpus(job.config, capacity):
                job, self.placement = place_on_gpus(job, capacity, plan.longest_group)
            log.info("Running a client with %s.", self.placement.describe())
            self.queue = stack.enter_context(closing(EventQueue()))
            deployments = None
            if self.placement.roles:
                from raytune_llm.cluster.deploy import deployed  # slow, and most clients need none

                deployments = stack.enter_context(deployed(job, self.placement))
                deployments.wait_until_running()
            self.spec = WorkerSpec(
                job=job,
                uses_gpu="GPU" in self.placement.per_worker,
                zero_config=zero_config(job.config),
                deployments=deployments.address if deployments else None,
                lock=None,
                driver_node=this_node(),
            )
            self.on_record = lambda record: None
            self._prepare(advice=f"See {self._log}.")
            self._stack = stack.pop_all()

    def call(self, name: str, *arguments: Any) -> Any:
        """A method of `Session`. Raises `WorkersLost` if the next call will find new workers."""
        call = cloudpickle.dumps((name, arguments))
        with self._quiet(), user_errors_unwrapped():
            try:
                while not self._group:
                    self._start()
                reply = self._exchange(call)
            except BaseException:
                self._stop()
                raise
        if isinstance(reply, Refusal):
            raise reply
        return reply

    def fit(self, spec: ray.ObjectRef, workers: int) -> bool:
        serve = partial(_serve, spec, self._plan, self.queue, self._mailbox)
        return trainer.fit(serve, workers, self.placement.per_worker, self._settings.stall_timeout)

    def shut_down(self) -> None:
        with self._quiet(), self._stack:
            if not ray.is_initialized():  # the user has shut it down
                self._group = None
                self._stack.pop_all()
            elif self._group and self._mailbox:
                self._mailbox.call.remote(next(self._numbers), cloudpickle.dumps((None, ())))
                wait([self._group[0]], _CLOSING_SECONDS)
                self._stop()

    def _start(self) -> None:
        """Workers that fail while they load have lost nothing, so a fault here is only retried."""
        workers = self.count_workers()
        self._mailbox = _Mailbox.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]
        self._numbers = count()
        self._start_group(workers)
        with suppress(WorkersLost):
            self._exchange(cloudpickle.dumps(("vocabulary", ())), is_starting=True)

    def _exchange(self, call: bytes, is_starting: bool = False) -> Any:
        assert self._group and self._mailbox
        fit, monitor = self._group
        assert isinstance(monitor, _CallMonitor)
        reply = self._mailbox.call.remote(next(self._numbers), call).future()
        monitor.wait_for(reply, fit)
        if reply.done() and not reply.exception():
            return cloudpickle.loads(reply.result())
        error = fit.exception() if fit.done() else reply.exception()
        assert isinstance(error, Exception)
        self._stop()
        cause = monitor.stall or describe_fault(error)
        try:
            self._on_failure(error, monitor)
        except Exception as final:  # a mistake, a bug, or a fault too many
            self._policy.failures += 1  # a loop that catches `WorkersLost` must end some time
            if is_starting or cause or 0 <= self._policy.max_failures < self._policy.failures:
                raise
            mistake = find_cause(final, UserError)
            raise WorkersLost(str(mistake or f"The workers failed: {first_line(final)}")) from final
        raise WorkersLost(cause or "The workers ran out of memory.")

    def _stop(self) -> None:
        self.close()
        if self._mailbox:
            ray.kill(self._mailbox)
            self._mailbox = None
            with suppress(ray.exceptions.RayError):
                for _ in range(2):  # Ray would complain of events that are not acknowledged
                    self.queue.get("continue", 0)

    def _quiet(self) -> AbstractContextManager[None]:
        return divert_output(self._log)
