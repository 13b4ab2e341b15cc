"""The table of trials: live in the terminal, and in trials.csv."""

import csv
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytune_llm.console import live_table, printable
from raytune_llm.errors import redact, without_secrets
from raytune_llm.search.space import Space, as_text
from raytune_llm.search.state import SweepState, Trial

log = logging.getLogger(__name__)

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_LIVE_ROWS = 20


def row_of(trial: Trial, state: SweepState) -> dict[str, Any]:
    return {
        "trial": trial.name,
        "status": trial.status,
        state.metric.name: trial.score,
        "steps": int(trial.evaluations[-1][0]) if trial.evaluations else 0,
        **without_secrets(trial.point),
        "seconds": round(trial.seconds, 1),
        "reason": redact(trial.reason),
    }


def as_csv(state: SweepState) -> bytes:
    rows = [row_of(trial, state) for trial in state.trials]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(value: Any) -> Any:
    """Quotes text that a spreadsheet would run as a formula. Negative numbers are left alone."""
    text = as_text(value) if isinstance(value, list | dict) else value
    if not (isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA_PREFIXES)):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text


class LiveTable:
    """Logs a line when a trial ends. On a terminal, running trials are shown live below."""

    def __init__(self, state: SweepState, space: Space) -> None:
        self._state = state
        names = list(row_of(Trial(0, dict.fromkeys(space)), state))
        self._names, self._widths = names, [max(len(name), 9) for name in names]

    @contextmanager
    def shown(self) -> Iterator[None]:
        log.info("%s", self._line(self._names))
        for trial in self._state.trials:
            self._print_if_ended(trial)
        with live_table() as self._show:
            yield

    def update(self, changed: Trial) -> None:
        running = [trial for trial in self._state.trials if trial.status == "running"]
        self._show(list(map(self._line_of, running[:_LIVE_ROWS])))
        self._print_if_ended(changed)

    def _print_if_ended(self, trial: Trial) -> None:
        if trial.status != "running":
            log.info("%s", self._line_of(trial))

    def _line_of(self, trial: Trial) -> str:
        row = row_of(trial, self._state) | {"reason": redact(trial.reason).partition("\n")[0]}
        return self._line(["" if value is None else as_text(value) for value in row.values()])

    def _line(self, cells: list[str]) -> str:
        padded = map(str.ljust, cells, self._widths)
        return printable("  ".join(padded).rstrip())
