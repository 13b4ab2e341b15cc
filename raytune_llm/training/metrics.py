"""Turning each step's metrics into the lines of trainer_log.jsonl, and into live progress."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean

from raytune_llm.training.learner import Metrics
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import Record, RunFolder


@dataclass
class MetricsLogger:
    plan: Plan
    folder: RunFolder | None  # only on rank 0, which writes the log
    on_record: Callable[[Record], None]  # gets every step's record, logged or not
    started: float = field(default_factory=time.perf_counter)
    unlogged: list[Metrics] = field(default_factory=list)  # of the steps since the last line
    last: Record = field(default_factory=dict)  # the last line

    def add(self, step: int, epoch: float, metrics: Metrics, exact: Record, logs: bool) -> Record:
        """The step's record, which becomes a line of the log if `logs`.

        `metrics` are averaged over the steps since the last line; `exact` is written as it is.
        """
        self.unlogged.append(metrics)
        record = self._progress(step, epoch) | mean_of(self.unlogged) | without_nans(exact)
        if self.folder:
            if logs:
                self.folder.append(record)
            self.on_record(
                record | {"logged": logs, "loop_seconds": time.perf_counter() - self.started}
            )
        if logs:
            self.unlogged.clear()
            self.last = record
        return record

    def amend(self, exact: Record) -> Record:
        """Adds to the last line of the log, and returns it."""
        self.last = self.last | without_nans(exact)
        if self.folder:
            self.folder.flush()
            lines = map(json.dumps, [*self.folder.records()[:-1], self.last])
            self.folder.replace_log("".join(f"{line}\n" for line in lines).encode())
        return self.last

    def _progress(self, step: int, epoch: float) -> Record:
        elapsed, taken = time.perf_counter() - self.started, step - self.plan.steps_done
        remaining = elapsed / taken * (self.plan.total_steps - step) if taken else 0
        return {
            "current_steps": step,
            "total_steps": self.plan.total_steps,
            "epoch": round(epoch, 4),
            "elapsed_time": str(timedelta(seconds=round(elapsed))),
            "remaining_time": str(timedelta(seconds=round(remaining))),
        }


def mean_of(metrics: Sequence[Metrics]) -> Metrics:
    """For each metric, the mean of its finite values."""
    values: dict[str, list[float]] = {}
    for each in metrics:
        for name, value in each.items():
            if math.isfinite(value):
                values.setdefault(name, []).append(value)
    return {name: fmean(found) for name, found in values.items()}


def without_nans(record: Record) -> Record:
    """With None for each value that is not finite, since JSON has no NaN or infinity."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
