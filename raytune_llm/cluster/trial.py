"""A trial as Ray Tune runs it: the driver of one run, which reports at each evaluation.

    step() --go on--> the thread of the run --an evaluation, or its end--> step() returns

The run waits at each evaluation for Tune's verdict, so a stopped trial takes no further step.
"""

import threading
import time
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray
from ray import tune

from raytune_llm.cluster.attempts import Attempts
from raytune_llm.cluster.desk import GivenUp, new_desk
from raytune_llm.cluster.failures import find_cause
from raytune_llm.cluster.placement import Placement
from raytune_llm.cluster.reserve import NoRoom
from raytune_llm.cluster.solo import Solo, SoloAttempts
from raytune_llm.cluster.worker import Assignment, Course
from raytune_llm.errors import UserError, first_line
from raytune_llm.redaction import redact
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.trackers import TrackerEnvironment, tracked

SCORE, SHARE = "score", "share"

_SECONDS_TO_GIVE_UP = 30


class Work(NamedTuple):
    run: Run
    assignment: Assignment
    placement: Placement
    course: Course
    metric: str
    trackers: TrackerEnvironment


class TrialDriver(tune.Trainable):
    """Tune reuses its process, and so its desk and its one worker."""

    def setup(self, config: dict[str, Any]) -> None:
        self._stack = ExitStack()
        self._desk = self._stack.enter_context(new_desk())
        self._solo: Solo | None = None
        self._thread: threading.Thread | None = None

    def step(self) -> dict[str, Any]:
        if self._thread is None:
            self._reports: SimpleQueue[dict[str, Any]] = SimpleQueue()
            self._verdicts: SimpleQueue[bool] = SimpleQueue()
            self._is_wanted = True
            self._began: float | None = None  # when its loop did
            work = ray.get(self.config["work"])
            self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
            self._thread.start()
        else:
            self._verdicts.put(True)
        return self._reports.get() | {"began": self._began}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return self._give_up()

    def cleanup(self) -> None:
        self._give_up()
        if self._solo:
            self._solo.close()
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

    def _run(self, work: Work) -> None:
        last: dict[str, Any] = {}
        try:
            if work.run.job.config.reports.trackers:
                work.trackers.adopt()
            is_stop = partial(find_cause, kind=GivenUp)
            with tracked(work.run.job, work.course.plan.run_id, is_stop) as report:

                def show(record: Record) -> None:
                    report(record)
                    last.update(self._see(record, work.metric))

                self._attempts(work, show).until_finished()
            score = work.run.finish().get(work.metric)
            if score is None:
                raise UserError(f"Its {work.metric} is not finite, or was not reported.")
            self._reports.put(last | {SCORE: score, "is_saved": True, "done": True})
        except Exception as error:
            mistake = find_cause(error, UserError)
            reason = redact(str(mistake or first_line(error)))
            reason = reason.removesuffix(redact(work.run.way_back))
            self._reports.put(
                {"reason": reason, "no_room": isinstance(error, NoRoom), "done": True}
            )

    def _attempts(self, work: Work, show: Any) -> Attempts:
        parts = work.run, work.assignment, work.placement, self._desk, show, work.course
        if work.placement.workers > 1:
            return Attempts(*parts)
        timeout = work.run.job.config.cluster.resource_timeout
        self._solo = self._solo or Solo(work.placement.per_worker, timeout)
        return SoloAttempts(*parts, solo=self._solo)

    def _see(self, record: Record, metric: str) -> dict[str, Any]:
        """Raises GivenUp. The last evaluation is reported once the model is saved."""
        step, total = record["current_steps"], record["total_steps"]
        if self._began is None:
            self._began = time.time() - record["loop_seconds"]
        if not self._is_wanted:
            raise GivenUp
        if metric not in record or not step:
            return {}
        if record[metric] is None:
            self._reports.put(
                {"reason": f"Its {metric} is not finite at step {step}.", "done": True}
            )
            raise GivenUp
        found = {"step": step, SHARE: step / total, SCORE: record[metric]}
        if step < total:
            self._reports.put(found)
            if not self._verdicts.get():
                raise GivenUp
        return found
