"""The Runs tab: follow a run, stop it, resume it, restore its form, and compare its curves."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, cycle
from typing import Any

import gradio as gr
import pandas as pd

from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.ui import markup
from raytune_llm.ui.form import Form
from raytune_llm.ui.form_state import FormState
from raytune_llm.ui.jobs import RayJob
from raytune_llm.ui.page import QUIET, Page, Updates, show_errors_in, translate
from raytune_llm.ui.rollouts_view import RolloutsView
from raytune_llm.ui.run_views import (
    log_end,
    metric_curves,
    render_results,
    render_summary,
    stored_log,
)
from raytune_llm.ui.runs import RunSnapshot, find_run, find_runs, reading_runs
from raytune_llm.ui.submission import FOLDER_KEYS

_POLL_SECONDS = 3
# For each plot, by its picker's label: it starts with the first of these that the run has logged.
_DEFAULT_METRICS = {
    "Metric of the first plot": ("loss",),
    "Metric of the second plot": ("reward", "accuracy", "divergence", "grad_norm"),
}
_COLOURS = "#4c78a8 #f58518 #54a24b #e45756 #b279a2 #72b7b2 #9d755d #eeca3b #ff9da6 #79706e"


class RunsTab:
    def __init__(self, page: Page, tab: gr.Tab, forms: Mapping[str, Form]) -> None:
        self._page, self._forms = page, forms
        labelled = page.labels.create
        with gr.Row():
            # Handlers validate the name themselves: a new run may not be among the choices yet.
            free: dict[str, Any] = {"allow_custom_value": True, "interactive": True}
            self._run = labelled(gr.Dropdown, "Run", elem_id="run", **free)
            self._others = labelled(
                gr.Dropdown, "Compare with", multiselect=True, elem_id="others", **free
            )
        with gr.Row():
            stop = labelled(gr.Button, "Stop", interactive=False, variant="stop")
            resume = labelled(gr.Button, "Resume", interactive=False)
            restore = page.button("Restore its form")
        self._stop_button, self._resume_button = stop, resume
        self._message, self._summary = gr.HTML(elem_id="message"), gr.HTML(elem_id="summary")
        self._metrics, self._plots = [], []
        axes: dict[str, Any] = {"x": "step", "y": "value", "color": "run", "y_title": " "}
        with gr.Row(visible=False) as self._curves:
            for number, label in enumerate(_DEFAULT_METRICS):
                with gr.Column():
                    self._metrics.append(labelled(gr.Dropdown, label, **free))
                    self._plots.append(gr.LinePlot(**axes, height=280, elem_id=f"curve-{number}"))
        timer = _timer_while_open(page.tabs, tab)
        RolloutsView(page, self._run, timer)
        self._results = gr.HTML(elem_id="results")
        self._log = gr.HTML(elem_id="log")
        self._sent, self._listed = gr.State({}), gr.State([])
        self._lines = {plot: _redrawn_by_lines(plot) for plot in self._plots}

        def on(triggers: Any, handler: Any, inputs: Any, *outputs: Any) -> Any:
            guarded = show_errors_in(self._message)(reading_runs()(handler))
            return gr.on(triggers, guarded, inputs, [self._message, *outputs], **QUIET)

        lists = self._run, self._others
        listed = *lists, self._listed
        on(page.app.load, self._reattach, None, *listed, page.tabs)
        on(
            [tab.select, self._run.focus, self._others.focus, self._run.change],
            self._refresh,
            self._listed,
            *listed,
        )
        on(
            page.last_started.change,
            lambda started: self._watch(started[1]),
            page.last_started,
            *listed,
        )
        stopped = on(stop.click, self._stop, self._run)
        on(resume.click, self._resume, self._run, *listed)
        on(restore.click, self._restore, self._run, page.tabs, *(f.state for f in forms.values()))
        shown = self._summary, self._curves, self._results, self._log, stop, resume
        changes = [each.change for each in (*lists, *self._metrics)]
        poll: dict[str, Any] = {
            "fn": self._poll,
            "inputs": [self._sent, page.lang, *lists, *self._metrics],
            "outputs": [
                self._sent,
                *listed,
                *shown,
                *self._metrics,
                *self._plots,
                *self._lines.values(),
            ],
            **QUIET,
        }
        gr.on([timer.tick, tab.select, *changes], **poll, trigger_mode="always_last")
        stopped.then(**poll)
        self._run.change(_without_defaults, self._metrics, self._metrics, **QUIET)

    def _list(self, jobs: Sequence[RayJob]) -> Updates:
        runs = find_runs(self._page.folders.saves, jobs)
        choices = [(self._title(run), name) for name, run in runs.items()]
        lists = {each: gr.update(choices=choices) for each in (self._run, self._others)}
        return lists | {self._listed: choices}

    def _refresh(self, before: list[tuple[str, str]]) -> Updates:
        """Leaves unchanged lists alone, since the user may be typing in one."""
        updates = self._list(self._page.jobs.listed())
        return {} if updates[self._listed] == before else updates

    def _watch(self, name: str) -> Updates:
        jobs = self._page.jobs.listed()
        listed, run = self._list(jobs), find_run(name, jobs)
        return listed | {self._run: listed[self._run] | {"value": run.name}}

    def _reattach(self) -> Updates:
        jobs = self._page.jobs.listed()
        if not (active := [job.id for job in jobs if job.is_active]):
            return self._list(jobs)
        return self._watch(active[-1]) | {self._page.tabs: gr.update(selected="runs")}

    def _stop(self, name: str) -> Updates:
        self._page.require_writable()
        (run,) = self._find(name).values()
        if not (run.job and run.job.is_active):
            raise UserError("No job of this cluster is running that.")
        self._page.jobs.stop(run.job.id)
        return {}

    def _resume(self, name: str) -> Updates:
        self._page.require_writable()
        (run,) = self._find(name).values()
        if run.status == "succeeded":
            raise UserError(f"{run.folder} has finished. Restore its form to start another.")
        if not run.can_resume:
            raise UserError("Only a training run or a sweep that ended early can resume.")
        return self._watch(self._page.jobs.submit(run.submission().without("overwrite_output_dir")))

    def _restore(self, name: str) -> Updates:
        (run,) = self._find(name).values()
        submission = run.submission().public
        if not (form := self._forms.get(submission.command)):
            raise UserError("This is a read-only demo.")
        submission = submission.without(FOLDER_KEYS[submission.command], "overwrite_output_dir")
        return {
            form.state: FormState.of(submission),
            self._page.tabs: gr.update(selected=submission.command),
        }

    def _poll(self, sent: dict[int, int], lang: str, name: str, others: Any, *metrics: str) -> Any:
        """Refreshes the tab. Sends only what changed, so a text selection or a zoom survives."""
        try:
            with reading_runs():
                runs = self._find(name, *others or ()) if name else {}
                run = next(iter(runs.values()), None)
                if run and run.name != name:  # the job has taken its folder, and is listed by that
                    return self._watch(run.name)
                updates = self._view(runs, metrics, lang) if run else self._blank("")
        except UserError as error:
            updates = self._blank(markup.error(error))
        hashes = {block._id: hash(repr(value)) for block, value in updates.items()}
        changed = {b: v for b, v in updates.items() if sent.get(b._id) != hashes[b._id]}
        # A typed name that no run has logged is replaced each time, by the metric that is drawn.
        changed |= {b: updates[b] for b in self._metrics if "value" in updates.get(b, ())}
        for plot in changed.keys() & self._plots:
            changed[plot] = points = pd.DataFrame(changed[plot], columns=["step", "value", "run"])
            changed[self._lines[plot]] = list(points["run"].unique())
        return changed | {self._sent: sent | hashes}

    def _blank(self, summary: str) -> Updates:
        buttons = {
            b: gr.update(interactive=False) for b in (self._stop_button, self._resume_button)
        }
        texts = {self._summary: summary, self._results: "", self._log: ""}
        return buttons | texts | {self._curves: gr.update(visible=False)}

    def _view(self, runs: dict[str, RunSnapshot], metrics: tuple[str, ...], lang: str) -> Updates:
        run, may_write = next(iter(runs.values())), not self._page.settings.demo_mode
        output = self._page.jobs.output(run.job.id) if run.job else ""
        is_shown = self._page.folders.saves.holds(run.folder)  # an export may be anywhere
        records, curves = (run.records, metric_curves(runs)) if is_shown else ([], {})
        log = log_end(output) or (stored_log(run) if is_shown else "")
        updates: Updates = {
            self._stop_button: gr.update(interactive=may_write and run.can_stop),
            self._resume_button: gr.update(interactive=may_write and run.can_resume),
            self._summary: render_summary(run, records, output, lang),
            self._results: render_results(run, lang) if is_shown else "",
            self._log: markup.log(translate("Log", lang), log),
            self._curves: gr.update(visible=bool(curves)),
        }
        plots = zip(self._metrics, self._plots, metrics, _DEFAULT_METRICS.values(), strict=True)
        for picker, plot, chosen, defaults in plots if curves else ():
            metric = next(each for each in (chosen, *defaults, *curves) if each in curves)
            replaced = {} if metric == chosen else {"value": metric}  # or it could undo a choice
            updates[picker] = gr.update(choices=sorted(curves), **replaced)
            updates[plot] = curves[metric]
        return updates

    def _find(self, *names: str) -> dict[str, RunSnapshot]:
        """The runs by their titles. A name is a folder, or the id of a job."""
        jobs, saves = self._page.jobs.listed(), self._page.folders.saves
        known = {name for job in jobs for name in (job.id, job.submission.folder)}
        for name in names:
            if not (name and (name in known or saves.holds(Location(name)))):
                raise UserError("Choose a run from the list.")
        return {self._title(run): run for run in (find_run(name, jobs) for name in names)}

    def _title(self, run: RunSnapshot) -> str:
        folder = self._page.folders.display_name(run.folder.name)
        return folder if run.owns_folder else f"{folder} · {run.name}"


def _without_defaults(*metrics: str) -> list[Any]:
    """Another run gets its own default metrics. Any other was the user's choice, and stays."""
    defaults = set(chain(*_DEFAULT_METRICS.values()))
    return [None if each in defaults else gr.skip() for each in metrics]


def _timer_while_open(tabs: gr.Tabs, tab: gr.Tab) -> gr.Timer:
    """Each tick costs the browser time, so there are none while another tab is open."""
    timer = gr.Timer(_POLL_SECONDS, active=False)
    for each in tabs.children:
        if isinstance(each, gr.Tab):
            update = json.dumps(gr.update(active=each is tab))
            each.select(None, outputs=timer, js=f"() => ({update})", **QUIET)
    return timer


def _redrawn_by_lines(plot: gr.LinePlot) -> gr.State:
    """A state for the names of the plot's lines. When they change, the plot is drawn anew.

    Given new points, Gradio shows only the lines of its last draw. A new `color_map` makes it draw
    again, but with the old points if both come in one update.
    """
    lines = gr.State([])
    lines.change(
        lambda names: gr.update(color_map=dict(zip(names, cycle(_COLOURS.split())))),
        lines,
        plot,
        **QUIET,
        trigger_mode="always_last",
    )
    return lines
