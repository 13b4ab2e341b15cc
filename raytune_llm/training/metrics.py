"""Turning each step's figures into the lines of trainer_log.jsonl, and into what is shown."""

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
    folder: RunFolder | None  # only the first worker writes
    show: Callable[[Record], None]
    started: float = field(default_factory=time.perf_counter)
    unlogged: list[Metrics] = field(default_factory=list)  # of the steps since the last line

    def add(self, step: int, epoch: float, metrics: Metrics, own: Record, logs: bool) -> Record:
        """`metrics` are averaged over the steps since the last line. `own` belongs to this one."""
        self.unlogged.append(metrics)
        record = self._position(step, epoch) | mean_of(self.unlogged) | without_nans(own)
        if self.folder:
            if logs:
                self.folder.append(record)
            self.show(record | {"logged": logs, "loop_seconds": time.perf_counter() - self.started})
        if logs:
            self.unlogged.clear()
        return record

    def _position(self, step: int, epoch: float) -> Record:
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
    """Of the values that are finite."""
    values: dict[str, list[float]] = {}
    for each in metrics:
        for name, value in each.items():
            if math.isfinite(value):
                values.setdefault(name, []).append(value)
    return {name: fmean(found) for name, found in values.items()}


def without_nans(record: Record) -> Record:
    """JSON has no way to write them but null."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
