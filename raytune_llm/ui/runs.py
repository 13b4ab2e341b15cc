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
from raytune_llm.ui.jobs import RayJob
from raytune_llm.ui.submission import Submission
from raytune_llm.ui.text import as_text

_MARKER_FILES = {RUN_FILE, SWEEP_FILE, EVAL_REPORT}
_FINAL_FILES = {RESULTS_FILE, BEST_FILE, EVAL_REPORT}
_TAIL_BYTES = 2**22
_MAX_COMPLETIONS = 16
_MAX_DEPTH = 4


@dataclass(frozen=True)
class RunSnapshot:
    """A run at one moment: its log and its sweep state are read once, and cached."""

    folder: Location
    job: RayJob | None

    @property
    def status(self) -> str:
        """The job's status. Without a job (a command-line run): succeeded or unfinished."""
        if self.job and (self.job.is_active or self.job.status == "failed"):
            return self.job.status  # any results in the folder are an earlier run's
        if self._has_ended():
            return "succeeded"
        return self.job.status if self.job else "unfinished"

    def submission(self) -> Submission:
        if self.job:
            return self.job.submission
        if not (stored := RunFolder(self.folder).stored_run()):
            raise UserError(f"{self.folder} holds no training run, and its job is gone.")
        if stored["config"]["stage"] not in STAGES:
            raise UserError(f"{self.folder} was saved by a TrainingClient, so it has no command.")
        return Submission(
            "train", _non_default_keys(stored["config"]) | {"output_dir": self.folder.name}
        )

    def text(self, name: str) -> str:
        return (self.folder / name).read().decode(errors="replace")

    @cached_property
    def records(self) -> list[Record]:
        return RunFolder(self.folder).records(TRAINER_LOG)

    @cached_property
    def sweep(self) -> Record:
        return json.loads(self.text(SWEEP_FILE) or "{}")

    def completions(self) -> list[Record]:
        """Some of the last step's completions, or else of the predictions."""
        for step in self._last_lines(COMPLETIONS)[-1:]:
            rows = zip(*step.values(), strict=True)
            return [dict(zip(step, row, strict=True)) for row in rows][:_MAX_COMPLETIONS]
        predicted = self._last_lines(PREDICTIONS_FILE)[:_MAX_COMPLETIONS]
        return [{key: value for key, value in each.items() if key != "input"} for each in predicted]

    def _last_lines(self, name: str) -> list[Record]:
        if not (stamp := self.folder.files(recursive=False).get(name)):
            return []
        start = max(stamp.size - _TAIL_BYTES, 0)
        lines = (self.folder / name).read(start).split(b"\n")
        return list(map(json.loads, lines[bool(start) : -1]))

    def _has_ended(self) -> bool:
        names, stored = self.folder.names(), RunFolder(self.folder).stored_run()
        if stored and stored["config"].get("predict_with_generate"):  # written last
            return PREDICT_FILE in names
        return bool(_FINAL_FILES.intersection(names))


def find_runs(saves: Location, jobs: dict[str, RayJob]) -> dict[str, RunSnapshot]:
    """Runs by folder: first those with a job, from the newest, and then the rest."""
    found = {name: RunSnapshot(Location(name), job) for name, job in reversed(jobs.items())}
    for folder in reversed(_folders(saves)):
        found.setdefault(folder.name, RunSnapshot(folder, None))
    return found


def trained_models(saves: Location) -> dict[str, Record]:
    """The run.json of each finished run and of each sweep's best, by its folder."""
    found = {}
    for folder in (each for top in _folders(saves) for each in (top, top / BEST_FOLDER)):
        with suppress(UserError):  # a run written by a later version
            if (folder / RESULTS_FILE).exists() and (run := RunFolder(folder).stored_run()):
                found[folder.name] = run
    return {name: run for name, run in found.items() if run["config"]["do_train"]}


def _folders(top: Location, depth: int = _MAX_DEPTH) -> list[Location]:
    """The run folders under `top`. LLaMA-Factory's users nest them, as in saves/model/lora/sft."""
    names, files = top.names(), top.files(recursive=False)
    if depth < _MAX_DEPTH and _MARKER_FILES.intersection(names):
        return [top]
    inner = [top / name for name in names if depth and name not in files]
    return [found for each in inner for found in _folders(each, depth - 1)]


def _non_default_keys(stored: Record) -> Record:
    """The keys that are not at their defaults."""
    config = STAGES[stored["stage"]]
    defaults: dict[str, Any] = {
        name: {} if option.default is MISSING else option.default
        for name, option in options_of(config).items()
    }
    defaults = {k: asdict(v) if is_dataclass(v) else v for k, v in defaults.items()}  # type: ignore[arg-type]
    defaults = as_text(defaults | config.defaults)
    return {key: value for key, value in as_text(stored).items() if defaults.get(key) != value}
