"""report.html: self-contained, with no scripts. Charts are images, so their text cannot run."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from raytune_llm.errors import without_secrets
from raytune_llm.search.space import Dimension, as_text
from raytune_llm.search.state import SweepState, Trial
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import row_of
from raytune_llm.training.run_folder import RunFolder

_COLOURS = {"best": "#c2410c", "finished": "#1d4ed8", "stopped": "#9ca3af"}
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def as_html(sweep: Sweep) -> str:
    state, ranked = sweep.state, sweep.state.ranked()
    ordered = [*ranked, *(trial for trial in state.trials if trial not in ranked)]
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        curves = {state.metric.name: _plot_evaluations(state), "training loss": _plot_losses(state)}
        settings = {key: _plot_score_against(state, key, each) for key, each in sweep.space.items()}
    template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True
    )
    return template.render(
        sweep=sweep,
        model=without_secrets(sweep.job.model.name),
        state=state,
        curves=curves,
        settings=settings,
        importances=sweep.sampler.importances(state.trials, ranked),
        rows=[row_of(trial, state) for trial in ordered],
        text=lambda value: "" if value is None else as_text(without_secrets(value)),
    )


def _plot_evaluations(state: SweepState) -> str:
    axes = _axes("step", state.metric.name)
    for trial in reversed(state.ranked()):
        steps, _, values = zip(*trial.evaluations, strict=True)
        axes.plot(steps, values, ".-", **_line_style(trial, state))
    return _image(axes)


def _plot_losses(state: SweepState) -> str:
    axes = _axes("step", "training loss")
    for trial in reversed(state.ranked()):
        records = [each for each in RunFolder(state.folder_of(trial)).records() if "loss" in each]
        steps, losses = ([each[key] for each in records] for key in ("current_steps", "loss"))
        axes.plot(steps, losses, linewidth=1, **_line_style(trial, state))
    return _image(axes)


def _plot_score_against(state: SweepState, key: str, dimension: Dimension) -> str:
    axes = _axes(key, state.metric.name)
    for trial in reversed(state.ranked()):
        value = trial.point[key]
        place = dimension.values.index(value) if dimension.is_listed else value
        axes.plot(place, trial.score, "o", **_line_style(trial, state))
    if dimension.is_listed:
        labels = [as_text(value)[-24:] for value in without_secrets(dimension.values)]
        axes.set_xticks(range(len(labels)), labels, rotation=20 * (len("".join(labels)) > 40))
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif dimension.kind == "loguniform":
        axes.set(xscale="log", xlim=(dimension.values[0] / 1.2, dimension.values[1] * 1.2))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=mpl.ticker.NullFormatter())
    return _image(axes)


def _line_style(trial: Trial, state: SweepState) -> dict[str, Any]:
    kind = (
        "best" if trial is state.best else "finished" if trial.status == "finished" else "stopped"
    )
    return {"color": _COLOURS[kind], "label": kind}


def _axes(xlabel: str, ylabel: str) -> Any:
    axes = Figure(figsize=(5, 3.2), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return axes


def _image(axes: Any) -> str:
    if lines := {line.get_label(): line for line in axes.lines}:
        axes.legend(lines.values(), lines.keys(), frameon=False)
    axes.figure.savefig(content := io.BytesIO(), format="svg", metadata={"Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
