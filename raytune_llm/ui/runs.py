"""What the UI knows of a run: its folder, and its job if the cluster still has that."""

import json
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, is_dataclass
from functools import cached_property
from typing import Any

from raytune_llm.config.option import options_of
from raytune_llm.config.stages import STAGES
from raytune_llm.errors import UserError
from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.models.origin import RESULTS_FILE, RUN_FILE
from raytune_llm.search.state import BEST_FILE, BEST_FOLDER, SWEEP_FILE
from raytune_llm.storage.location import Location
from raytune_llm.training.run_folder import (
    COMPLETIONS,
    PREDICT_FILE,
    PREDICTIONS_FILE,
    TRAINER_LOG,
    Record,
    RunFolder,
)
from raytune_llm.ui.jobs import Job
from raytune_llm.ui.launch import Launch
from raytune_llm.ui.text import as_text

_MARKS = {RUN_FILE, SWEEP_FILE, EVAL_REPORT}
_ENDS = {RESULTS_FILE, BEST_FILE, EVAL_REPORT}
_TAIL_BYTES = 2**22
_MOST_ANSWERS = 16
_MOST_NESTED = 4


@dataclass(frozen=True)
class Run:
    """One look at it: its log and its sweep are read once."""

    folder: Location
    job: Job | None

    @property
    def status(self) -> str:
        """Of a run that the command line started, only the end is known."""
        if self.job and (self.job.is_active or self.job.status == "failed"):
            return self.job.status  # any end in its folder is an earlier run's
        if self._has_ended():
            return "succeeded"
        return self.job.status if self.job else "unfinished"

    def launch(self) -> Launch:
        if self.job:
            return self.job.launch
        if not (stored := RunFolder(self.folder).stored_run()):
            raise UserError(f"{self.folder} holds no training run, and its job is gone.")
        return Launch("train", _changed(stored["config"]) | {"output_dir": self.folder.name})

    def text(self, name: str) -> str:
        return (self.folder / name).read().decode(errors="replace")

    @cached_property
    def records(self) -> list[Record]:
        return RunFolder(self.folder).records(TRAINER_LOG)

    @cached_property
    def sweep(self) -> Record:
        return json.loads(self.text(SWEEP_FILE) or "{}")

    def answers(self) -> list[Record]:
        """Some of the last step's completions, or else of the predictions."""
        for step in self._last_lines(COMPLETIONS)[-1:]:
            rows = zip(*step.values(), strict=True)
            return [dict(zip(step, row, strict=True)) for row in rows][:_MOST_ANSWERS]
        predicted = self._last_lines(PREDICTIONS_FILE)[:_MOST_ANSWERS]
        return [{key: value for key, value in each.items() if key != "input"} for each in predicted]

    def _last_lines(self, name: str) -> list[Record]:
        if not (stamp := self.folder.files(recursive=False).get(name)):
            return []
        start = max(stamp.size - _TAIL_BYTES, 0)
        lines = (self.folder / name).read(start).split(b"\n")
        return list(map(json.loads, lines[bool(start) : -1]))

    def _has_ended(self) -> bool:
        names, stored = self.folder.names(), RunFolder(self.folder).stored_run()
        if stored and stored["config"].get("predict_with_generate"):  # which comes last
            return PREDICT_FILE in names
        return bool(_ENDS.intersection(names))


def find_runs(saves: Location, jobs: dict[str, Job]) -> dict[str, Run]:
    """By their folders: those with a job, the newest first, and then the rest."""
    found = {name: Run(Location(name), job) for name, job in reversed(jobs.items())}
    for folder in reversed(_folders(saves)):
        found.setdefault(folder.name, Run(folder, None))
    return found


def trained_models(saves: Location) -> dict[str, Record]:
    """The run.json of each finished run and of each sweep's best, by its folder."""
    found = {}
    for folder in (each for top in _folders(saves) for each in (top, top / BEST_FOLDER)):
        with suppress(UserError):  # one from a later version
            if (folder / RESULTS_FILE).exists() and (run := RunFolder(folder).stored_run()):
                found[folder.name] = run
    return {name: run for name, run in found.items() if run["config"]["do_train"]}


def _folders(top: Location, depth: int = _MOST_NESTED) -> list[Location]:
    """Those of runs. LLaMA-Factory's users nest them, as in saves/model/lora/sft."""
    names, files = top.names(), top.files(recursive=False)
    if depth < _MOST_NESTED and _MARKS.intersection(names):
        return [top]
    inner = [top / name for name in names if depth and name not in files]
    return [found for each in inner for found in _folders(each, depth - 1)]


def _changed(stored: Record) -> Record:
    """The keys that are not at their defaults."""
    config = STAGES[stored["stage"]]
    usual: dict[str, Any] = {
        name: {} if option.default is MISSING else option.default
        for name, option in options_of(config).items()
    }
    usual = {k: asdict(v) if is_dataclass(v) else v for k, v in usual.items()}  # type: ignore[arg-type]
    usual = as_text(usual | config.defaults)
    return {key: value for key, value in as_text(stored).items() if usual.get(key) != value}
