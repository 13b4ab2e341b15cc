"""The restart loop: it starts one group of workers after another until the run is finished.

    count workers --> TorchTrainer.fit(), on a thread --> finished: return
          ^                 | events    ^ commands    --> paused, to change nodes -+
          |                 v           |             --> failed: RestartPolicy ---+--> raise
          |              Monitor, on this thread                                   |
          +-------------------------- rewind to the last checkpoint <--------------+

When a worker dies, Ray Train stops the others and `fit()` raises. `RestartPolicy` takes that for a
fault and counts it against `max_failures`. The loop then waits for resources and starts new
workers, which load the last checkpoint and repeat the steps since. A worker that stalls is killed
by the monitor, and goes the same way. If a worker's node is being drained, or there is room for
more workers, they pause at a checkpoint, and no step is lost. The encoded data and the deployments
are kept throughout.

Ray Train's own `FailureConfig` would also repeat a user's mistake, wait for ever for nodes, lose
the steps since the last checkpoint when it resizes, and not survive its own controller.
"""

import logging
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import ray

from raytune_llm.cluster import trainer
from raytune_llm.cluster.events import EventQueue
from raytune_llm.cluster.failures import RestartPolicy
from raytune_llm.cluster.monitor import Monitor, OnRecord
from raytune_llm.cluster.reservations import ScaleUpRequest, reserved
from raytune_llm.cluster.worker import TrainingData, WorkerSpec, train_fn
from raytune_llm.errors import StorageOutage
from raytune_llm.models.budgets import micro_batch_tokens
from raytune_llm.placement.layout import Placement
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import RAY_LOG

log = logging.getLogger(__name__)

_SECONDS_TO_GRANT = 5  # a busy cluster takes over a second to grant resources that are free


class WorkerGroups:
    """Starts and stops one group of workers at a time, and adapts the next to a failure."""

    monitor_class = Monitor
    spec: WorkerSpec
    placement: Placement
    queue: EventQueue
    on_record: OnRecord
    _group: tuple[Future[bool], Monitor] | None

    def fit(self, spec: ray.ObjectRef, workers: int) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        """Stop the workers, if any are running."""
        if self._group:
            (fit, monitor), self._group = self._group, None
            monitor.close(fit)

    def count_workers(self) -> int:
        """Wait for the resources of the minimum number, and add as many more as fit now."""
        placement, group_size = self.placement, self._settings.sequence_parallel_size
        if (self._policy.failures or self._was_drained) and not self._settings.num_workers:
            # The default count was all that the cluster had, and it may have lost a node since.
            placement = replace(
                placement, min_workers=max(group_size, placement.workers_for_memory)
            )
        with reserved(placement.worker_bundles, self._settings.resource_timeout):
            if placement.min_workers == placement.workers:
                return placement.workers
            with closing(self._request_more_workers(placement.min_workers)) as more:
                more.wait(_SECONDS_TO_GRANT)
                return placement.min_workers + more.granted() * group_size

    def _prepare(self, advice: str) -> None:
        """`advice` ends the message when the faults are too many."""
        self.spec = replace(self.spec, gpu_share=self.placement.worker_share)
        config = self.spec.job.config
        self._settings = config.cluster
        self._policy = RestartPolicy(
            max_failures=self._settings.max_failures,
            micro_batch_tokens=micro_batch_tokens(self.spec.uses_gpu, config),
            advice=advice,
        )
        self._group = None
        self._was_drained = False

    def _start_group(self, workers: int) -> None:
        fit: Future[bool] = Future()
        spec = ray.put(self.spec)  # pickled on this thread, which goes on to use its tokenizer

        def run_fit() -> None:
            try:
                fit.set_result(self.fit(spec, workers))
            except BaseException as error:
                fit.set_exception(error)
            # Once the group is closed Ray may have shut down, and any call would start a cluster.
            if self._group and self._group[0] is fit:
                self.queue.put_async(None)  # wakes the monitor

        more = partial(self._request_more_workers, workers)
        self._group = (
            fit,
            self.monitor_class(self.queue, self.on_record, self._settings.stall_timeout, more),
        )
        # Off the main thread, `fit()` also leaves the handling of Ctrl-C to us.
        threading.Thread(target=run_fit, daemon=True).start()

    def _on_failure(self, error: Exception, monitor: Monitor) -> None:
        tokens = monitor.micro_batch_tokens or self._policy.micro_batch_tokens
        self._policy.micro_batch_tokens = tokens
        self._policy.on_failure(error, monitor.stall, monitor.is_drained)
        config = self.spec.job.config
        if self._policy.micro_batch_tokens < tokens:
            batch = replace(config.batch, max_tokens_per_pass=self._policy.micro_batch_tokens)
            config = replace(config, batch=batch)
        if self._policy.needs_checkpointing:
            config = replace(config, forward=replace(config.forward, gradient_checkpointing=True))
        self.spec = replace(self.spec, job=replace(self.spec.job, config=config))

    def _request_more_workers(self, workers: int) -> ScaleUpRequest:
        """Up to the most of the `num_workers` range, in whole sequence-parallel groups."""
        size = self._settings.sequence_parallel_size
        groups = (self.placement.workers - workers) // size
        return ScaleUpRequest([self.placement.per_worker] * size, groups)


