"""The Runs tab: follow a run, stop it, resume it, restore its form, and compare its curves."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
import pandas as pd

from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.ui import markup, views
from raytune_llm.ui.form import Form
from raytune_llm.ui.launch import FOLDER_KEYS, TRAINS
from raytune_llm.ui.page import Page, Updates, errors_in
from raytune_llm.ui.runs import Run, find_runs
from raytune_llm.ui.words import say

_POLL_SECONDS = 3
_LOG_CHARACTERS = 20_000
# Each plot starts with the first of its metrics that the run has.
_FIRST_METRICS = (("loss",), ("reward", "accuracy", "divergence", "grad_norm"))


class RunsTab:
    def __init__(self, page: Page, tab: gr.Tab, forms: Mapping[str, Form]) -> None:
        self._page, self._forms = page, forms
        labelled = page.labels.of
        with gr.Row():
            # A handler checks the name itself: the choices may be older than the run.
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
            for number in range(len(_FIRST_METRICS)):
                with gr.Column():
                    self._metrics.append(labelled(gr.Dropdown, "Metric", **free))
                    self._plots.append(gr.LinePlot(**axes, height=280, elem_id=f"curve-{number}"))
        self._results = gr.HTML(elem_id="results")
        self._log = labelled(gr.Textbox, "Log", lines=12, max_lines=12, elem_id="log")
        self._sent = gr.State({})

        def on(triggers: Any, handler: Any, inputs: Any, *outputs: Any) -> None:
            guarded = errors_in(self._message)(handler)
            gr.on(triggers, guarded, inputs, [self._message, *outputs], show_progress="hidden")

        lists = self._run, self._others
        on(page.app.load, self._reattach, None, *lists, page.tabs)
        on(tab.select, self._list, None, *lists)
        on(page.watched.change, self._watch, page.watched, *lists)
        on(stop.click, self._stop, [self._run, page.lang])
        on(resume.click, self._resume, self._run)
        on(restore.click, self._restore, self._run, page.tabs, *(f.held for f in forms.values()))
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
        runs = find_runs(self._page.places.saves, self._page.jobs.by_folder())
        choices = [(self._page.places.short(name), name) for name in runs]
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
        return {self._message: markup.text(say("It saves a checkpoint, and then stops.", lang))}

    def _resume(self, name: str) -> Updates:
        self._page.require_writable()
        (run,) = self._find(name).values()
        if run.status == "succeeded":
            raise UserError(f"{run.folder} has finished. Restore its form to start another.")
        launch = run.launch()
        if launch.command not in TRAINS:
            raise UserError("Only training and sweeps can resume. Restore its form, and start it.")
        self._page.jobs.submit(launch.without("overwrite_output_dir"))
        return {}

    def _restore(self, name: str) -> Updates:
        (run,) = self._find(name).values()
        launch = run.launch().public
        if not (form := self._forms.get(launch.command)):
            raise UserError("This is a read-only demo.")
        launch = launch.without(FOLDER_KEYS[launch.command], "overwrite_output_dir")
        return {
            form.held: form.holding(launch),
            self._page.tabs: gr.update(selected=launch.command),
        }

    def _poll(self, sent: dict[int, int], lang: str, name: str, others: Any, *metrics: str) -> Any:
        """Only what has changed is sent, so that a selection or a zoom stays."""
        if not name:
            return gr.skip()
        try:
            updates = self._view(self._find(name, *others or ()), metrics, lang)
        except UserError as error:
            updates = {self._summary: markup.error(error)}
        marks = {block._id: hash(repr(value)) for block, value in updates.items()}
        changed = {b: v for b, v in updates.items() if sent.get(b._id) != marks[b._id]}
        for plot in changed.keys() & self._plots:
            changed[plot] = pd.DataFrame(changed[plot], columns=["step", "value", "run"])
        return changed | {self._sent: sent | marks}

    def _view(self, runs: dict[str, Run], metrics: tuple[str, ...], lang: str) -> Updates:
        run = next(iter(runs.values()))
        output = self._page.jobs.output(run.job.id) if run.job else ""
        updates: Updates = {self._log: output[-_LOG_CHARACTERS:]}
        is_shown = self._page.places.saves.holds(run.folder)  # an export may be anywhere
        records, curves = (run.records, views.curves(runs)) if is_shown else ([], {})
        updates[self._summary] = views.summary(run, records, output, lang)
        updates[self._results] = views.results(run) if is_shown else ""
        updates[self._curves] = gr.update(visible=bool(curves))
        plots = zip(self._metrics, self._plots, metrics, _FIRST_METRICS, strict=True)
        for picker, plot, chosen, usual in plots if curves else ():
            metric = next(each for each in (chosen, *usual, *curves) if each in curves)
            updates[picker] = gr.update(choices=sorted(curves), value=metric)
            updates[plot] = curves[metric]
        return updates

    def _find(self, *names: str) -> dict[str, Run]:
        jobs, saves = self._page.jobs.by_folder(), self._page.places.saves
        for name in names:
            if not (name and (name in jobs or saves.holds(Location(name)))):
                raise UserError("Choose a run from the list.")
        return {
            self._page.places.short(name): Run(Location(name), jobs.get(name)) for name in names
        }
