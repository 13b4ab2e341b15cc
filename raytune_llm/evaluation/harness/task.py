"""The eval task that runs a suite of lm-eval's on one model, and reads its metrics."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.utils import handle_non_serializable

from raytune_llm.errors import UserError, first_line
from raytune_llm.evaluation.harness.encoder import Encoder
from raytune_llm.evaluation.harness.model import BatchModel
from raytune_llm.evaluation.harness.suite import Suite
from raytune_llm.evaluation.task import Aggregate, BatchRunner, Metrics
from raytune_llm.storage.location import Location


@dataclass(frozen=True)
class HarnessTask:
    suite: Suite
    encoder: Encoder

    def run(self, run_batch: BatchRunner, folder: Location) -> Metrics:
        model = BatchModel(self.encoder, self.suite.tasks.values(), run_batch)
        try:
            results = self.suite.evaluate(model)
        except Exception as error:  # a task is a program, and can raise anything
            if model.is_running or isinstance(error, UserError):
                raise
            raise UserError(
                f"lm-eval cannot ask or score {self.suite.config.benchmark.task}. "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error
        samples = results.pop("samples")
        del results["configs"]  # a task's `dataset_kwargs` may hold a token
        (folder / "results.json").write(_json(results, indent=2))
        lines = (_json({"task": name} | each) for name, own in samples.items() for each in own)
        (folder / "samples.jsonl").write(b"".join(lines))
        return dict(self._metrics(results["results"], samples))

    def _metrics(self, results: Any, samples: Any) -> Iterator[tuple[str, Any]]:
        """Each question's value where lm-eval takes their mean, and else lm-eval's own figure."""
        for name in (*self.suite.loaded["groups"], *self.suite.tasks):
            figures = results.get(name, {})
            for key, figure in figures.items():
                metric, _, filter = key.partition(",")
                if not filter or metric.endswith("_stderr") or not _is_number(figure):
                    continue
                values = math.isfinite(figure) and self._averaged(name, metric, filter, samples)
                label = f"{name}/{key.removesuffix(',none')}"
                yield label, values or Aggregate(float(figure), figures["sample_len"])

    def _averaged(self, name: str, metric: str, filter: str, samples: Any) -> list[float | None]:
        """The questions' values, if the figure of this task or group is their plain mean."""
        names = [name]
        if (group := self.suite.loaded["groups"].get(name)) is not None:
            rules = [each for each in group.aggregate_metric_list if each.metric == metric]
            if not all(each.weight_by_size for each in rules):
                return []
            names = [each.task_name for each in group.get_all_tasks()]
        if any(self.suite.tasks[n].aggregation().get(metric, mean) is not mean for n in names):
            return []
        values = [s.get(metric) for n in names for s in samples.get(n, ()) if s["filter"] == filter]
        if not all(each is None or _is_number(each) for each in values):
            return []
        return [None if each is None else float(each) for each in values]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _json(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=handle_non_serializable)
    return f"{text}\n".encode(errors="backslashreplace")