@dataclass
class RestartLoop(WorkerGroups):
    """A subclass may run its workers another way, by overriding `count_workers` and `fit`."""

    run: Run
    spec: WorkerSpec
    placement: Placement
    queue: EventQueue
    on_record: OnRecord

    def __post_init__(self) -> None:
        self._prepare(f"See {self.run.folder.location / RAY_LOG}. {self.run.resume_hint}")

    def start(self) -> None:
        """Start the first workers now, so that they import while the caller reads the data."""
        workers = self.count_workers()
        if self.placement.min_workers < self.placement.workers:
            log.info("Starting on %d worker(s).", workers)
        self._start_group(workers)

    def run_until_finished(self, data: TrainingData) -> None:
        self.spec = replace(self.spec, data=data)
        if not self._group:
            self.start()
        while not self._wait_for_group():
            plan, workers = self._rewind_through_outages(), self.count_workers()
            log.info("Continuing from step %d, on %d worker(s).", plan.steps_done, workers)
            self._start_group(workers)

    def fit(self, spec: ray.ObjectRef, workers: int) -> bool:
        """Run one group of workers on that `WorkerSpec`. True if it finished, False if paused."""
        train = partial(train_fn, spec, self.queue)
        return trainer.fit(train, workers, self.placement.per_worker, self._settings.stall_timeout)

    def _wait_for_group(self) -> bool:
        """True if the run is finished, and False if it needs new workers. Raises if it must end."""
        assert self._group
        fit, monitor = self._group
        try:
            with closing(self):
                monitor.watch(fit)
            self._was_drained |= monitor.is_drained
            is_finished = fit.result()
        except Exception as error:
            if monitor.is_interrupted:  # the signal may have reached the workers too
                raise KeyboardInterrupt from None
            if monitor.error:
                raise monitor.error from None
            if not (fit.done() and fit.exception() is error):  # the event queue's, not theirs
                raise
            self._on_failure(error, monitor)
            return False
        if not is_finished and (monitor.is_interrupted or monitor.error):
            log.info("Saved %s. %s", self._rewind().checkpoint, self.run.resume_hint)
            raise monitor.error or KeyboardInterrupt
        if monitor.error:
            raise monitor.error
        return is_finished

    def _rewind(self) -> Plan:
        """Make the next workers start from the last checkpoint."""
        assert self.spec.data
        plan = self.run.after_restart(self.spec.data.plan)
        self.spec = replace(self.spec, data=self.spec.data._replace(plan=plan))
        return plan

    def _rewind_through_outages(self) -> Plan:
        """The store may still be down. Each wait for it that ends in vain is one more fault."""
        while True:
            try:
                return self._rewind()
            except StorageOutage as outage:
                self._policy.on_failure(outage)
