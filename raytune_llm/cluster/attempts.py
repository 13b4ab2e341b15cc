"""Starting workers again and again, until the run is finished.

Each attempt is a TorchTrainer. Its own restarts would also repeat a user's mistake, wait for ever
for nodes, lose the steps since the last checkpoint when it resizes, and end with its controller.
"""

import logging
import math
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

from raytune_llm.cluster.desk import GivenUp, Promise
from raytune_llm.cluster.failures import describe_fault, find_cause
from raytune_llm.cluster.placement import Placement, Spares, reserved
from raytune_llm.cluster.supervisor import Show, Supervisor
from raytune_llm.cluster.trainer import fit
from raytune_llm.cluster.worker import Assignment, Course, train_on_worker
from raytune_llm.errors import MicroBatchTooLarge, UserError, redact
from raytune_llm.models.budgets import micro_batch_tokens
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import RAY_LOG

log = logging.getLogger(__name__)

_SECONDS_TO_GRANT = 5  # a busy cluster takes over a second to grant room that is free


@dataclass
class Attempts:
    run: Run
    assignment: Assignment
    placement: Placement
    desk: Any
    show: Show
    course: Course | None = None
    # Without a course, this runs while the first workers start. It hands them one when it can.
    prepare: Callable[[Callable[[Course], None]], Course] | None = None
    failures: int = 0

    def __post_init__(self) -> None:
        self._settings = self.run.job.config.cluster
        self._team = [self.placement.per_worker] * self._settings.sequence_parallel_size

    def until_finished(self) -> None:
        workers = self._count_workers()
        if self.placement.fewest < self.placement.workers:
            log.info("Starting on %d worker(s).", workers)
        while not self._attempt(workers):
            plan, workers = self._go_back(), self._count_workers()
            log.info("Going on from step %d, on %d worker(s).", plan.steps_done, workers)

    def _go_back(self) -> Plan:
        """To the last checkpoint."""
        assert self.course
        self.course = self.course._replace(plan=self.run.after_restart(self.course.plan))
        return self.course.plan

    def _count_workers(self) -> int:
        fewest = self.placement.fewest
        with reserved(self.placement.worker_bundles, self._settings.resource_timeout):
            if fewest == self.placement.workers:
                return fewest
            with closing(self._ask_for_more(fewest)) as spares:
                spares.wait(_SECONDS_TO_GRANT)
                return fewest + spares.granted() * len(self._team)

    def _ask_for_more(self, workers: int) -> Spares:
        return Spares(self._team, (self.placement.workers - workers) // len(self._team))

    def _attempt(self, workers: int) -> bool:
        ask = partial(self._ask_for_more, workers)
        supervisor = Supervisor(
            self.desk, self.show, self._settings.stall_timeout, ask, lambda: self.course is None
        )
        try:
            with supervisor.watching():
                is_finished = self._fit(workers)
        except Exception as error:
            if supervisor.is_interrupted:  # the signal may have reached the workers too
                raise KeyboardInterrupt from None
            if supervisor.error:
                raise supervisor.error from None
            if self.course is None:  # it is not the workers that failed
                raise
            self._prepare_another(error, supervisor.stall)
            return False
        if (supervisor.is_interrupted or supervisor.error) and not is_finished:
            log.info("Saved %s. %s", self._go_back().checkpoint, self.run.way_back)
            raise supervisor.error or KeyboardInterrupt
        if supervisor.error:
            raise supervisor.error
        return is_finished

    def _fit(self, workers: int) -> bool:
        promise = Promise(self.desk)

        def meanwhile() -> None:
            if self.course:
                promise.keep(self.course)
            elif self.prepare:
                self.course = self.prepare(promise.keep)

        work = partial(train_on_worker, self.assignment, promise.wait, self.desk)
        return fit(work, meanwhile, workers, self.placement, self._settings.stall_timeout)

    def _prepare_another(self, error: Exception, stall: str | None) -> None:
        """Raises if another attempt could not help."""
        if too_large := find_cause(error, MicroBatchTooLarge):
            self._halve_passes(too_large.args[0])
            return
        if find_cause(error, WorkerGroupStartupTimeoutError):  # another job was quicker
            return
        if find_cause(error, GivenUp) or not (fault := stall or describe_fault(error)):
            raise error
        trace = redact("".join(traceback.format_exception(error)))
        logging.getLogger("ray").warning("An attempt failed.\n%s", trace)
        self.failures, most = self.failures + 1, self._settings.max_failures
        if 0 <= most < self.failures:
            raise UserError(
                f"{fault}\nThat is fault {self.failures}, and `max_failures` is {most}. See "
                f"{self.run.folder.location / RAY_LOG}. {self.run.way_back}"
            ) from None
        log.warning("%s Restarting (fault %d).", fault, self.failures)
        if find_cause(error, ray.exceptions.OutOfMemoryError):  # Ray ended it, to save its node
            self._halve_passes(math.inf)
        if not self._settings.num_workers:  # the default was all that there was, and still is
            self.placement = replace(self.placement, fewest=len(self._team))

    def _halve_passes(self, tokens: float) -> None:
        job = self.assignment.job
        budget = micro_batch_tokens(self.assignment.uses_gpu, job.config)
        half = max(int(min(tokens, budget)) // 2, 1)
        if half == budget:
            raise UserError("Out of memory, even in the smallest passes. See `raytune-llm check`.")
        log.warning("Out of memory, so `max_tokens_per_pass` is now %d.", half)
        config = replace(job.config, batch=replace(job.config.batch, max_tokens_per_pass=half))
        self.assignment = replace(self.assignment, job=replace(job, config=config))
