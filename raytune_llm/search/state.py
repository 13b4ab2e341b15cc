"""sweep.json: a sweep's settings and the state of each trial. A sweep resumes from this file."""

import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from raytune_llm.errors import UserError
from raytune_llm.models.origin import FORMAT_VERSION, RESULTS_FILE, versioned
from raytune_llm.search.metric import Metric
from raytune_llm.search.space import Point, Space
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import LOCK_FILE
from raytune_llm.storage.manifest import Manifest
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.resuming import OVERWRITE_ADVICE, changed_settings, must_start_over
from raytune_llm.training.run_folder import RAY_LOG, RunFolder, as_json, as_stored

SWEEP_FILE, TABLE_FILE, REPORT_FILE = "sweep.json", "trials.csv", "report.html"
BEST_FILE, BEST_FOLDER, _TRIALS = "best.yaml", "best", "trials"

# Not a run's manifest file: a run in the same folder must not take the sweep's files for its own.
_MANIFEST_FILE = ".written-by-sweep.json"
_RESULTS = (TABLE_FILE, REPORT_FILE, BEST_FILE)
_TRIAL = re.compile(r"trial-\d{3,}")


@dataclass
class Trial:
    """One point of the search space, and how it did. The field names are keys in sweep.json."""

    number: int
    point: Point
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    # For each evaluation: the step, the fraction of all steps, and the metric.
    evaluations: list[list[float]] = field(default_factory=list)
    score: float | None = None  # the metric at the last evaluation, or of the saved model
    seconds: float = 0.0
    start_seconds: float | None = None  # from being suggested to the start of its first step
    reason: str = ""  # why it failed
    losses: int = 0  # how often its driver process died
    is_pruned: bool = False  # its weights and checkpoints have been deleted
    settled: dict[str, Any] = field(default_factory=dict)  # config keys that the sweep set for it

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def progress(self) -> float:
        """The fraction of its steps that it had taken at its last evaluation."""
        return self.evaluations[-1][1] if self.evaluations else 0.0

    def add_evaluation(self, step: int, progress: float, score: float) -> None:
        earlier = [each for each in self.evaluations if each[0] < step]  # a restart repeats steps
        self.evaluations, self.score = [*earlier, [step, progress, score]], score


