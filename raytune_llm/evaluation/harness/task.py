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
            figures, task = results.get(name, {}), self.suite.tasks.get(name)
            for key, figure in figures.items():
                metric, _, filter = key.partition(",")
                if not filter or metric.endswith("_stderr") or not _is_number(figure):
                    continue
                label = f"{name}/{key.removesuffix(',none')}"
                values = [s.get(metric) for s in samples.get(name, ()) if s["filter"] == filter]
                is_mean = task is not None and task.aggregation().get(metric, mean) is mean
                if (
                    is_mean
                    and math.isfinite(figure)
                    and all(each is None or _is_number(each) for each in values)
                ):
                    yield label, [None if each is None else float(each) for each in values]
                else:
                    yield label, Aggregate(float(figure), figures["sample_len"])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _json(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=handle_non_serializable)
    return f"{text}\n".encode(errors="backslashreplace")
