"""The browser of rollouts in the Runs tab: its controls, and what they redraw."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import gradio as gr

from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.training.run_folder import COMPLETIONS, RunFolder
from raytune_llm.ui import markup
from raytune_llm.ui.page import QUIET, Page, Updates, translate
from raytune_llm.ui.rollouts import FILTERS, LENGTH, Query, RolloutLog
from raytune_llm.ui.rollouts_markup import CSS, render_curve, render_groups, render_step_buttons
from raytune_llm.ui.runs import reading_runs

_INDEXED_RUNS = 4
_SEND_CLICKS = """element.addEventListener("click", (event) => {
    const target = event.target.closest("[data-go]");
    if (!target) return;
    trigger("click", JSON.parse(target.dataset.go));
    if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
});"""


@dataclass
class _Place:
    """Where one visitor is. Handlers change it in place, one at a time."""

    run: str = ""
    lang: str = "en"
    query: Query = Query()
    page: int = 0
    has_groups: bool = False
    version: object = None  # of the file that those groups came from
    curve: str = ""  # as it was last sent


class RolloutsView:
    def __init__(self, page: Page, run: gr.Dropdown, timer: gr.Timer) -> None:
        self._saves = page.folders.saves
        self._log_of = lru_cache(_INDEXED_RUNS)(RolloutLog)
        labelled = page.labels.create
        html: dict[str, Any] = {"css_template": CSS, "js_on_load": _SEND_CLICKS}
        with labelled(gr.Accordion, "Rollouts", visible=False, elem_id="rollouts") as self._section:
            self._curve = gr.HTML(elem_id="rollouts-curve", **html)
            with gr.Row(visible=False) as self._controls:
                self._step = labelled(gr.Textbox, "Step", elem_id="rollouts-step")
                self._search = labelled(gr.Textbox, "Search", elem_id="rollouts-search")
                # Their choices depend on the run and the language, so handlers check the value.
                free: dict[str, Any] = {"allow_custom_value": True, "interactive": True}
                self._filter = labelled(gr.Dropdown, "Show", elem_id="rollouts-filter", **free)
                self._sort = labelled(gr.Dropdown, "Sort by", elem_id="rollouts-sort", **free)
            self._groups = gr.HTML(elem_id="rollouts-groups", **html)
        place = gr.State(_Place())
        controls = [self._step, self._search, self._filter, self._sort]
        outputs = [self._section, self._controls, self._curve, self._groups, *controls]

        def on(triggers: list[Any], handler: Any, *inputs: Any) -> None:
            gr.on(
                triggers,
                handler,
                [place, *inputs],
                outputs,
                **QUIET,
                trigger_mode="always_last",
                concurrency_id="rollouts",
                concurrency_limit=1,
            )

        on([run.change, page.lang.change], self._open, run, page.lang)
        for control in controls:
            on([control.change], self._ask, *controls)
        on([self._curve.click], self._go)
        on([self._groups.click], self._go)
        on([timer.tick], self._poll)

    def _open(self, place: _Place, run: str | None, lang: str) -> Updates:
        if (run := run or "") != place.run:
            place.run, place.query, place.page, place.has_groups = run, Query(), 0, False
        place.lang = lang
        return self._draw(place, with_controls=True)

    def _ask(self, place: _Place, step: str, search: str, filter: str, sort: str) -> Updates:
        if (step := step.strip()) and not (step.isdecimal() and len(step) < 20):
            advice = translate("A step is a whole number. Leave it empty for all.", place.lang)
            return {self._groups: markup.error(advice)}
        direction, _, column = (sort or "").partition(" ")
        filter = filter if filter in FILTERS else "All"
        query = Query(int(step) if step else None, place.query.row, search, filter)
        if direction in ("↓", "↑"):
            query = replace(query, sort=column, is_descending=direction == "↓")
        place.query, place.page = query, place.page if query == place.query else 0
        return self._draw(place)

    def _go(self, place: _Place, event: gr.EventData) -> Updates:
        place.page = int(getattr(event, "page", 0))
        step, row = (getattr(event, name, getattr(place.query, name)) for name in ("step", "row"))
        place.query = replace(place.query, step=step, row=row)
        return self._draw(place) | {self._step: "" if step is None else str(step)}

    def _poll(self, place: _Place) -> Any:
        """Only the curve grows with the run. The groups that someone is reading stay in place."""
        if not place.run:
            return gr.skip()
        if not place.has_groups:
            return self._draw(place, with_controls=True)
        try:
            log = self._refreshed_log(place)
        except UserError:  # the next click shows it
            return gr.skip()
        if not (log and log.version is place.version):  # another run, or a resume, has rewritten it
            return self._draw(place)
        return self._draw_curve(place, log) or gr.skip()

    def _draw(self, place: _Place, with_controls: bool = False) -> Updates:
        try:
            with reading_runs():
                log = self._refreshed_log(place)
                if log and log.steps():
                    return self._draw_log(place, log, with_controls)
                notice = self._why_empty(place, log) if log else ""
        except UserError as error:
            notice = markup.error(error)
        place.has_groups, place.curve = False, ""
        return {
            self._section: gr.update(visible=bool(notice)),
            self._controls: gr.update(visible=False),
            self._curve: "",
            self._groups: notice,
        }

    def _draw_log(self, place: _Place, log: RolloutLog, with_controls: bool) -> Updates:
        if not place.has_groups:
            place.query, place.has_groups = Query(step=log.steps()[-1]), True
        query, lang = place.query, place.lang
        found = log.find(query, place.page)
        place.page, place.version = found.page, log.version
        groups = render_groups(found, query, lang)
        updates = {self._groups: _unreadable(log, lang) + groups} | self._draw_curve(place, log)
        if not with_controls:
            return updates
        names = {"step": translate("Step", lang), LENGTH: translate("Length", lang)}
        orders = [
            (f"{names.get(column, column)} {arrow}", f"{arrow} {column}")
            for column in ("step", *log.columns)
            for arrow in "↓↑"
        ]
        filters = [(translate(name, lang), name) for name in FILTERS]
        order = f"{'↓' if query.is_descending else '↑'} {query.sort}"
        return updates | {
            self._section: gr.update(visible=True),
            self._controls: gr.update(visible=True),
            self._step: "" if query.step is None else str(query.step),
            self._search: query.search,
            self._filter: gr.update(choices=filters, value=query.filter),
            self._sort: gr.update(choices=orders, value=order),
        }

    def _draw_curve(self, place: _Place, log: RolloutLog) -> Updates:
        row, step = place.query.row, log.nearest_step(place.query)
        curve = render_curve(log.mean_rewards(row), step, row, place.lang)
        curve += render_step_buttons(log.steps(row), step, place.lang)
        sent, place.curve = place.curve, curve
        return {} if curve == sent else {self._curve: curve}

    def _refreshed_log(self, place: _Place) -> RolloutLog | None:
        """None for a name outside `saves_dir`, which a client is free to send."""
        folder = Location(place.run)
        if not (place.run and self._saves.holds(folder / COMPLETIONS)):
            return None
        log = self._log_of(folder)
        log.refresh()
        return log

    def _why_empty(self, place: _Place, log: RolloutLog) -> str:
        """Nothing for a run that samples no rollouts."""
        config = (RunFolder(Location(place.run)).stored_run() or {}).get("config", {})
        if log.unreadable_lines or "log_completions" not in config:
            return _unreadable(log, place.lang)
        if config["log_completions"]:
            return markup.text(translate("No rollouts have been written so far.", place.lang))
        advice = translate("Set `log_completions: true` to record rollouts.", place.lang)
        return markup.text(advice)


def _unreadable(log: RolloutLog, lang: str) -> str:
    notice = translate("Lines of completions.jsonl that cannot be read: {}", lang)
    return markup.error(notice.format(log.unreadable_lines)) if log.unreadable_lines else ""
