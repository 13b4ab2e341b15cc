"""The Runs tab: follow a run, stop it, resume it, restore its form, and compare its curves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import gradio as gr
import pandas as pd

from raytune_llm.errors import UserError
from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.search.state import REPORT_FILE, Trial
from raytune_llm.storage.location import Location
from raytune_llm.training.run_folder import Record
from raytune_llm.ui import markup
from raytune_llm.ui.form import Form
from raytune_llm.ui.page import Page, Updates, show_errors_in, translate
from raytune_llm.ui.runs import RunSnapshot, find_runs
from raytune_llm.ui.submission import FOLDER_KEYS, TRAINING_COMMANDS, error_message

_POLL_SECONDS = 3
_LOG_CHARACTERS = 20_000
# For each plot: it starts with the first of these that the run has logged.
_DEFAULT_METRICS = (("loss",), ("reward", "accuracy", "divergence", "grad_norm"))
_NOT_METRICS = ("current_steps", "total_steps", "epoch")
_MAX_POINTS = 1000  # for each line of a plot

Curves = dict[str, list[tuple[int, float, str]]]  # by metric: the step, the value and its line


class RunsTab:
    def __init__(self, page: Page, tab: gr.Tab, forms: Mapping[str, Form]) -> None:
        self._page, self._forms = page, forms
        labelled = page.labels.create
        with gr.Row():
            # Handlers validate the name themselves: a new run may not be among the choices yet.
            free: dict[str, Any] = {"allow_custom_value": True, "interactive": True}
            self._run = labelled(gr.Dropdown, "Run", elem_id="run", **free)
            self._others = labelled(gr.Dropdown, "Compare with", multiselect=True, **free)
        with gr.Row():
            stop = page.button("Stop", writes=True, variant="stop")
            resume = page.button("Resume", writes=True)
            restore = page.button("Restore its form")
        self._message, self._summary = gr.HTML(elem_id="message"), gr.HTML(elem_id="summary")
        self._metrics, self._plots = [], []
        axes: dict[str, Any] = {"x": "step", "y": "value", "color": "run", "y_title": " "}
        with gr.Row(visible=False) as self._curves:
            for number in range(len(_DEFAULT_METRICS)):
                with gr.Column():
                    self._metrics.append(labelled(gr.Dropdown, "Metric", **free))
                    self._plots.append(gr.LinePlot(**axes, height=280, elem_id=f"curve-{number}"))
        self._results = gr.HTML(elem_id="results")
        self._log = labelled(gr.Textbox, "Log", lines=12, max_lines=12, elem_id="log")
        self._sent = gr.State({})

        def on(triggers: Any, handler: Any, inputs: Any, *outputs: Any) -> None:
            guarded = show_errors_in(self._message)(handler)
            gr.on(triggers, guarded, inputs, [self._message, *outputs], show_progress="hidden")

        lists = self._run, self._others
        on(page.app.load, self._reattach, None, *lists, page.tabs)
        on(tab.select, self._list, None, *lists)
        on(page.last_started.change, self._watch, page.last_started, *lists)
        on(stop.click, self._stop, [self._run, page.lang])
        on(resume.click, self._resume, self._run)
        on(restore.click, self._restore, self._run, page.tabs, *(f.state for f in forms.values()))
        shown = self._summary, self._curves, self._results, self._log
        gr.on(
            [gr.Timer(_POLL_SECONDS).tick, self._run.change, self._others.change],
            self._poll,
            [self._sent, page.lang, *lists, *self._metrics],
            [self._sent, *shown, *self._metrics, *self._plots],
            show_progress="hidden",
            trigger_mode="always_last",
        )

    def _list(self) -> Updates:
        runs = find_runs(self._page.folders.saves, self._page.jobs.by_folder())
        choices = [(self._page.folders.display_name(name), name) for name in runs]
        return {each: gr.update(choices=choices) for each in (self._run, self._others)}

    def _watch(self, started: tuple[str, str]) -> Updates:
        listed = self._list()
        return listed | {self._run: listed[self._run] | {"value": started[0]}}

    def _reattach(self) -> Updates:
        active = [
            (name, job.id) for name, job in self._page.jobs.by_folder().items() if job.is_active
        ]
        if not active:
            return self._list()
        return self._watch(active[-1]) | {self._page.tabs: gr.update(selected="runs")}

    def _stop(self, name: str, lang: str) -> Updates:
        self._page.require_writable()
        (run,) = self._find(name).values()
        if not (run.job and run.job.is_active):
            raise UserError("No job of this cluster is running that.")
        self._page.jobs.stop(run.job.id)
        return {
            self._message: markup.text(translate("It saves a checkpoint, and then stops.", lang))
        }

    def _resume(self, name: str) -> Updates:
        self._page.require_writable()
        (run,) = self._find(name).values()
        if run.status == "succeeded":
            raise UserError(f"{run.folder} has finished. Restore its form to start another.")
        submission = run.submission()
        if submission.command not in TRAINING_COMMANDS:
            raise UserError("Only training and sweeps can resume. Restore its form, and start it.")
        self._page.jobs.submit(submission.without("overwrite_output_dir"))
        return {}

    def _restore(self, name: str) -> Updates:
        (run,) = self._find(name).values()
        submission = run.submission().public
        if not (form := self._forms.get(submission.command)):
            raise UserError("This is a read-only demo.")
        submission = submission.without(FOLDER_KEYS[submission.command], "overwrite_output_dir")
        return {
            form.state: form.state_of(submission),
            self._page.tabs: gr.update(selected=submission.command),
        }

    def _poll(self, sent: dict[int, int], lang: str, name: str, others: Any, *metrics: str) -> Any:
        """Refreshes the tab. Sends only what changed, so a text selection or a zoom survives."""
        if not name:
            return gr.skip()
        try:
            updates = self._view(self._find(name, *others or ()), metrics, lang)
        except UserError as error:
            updates = {self._summary: markup.error(error)}
        hashes = {block._id: hash(repr(value)) for block, value in updates.items()}
        changed = {b: v for b, v in updates.items() if sent.get(b._id) != hashes[b._id]}
        for plot in changed.keys() & self._plots:
            changed[plot] = pd.DataFrame(changed[plot], columns=["step", "value", "run"])
        return changed | {self._sent: sent | hashes}

    def _view(self, runs: dict[str, RunSnapshot], metrics: tuple[str, ...], lang: str) -> Updates:
        run = next(iter(runs.values()))
        output = self._page.jobs.output(run.job.id) if run.job else ""
        updates: Updates = {self._log: output[-_LOG_CHARACTERS:]}
        is_shown = self._page.folders.saves.holds(run.folder)  # an export may be anywhere
        records, curves = (run.records, metric_curves(runs)) if is_shown else ([], {})
        updates[self._summary] = render_summary(run, records, output, lang)
        updates[self._results] = render_results(run) if is_shown else ""
        updates[self._curves] = gr.update(visible=bool(curves))
        plots = zip(self._metrics, self._plots, metrics, _DEFAULT_METRICS, strict=True)
        for picker, plot, chosen, defaults in plots if curves else ():
            metric = next(each for each in (chosen, *defaults, *curves) if each in curves)
            updates[picker] = gr.update(choices=sorted(curves), value=metric)
            updates[plot] = curves[metric]
        return updates

    def _find(self, *names: str) -> dict[str, RunSnapshot]:
        jobs, saves = self._page.jobs.by_folder(), self._page.folders.saves
        for name in names:
            if not (name and (name in jobs or saves.holds(Location(name)))):
                raise UserError("Choose a run from the list.")
        return {
            self._page.folders.display_name(name): RunSnapshot(Location(name), jobs.get(name))
            for name in names
        }


def render_summary(run: RunSnapshot, records: list[Record], output: str, lang: str) -> str:
    status = run.status
    parts, bar = [translate(status, lang), *([run.job.id] if run.job else [])], ""
    for last in records[-1:]:
        done, total = last["current_steps"], last["total_steps"]
        parts.append(translate("step {} of {}", lang).format(done, total))
        if status == "running":
            parts.append(translate("{} left", lang).format(last["remaining_time"]))
        bar = markup.progress(done, total)
    failure = markup.error(error_message(output)) if status == "failed" else ""
    return markup.text(" · ".join(parts)) + bar + failure


def render_results(run: RunSnapshot) -> str:
    trials = [
        {"trial": t.name, "status": t.status, "score": t.score, **t.point, "reason": t.reason}
        for t in _trials(run.sweep)
    ]
    tables = markup.table(trials) + markup.table(run.completions())
    return markup.text(run.text(EVAL_REPORT)) + tables + markup.page(run.text(REPORT_FILE))


def metric_curves(runs: Mapping[str, RunSnapshot]) -> Curves:
    """The plots' points. `eval_x` is drawn in the plot of `x`, as a line of its own."""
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
        stride = len(points) // _MAX_POINTS + 1
        found[metric] += [(step, value, line) for step, value in points[::-stride][::-1]]
    return dict(found)


def _trials(sweep: Record) -> list[Trial]:
    return [Trial(**each) for each in sweep.get("trials", [])]
