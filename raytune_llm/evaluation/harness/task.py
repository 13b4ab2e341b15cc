"""The eval task that runs a suite of lm-eval's on one model, and reads its metrics."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from traceback import extract_tb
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

_SAMPLES_FILE = "samples.jsonl"


@dataclass(frozen=True)
class HarnessTask:
    suite: Suite
    encoder: Encoder

    def run(self, run_batch: BatchRunner, folder: Location) -> Metrics:
        model = BatchModel(self.encoder, self.suite.tasks.values(), run_batch)
        try:
            results = self.suite.evaluate(model)
        except BaseException as error:  # a task is a program, and can raise anything
            if model.has_responded:  # also on Ctrl-C, since some tasks take long to score
                _write_samples(self._unscored_samples(), folder)
            if model.is_running or isinstance(error, UserError) or not isinstance(error, Exception):
                raise
            raise self._explained(error, folder if model.has_responded else None) from error
        samples = results.pop("samples")
        _write_samples(samples, folder)
        del results["configs"]  # a task's `dataset_kwargs` may hold a token
        (folder / "results.json").write(_json(results, indent=2))
        return dict(self._metrics(results["results"], samples))

    def _unscored_samples(self) -> dict[str, list[Any]]:
        """By task, each question with its prompts and responses, under lm-eval's own keys."""
        samples = {}
        for name, task in self.suite.tasks.items():
            by_question: dict[int, Any] = {}
            for each in task.instances:
                new = {"doc_id": each.doc_id, "doc": each.doc, "arguments": [], "resps": []}
                sample = by_question.setdefault(each.doc_id, new)
                sample["arguments"].append(each.args)
                sample["resps"].append(each.resps)
            samples[name] = list(by_question.values())
        return samples

    def _explained(self, error: Exception, saved_in: Location | None) -> UserError:
        task, place = self.suite.config.benchmark.task, extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {first_line(error)}"
        cause += f"\n  at {place.filename}, line {place.lineno}"
        if saved_in is None:
            return UserError(f"lm-eval cannot write the questions of {task}. {cause}")
        return UserError(
            f"lm-eval cannot score {task}. {cause}\n"
            f"The model's responses are in {saved_in / _SAMPLES_FILE}."
        )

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


def _write_samples(samples: dict[str, list[Any]], folder: Location) -> None:
    lines = (_json({"task": name} | each) for name, own in samples.items() for each in own)
    (folder / _SAMPLES_FILE).write(b"".join(lines))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _json(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=handle_non_serializable)
    return f"{text}\n".encode(errors="backslashreplace")