class SweepState:
    """A sweep's trials and its folder. `open` loads them, and `start` makes the first write."""

    def __init__(
        self, folder: Location, metric: Metric, identity: dict[str, Any], space: Space
    ) -> None:
        """`identity` holds the settings that must be unchanged for a stored sweep to resume."""
        self.folder, self.metric = folder, metric
        self.manifest = Manifest(folder, _MANIFEST_FILE, earlier=partial(_files_of_sweep, folder))
        self.trials: list[Trial] = []
        self.is_finished = False
        self._identity, self._space = identity, space
        self._must_clear = False
        # The data's digests, the template's date and the held-out split, shared by all trials.
        self.data_record: dict[str, Any] | None = None
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.status == "finished"), None)

    def ranked(self) -> list[Trial]:
        """The trials with a score, best first. One that got further outranks a stopped one."""
        scored = [t for t in self.trials if t.score is not None and t.status != "failed"]
        return sorted(
            scored,
            key=lambda t: (
                -1 if t.status == "finished" else -t.progress,
                self.metric.cost(t.score or 0),
            ),
        )

    def folder_of(self, trial: Trial) -> Location:
        return self.folder / _TRIALS / trial.name

    def run_folders(self) -> dict[str, RunFolder]:
        """The run folders of the trials and of `best/`, by their paths in the sweep's folder."""
        trials = filter(_TRIAL.fullmatch, (self.folder / _TRIALS).names())
        names = [BEST_FOLDER, *(f"{_TRIALS}/{name}" for name in trials)]
        for name in (_TRIALS, SWEEP_FILE, *names):
            (self.folder / name).refuse_link()
        return {name: RunFolder(self.folder / name) for name in names}

    def open(self, overwrites: bool) -> None:
        """Loads the stored sweep. An unfinished, unchanged one resumes, even with `overwrites`."""
        names = set(self.folder.contents()) - {LOCK_FILE, RAY_LOG, _MANIFEST_FILE}
        if SWEEP_FILE not in names:
            if names and (not overwrites or names & {*_RESULTS, BEST_FOLDER, _TRIALS}):
                raise UserError(f"{self.folder} is not empty. Choose another `output_dir`.")
            return
        stored = self._read()
        changes = changed_settings(stored["identity"], self._identity, stored["format_version"])
        if overwrites and (changes or self._has_finished(stored)):
            self._must_clear = True
            return
        if changes:
            found = "; ".join(changes.values())
            raise UserError(f"{self.folder} holds another sweep: {found}. {OVERWRITE_ADVICE}")
        self.trials = [
            Trial(**each | {"point": self._with_credentials(each["point"])})
            for each in stored["trials"]
        ]
        self._started -= stored["seconds"]
        self.data_record = stored if stored.get("data_digests") else None
        if not self.best:  # retry the failed trials: the cause may have been fixed since
            for trial in (each for each in self.trials if each.status == "failed"):
                self.trials[trial.number - 1] = Trial(trial.number, trial.point)

    def start(self, job: Job, plan: Plan) -> None:
        """Checks the data against the stored sweep's, clears what is replaced, and saves.

        Call it once the data has been read: a sweep that cannot start must not delete another.
        """
        stored = self.data_record and self._row_counts() | self.data_record
        if stored and must_start_over(stored, job, plan, f"the sweep in {self.folder}"):
            self.trials, self._started, self._must_clear = [], time.monotonic(), True
            plan = replace(plan, held_out_by="tokens")
        self.data_record = {"format_version": FORMAT_VERSION, **plan.data_record()}
        self.manifest.adopt([SWEEP_FILE])  # it is the sweep's own, even if it was edited
        for folder in self.run_folders().values():
            if self._must_clear:
                folder.clear()
            else:
                folder.remove_secrets()
        if self._must_clear:
            self.manifest.remove([name for name in self.manifest.names() if name != SWEEP_FILE])
        self.save()

    def save(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            **(self.data_record or {}),
            "identity": self._identity,
            "seconds": self.seconds,
            "is_finished": self.is_finished,
            "trials": list(map(asdict, self.trials)),
        }
        self.manifest.write(SWEEP_FILE, as_json(content))

    def _row_counts(self) -> dict[str, Any]:
        """Format 1 stored the row counts only in the trials' run.json."""
        runs = (folder.stored_run() for folder in self.run_folders().values())
        return next(({"data": run["data"]} for run in runs if run), {})

    def _has_finished(self, stored: dict[str, Any]) -> bool:
        if stored["format_version"] > 1:
            return stored["is_finished"]
        is_running = any(trial["status"] == "running" for trial in stored["trials"])
        return not is_running and (self.folder / BEST_FOLDER / RESULTS_FILE).exists()

    def _with_credentials(self, stored: Point) -> Point:
        """Maps a stored point to the space's current values, which keep their URIs' credentials."""
        point = dict(stored)
        for key in stored.keys() & self._space.keys():
            if self._space[key].is_listed:
                values = self._space[key].values
                point[key] = values[as_stored(values).index(as_stored(stored[key]))]
        return point

    def _read(self) -> dict[str, Any]:
        try:
            stored = RunFolder(self.folder).read_json(SWEEP_FILE)
        except ValueError:
            raise UserError(
                f"{self.folder / SWEEP_FILE} is not JSON. Choose another folder."
            ) from None
        return versioned(stored, self.folder / SWEEP_FILE)


def _files_of_sweep(folder: Location) -> Iterator[str]:
    """The files that a format 1 sweep wrote. That format had no manifest."""
    if (folder / SWEEP_FILE).exists():
        yield SWEEP_FILE
        if (folder / TABLE_FILE).read().startswith(b"trial,status,"):  # written before the others
            yield from _RESULTS
