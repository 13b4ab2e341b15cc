"""A trial as Ray Tune runs it: the driver of one run, which reports at each evaluation.

    step() --go on--> the thread of the run --an evaluation, or its end--> step() returns

The run waits at each evaluation for Tune's verdict, so a stopped trial takes no further step.
"""

import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray
from ray import tune

from raytune_llm.cluster.events import EventQueue, RunCancelled
from raytune_llm.cluster.failures import find_cause
from raytune_llm.cluster.placement import NoRoom, Placement
from raytune_llm.cluster.restarts import RestartLoop
from raytune_llm.cluster.warm_worker import WarmRestartLoop, WarmWorkerHandle
from raytune_llm.cluster.worker import TrainingData, WorkerSpec
from raytune_llm.errors import UserError, first_line, redact
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.trackers import TrackerEnvironment, tracked

SCORE, SHARE = "score", "share"

_SECONDS_TO_GIVE_UP = 30


class TrialSpec(NamedTuple):
    run: Run
    worker: WorkerSpec
    placement: Placement
    data: TrainingData
    metric: str
    trackers: TrackerEnvironment


class TrialTrainable(tune.Trainable):
    """Tune reuses its process, and so its event queue and its one worker."""

    def setup(self, config: dict[str, Any]) -> None:
        self._stack = ExitStack()
        self._queue = self._stack.enter_context(closing(EventQueue()))
        self._worker: WarmWorkerHandle | None = None
        self._thread: threading.Thread | None = None

    def step(self) -> dict[str, Any]:
        if self._thread is None:
            self._reports: SimpleQueue[dict[str, Any]] = SimpleQueue()
            self._verdicts: SimpleQueue[bool] = SimpleQueue()
            self._is_wanted = True
            self._began: float | None = None  # when its loop did
            spec = ray.get(self.config["spec"])
            self._thread = threading.Thread(target=self._run, args=[spec], daemon=True)
            self._thread.start()
        else:
            self._verdicts.put(True)
        return self._reports.get() | {"began": self._began}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return self._give_up()

    def cleanup(self) -> None:
        self._give_up()
        if self._worker:
            self._worker.close()
        self._stack.close()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The run has its own."""

    def _give_up(self) -> bool:
        thread, self._thread = self._thread, None
        if thread:
            self._is_wanted = False
            self._verdicts.put(False)
            thread.join(_SECONDS_TO_GIVE_UP)
        return not (thread and thread.is_alive())

    def _run(self, spec: TrialSpec) -> None:
        last: dict[str, Any] = {}
        try:
            if spec.run.job.config.reports.trackers:
                spec.trackers.adopt()
            is_stop = partial(find_cause, kind=RunCancelled)
            with tracked(spec.run.job, spec.data.plan.run_id, is_stop) as report:

                def show(record: Record) -> None:
                    report(record)
                    last.update(self._see(record, spec.metric))

                self._restart_loop(spec, show).run_until_finished(spec.data)
            score = spec.run.finish().get(spec.metric)
            if score is None:
                raise UserError(f"Its {spec.metric} is not finite, or was not reported.")
            self._reports.put(last | {SCORE: score, "is_saved": True, "done": True})
        except Exception as error:
            mistake = find_cause(error, UserError)
            reason = redact(str(mistake or first_line(error)))
            reason = reason.removesuffix(redact(spec.run.way_back))
            self._reports.put(
                {"reason": reason, "no_room": isinstance(error, NoRoom), "done": True}
            )

    def _restart_loop(self, spec: TrialSpec, show: Any) -> RestartLoop:
        parts = spec.run, spec.worker, spec.placement, self._queue, show
        if spec.placement.workers > 1:
            return RestartLoop(*parts)
        timeout = spec.run.job.config.cluster.resource_timeout
        self._worker = self._worker or WarmWorkerHandle(spec.placement.per_worker, timeout)
        return WarmRestartLoop(*parts, worker=self._worker)

    def _see(self, record: Record, metric: str) -> dict[str, Any]:
        """Raises RunCancelled. The last evaluation is reported once the model is saved."""
        step, total = record["current_steps"], record["total_steps"]
        if self._began is None:
            self._began = time.time() - record["loop_seconds"]
        if not self._is_wanted:
            raise RunCancelled
        if metric not in record or not step:
            return {}
        if record[metric] is None:
            self._reports.put(
                {"reason": f"Its {metric} is not finite at step {step}.", "done": True}
            )
            raise RunCancelled
        found = {"step": step, SHARE: step / total, SCORE: record[metric]}
        if step < total:
            self._reports.put(found)
            if not self._verdicts.get():
                raise RunCancelled
        return found
