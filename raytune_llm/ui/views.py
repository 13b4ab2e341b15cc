"""A run as the Runs tab shows it."""

from collections import defaultdict
from collections.abc import Mapping

from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.search.state import REPORT_FILE, Trial
from raytune_llm.training.run_folder import Record
from raytune_llm.ui import markup
from raytune_llm.ui.launch import error_in
from raytune_llm.ui.runs import Run
from raytune_llm.ui.words import say

Curves = dict[str, list[tuple[int, float, str]]]  # by metric: the step, the value and its line

_NOT_METRICS = ("current_steps", "total_steps", "epoch")
_MOST_POINTS = 1000  # in a line


def summary(run: Run, records: list[Record], output: str, lang: str) -> str:
    status = run.status
    parts, bar = [say(status, lang), *([run.job.id] if run.job else [])], ""
    for last in records[-1:]:
        done, total = last["current_steps"], last["total_steps"]
        parts.append(say("step {} of {}", lang).format(done, total))
        if status == "running":
            parts.append(say("{} left", lang).format(last["remaining_time"]))
        bar = markup.progress(done, total)
    failure = markup.error(error_in(output)) if status == "failed" else ""
    return markup.text(" · ".join(parts)) + bar + failure


def results(run: Run) -> str:
    trials = [
        {"trial": t.name, "status": t.status, "score": t.score, **t.point, "reason": t.reason}
        for t in _trials(run.sweep)
    ]
    tables = markup.table(trials) + markup.table(run.answers())
    return markup.text(run.text(EVAL_REPORT)) + tables + markup.page(run.text(REPORT_FILE))


def curves(runs: Mapping[str, Run]) -> Curves:
    """An evaluated metric is a further line beside the trained one."""
    lines: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    for name, run in runs.items():
        for record in run.records:
            for key, value in record.items():
                if isinstance(value, int | float) and key not in _NOT_METRICS:
                    line = f"{name} (eval)" if key.startswith("eval_") else name
                    lines[key.removeprefix("eval_"), line].append((record["current_steps"], value))
        for trial in _trials(run.sweep):
            metric = run.sweep["identity"]["sweep.metric"][0].removeprefix("eval_")
            points = [(int(step), score) for step, _, score in trial.evaluations]
            lines[metric, f"{name} {trial.name}"] = points
    found: Curves = defaultdict(list)
    for (metric, line), points in lines.items():
        stride = len(points) // _MOST_POINTS + 1
        found[metric] += [(step, value, line) for step, value in points[::-stride][::-1]]
    return dict(found)


def _trials(sweep: Record) -> list[Trial]:
    return [Trial(**each) for each in sweep.get("trials", [])]
