"""What the Runs tab shows of a run: its state, its results, its log and its curves."""

import re
from collections import defaultdict
from collections.abc import Mapping

from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.search.state import REPORT_FILE, Trial
from raytune_llm.training.run_folder import RAY_LOG, TRAINER_LOG, Record
from raytune_llm.ui import markup
from raytune_llm.ui.page import translate
from raytune_llm.ui.runs import RunSnapshot
from raytune_llm.ui.submission import error_message

_NOT_METRICS = ("current_steps", "total_steps", "epoch")
_MAX_POINTS = 1000  # for each line of a plot
_LOG_CHARACTERS = 20_000
_LOG_STEPS = 200
_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # Ray writes them even to a file
_LOGGED = ("loss", "reward", "kl", "accuracy", "grad_norm", "tokens_per_second")

Points = list[tuple[int, float, str]]  # the step, the value and its line


def render_summary(run: RunSnapshot, records: list[Record], output: str, lang: str) -> str:
    status = run.status
    parts, bar = [translate(status, lang), *([run.job.id] if run.job else [])], ""
    for last in records[-1:]:
        done, total = last["current_steps"], last["total_steps"]
        parts.append(translate("step {} of {}", lang).format(done, total))
        if status == "running":
            parts.append(translate("{} left", lang).format(last["remaining_time"]))
        bar = markup.progress(done, total, translate("Training progress", lang))
    failure = markup.error(error_message(output)) if status == "failed" else ""
    note = _what_is_saved(run, status, bool(records), lang)
    return markup.text(" · ".join(parts)) + bar + markup.text(note) + failure


def _what_is_saved(run: RunSnapshot, status: str, has_steps: bool, lang: str) -> str:
    if not run.job:
        return ""
    if not run.owns_folder:
        return translate("Its folder holds another run, which this job has not changed.", lang)
    command = run.job.submission.command
    if status == "stopping" and command == "train" and has_steps:
        return translate("It saves a checkpoint, and then stops.", lang)
    if status != "stopped":
        return ""
    if command == "sweep":
        return translate("Resume continues its unfinished trials.", lang)
    if command != "train":
        return translate("It did not finish. Restore its form to start it again.", lang)
    if checkpoint := run.checkpoint():
        return translate("Resume continues from {}.", lang).format(checkpoint)
    return translate("It saved no checkpoint, so Resume starts it again.", lang)


def render_results(run: RunSnapshot, lang: str) -> str:
    figures = markup.figures(translate("Final figures", lang), run.results())
    trials = [
        {"trial": t.name, "status": t.status, "score": t.score, **t.point, "reason": t.reason}
        for t in _trials(run.sweep)
    ]
    tables = "".join(map(markup.table, (trials, run.predictions())))
    report = markup.page(REPORT_FILE, run.text(REPORT_FILE))
    return markup.text(run.text(EVAL_REPORT)) + figures + tables + report


def stored_log(run: RunSnapshot) -> str:
    """The end of each log in the run's folder, for a run whose job the cluster does not have."""
    steps = "\n".join(map(_step_line, run.records[-_LOG_STEPS:]))
    logs = {RAY_LOG: run.ray_log().strip(), TRAINER_LOG: steps}
    return "\n\n".join(f"==> {name} <==\n{log_end(log)}" for name, log in logs.items() if log)


def log_end(log: str) -> str:
    return _COLOURS.sub("", log[-_LOG_CHARACTERS:])


def _step_line(record: Record) -> str:
    shown = (f"{k} {v:.4g}" for k, v in _metrics(record) if k.removeprefix("eval_") in _LOGGED)
    return f"{record['current_steps']}/{record['total_steps']}: {', '.join(shown)}"


def metric_curves(runs: Mapping[str, RunSnapshot]) -> dict[str, Points]:
    """The plots' points, by metric. `eval_x` is drawn in the plot of `x`, as a line of its own."""
    lines: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    for name, run in runs.items():
        for record in run.records:
            for key, value in _metrics(record):
                line = f"{name} (eval)" if key.startswith("eval_") else name
                lines[key.removeprefix("eval_"), line].append((record["current_steps"], value))
        for trial in _trials(run.sweep):
            metric = run.sweep["identity"]["sweep.metric"][0].removeprefix("eval_")
            for step, _, score in trial.evaluations:
                lines[metric, f"{name} {trial.name} (eval)"].append((int(step), score))
    found: dict[str, Points] = defaultdict(list)
    for (metric, line), points in lines.items():
        stride = len(points) // _MAX_POINTS + 1
        found[metric] += [(step, value, line) for step, value in points[::-stride][::-1]]
    return dict(found)


def _metrics(record: Record) -> list[tuple[str, float]]:
    return [
        (k, v) for k, v in record.items() if isinstance(v, int | float) and k not in _NOT_METRICS
    ]


def _trials(sweep: Record) -> list[Trial]:
    return [Trial(**each) for each in sweep.get("trials", [])]
