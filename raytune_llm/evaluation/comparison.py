"""Runs an eval task on one or more models, and writes the report that compares them."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytune_llm.config.benchmark import EvalConfig
from raytune_llm.console import printable
from raytune_llm.errors import UserError
from raytune_llm.evaluation.benchmark import load_benchmark
from raytune_llm.evaluation.generation import GenerationTask
from raytune_llm.evaluation.multiple_choice import MultipleChoiceTask
from raytune_llm.evaluation.task import BatchRunner, EvalTask, Metrics, Summary, summarise_all
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

EVAL_REPORT = "report.txt"

Summaries = dict[str, dict[str, Summary]]  # by model, then by metric or subject


@dataclass(frozen=True)
class Comparison:
    tasks: dict[str, EvalTask]  # by model, as the user named it; the first is the baseline
    folder: Location

    @classmethod
    def prepare(cls, configs: Sequence[EvalConfig]) -> "Comparison":
        """Checks the inputs of every model before the first one loads."""
        folder = Location(str(configs[0].output.save_dir))
        if folder.contents() or (folder.is_local and Path(folder.name).is_file()):
            raise UserError(f"{folder} is not an empty folder. Choose another `save_dir`.")
        names = (each.model.model_name_or_path for each in configs)
        tasks = dict(zip(names, _tasks(configs), strict=True))
        with folder.writing():  # a read-only folder fails now, and not after hours of work
            return cls(tasks, folder)

    def run(self, run_batch: BatchRunner) -> Summaries:
        summaries: Summaries = {}
        baseline: Metrics = {}
        for number, (name, task) in enumerate(self.tasks.items(), 1):
            log.info("Evaluating %s.", name)
            last_part = re.sub(r"[^\w.-]", "_", name.rstrip("/").rpartition("/")[2])
            own = self.folder / f"{number}-{last_part}" if len(self.tasks) > 1 else self.folder
            scores = task.run(run_batch, own)
            summaries[name] = summarise_all(scores, baseline)
            baseline = scores if number == 1 else baseline
        if any(summaries.values()):
            report = _report(summaries)
            (self.folder / EVAL_REPORT).write(report.encode(errors="backslashreplace"))
            (self.folder / "scores.json").write(json.dumps(summaries, indent=2).encode())
            log.info("\n%s", report)
        log.info("Saved to %s.", self.folder)
        return summaries


def _tasks(configs: Sequence[EvalConfig]) -> list[EvalTask]:
    if not configs[0].benchmark.task:
        return [GenerationTask.of(each) for each in configs]
    if not configs[0].benchmark.is_for_harness:
        benchmark = load_benchmark(configs[0])
        return [MultipleChoiceTask.of(each, benchmark) for each in configs]
    from raytune_llm.evaluation.harness.encoder import Encoder  # lm-eval is an extra
    from raytune_llm.evaluation.harness.suite import load_suite
    from raytune_llm.evaluation.harness.task import HarnessTask

    encoders, suite = list(map(Encoder, configs)), load_suite(configs[0])
    return [HarnessTask(suite, encoder) for encoder in encoders]


def _report(summaries: Summaries) -> str:
    names = list(dict.fromkeys(name for each in summaries.values() for name in each))
    columns = [["", *(f"{printable(name):>15}:" for name in names)]]
    for number, own in enumerate(summaries.values(), 1):
        columns.append([f"model {number}", *(_mean(own.get(name)) for name in names)])
        if number > 1:
            columns.append([f"{number} - 1", *(_difference(own.get(name)) for name in names)])
    padded = ([cell.rjust(max(map(len, cells))) for cell in cells] for cells in columns)
    lines = [f"model {number}: {name}" for number, name in enumerate(summaries, 1)]
    lines += ["", *(f"{name} {'   '.join(cells)}" for name, *cells in zip(*padded, strict=True))]
    lines += ["", "A mean has its standard error, and its count of questions or rows."]
    if any(each["stderr"] is None for own in summaries.values() for each in own.values()):
        lines.append("A figure without one is no mean of several questions, and has no interval.")
    if len(summaries) > 1:
        lines.append("A difference is paired, with a 95% interval; * marks one that excludes 0.")
    return "\n".join(lines) + "\n"


def _mean(summary: Summary | None) -> str:
    if not summary:
        return "-"
    error = "" if summary["stderr"] is None else f" ± {_number(summary['stderr']):>5}"
    return f"{_number(summary['mean'])}{error} ({summary['count']})"


def _difference(summary: Summary | None) -> str:
    if not summary or "difference" not in summary:
        return "-"
    difference, low, high = _number(summary["difference"], "+"), summary["low"], summary["high"]
    if low is None or high is None:
        return difference
    return f"{difference} [{_number(low, '+')}, {_number(high, '+')}]" + " *"[low * high > 0]


def _number(value: float | None, sign: str = "") -> str:
    """Two decimals, or three below 1: a reward can be far smaller than a percentage."""
    return format(value, sign + (".3f" if value and abs(value) < 1 else ".2f"))
