"""sweep.json: what a sweep is, and what became of each trial. A resumed one goes on from it."""

import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from raytune_llm.errors import UserError
from raytune_llm.models.origin import FORMAT_VERSION, versioned
from raytune_llm.search.metric import Metric
from raytune_llm.search.space import Point
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import LOCK_FILE
from raytune_llm.training.plan import Plan
from raytune_llm.training.resuming import FREE_KEYS, WAYS_OUT
from raytune_llm.training.run_folder import RAY_LOG, RunFolder, digests

SWEEP_FILE, TABLE_FILE, REPORT_FILE = "sweep.json", "trials.csv", "report.html"
BEST_FILE, BEST_FOLDER, _TRIALS = "best.yaml", "best", "trials"

_WRITTEN_BY_A_SWEEP = (TABLE_FILE, REPORT_FILE, BEST_FILE, BEST_FOLDER, _TRIALS, SWEEP_FILE)


@dataclass
class Trial:
    number: int
    point: Point
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    # For each evaluation: the step, the share of all steps, and the metric.
    evaluations: list[list[float]] = field(default_factory=list)
    score: float | None = None  # the last of those, or that of the model that was saved
    seconds: float = 0.0
    start_seconds: float | None = None  # from being drawn to its first step's beginning
    reason: str = ""
    losses: int = 0  # how often its driver was lost
    is_pruned: bool = False
    settled: dict[str, Any] = field(default_factory=dict)  # keys that the sweep chose for it

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def share(self) -> float:
        return self.evaluations[-1][1] if self.evaluations else 0.0

    def see(self, step: int, share: float, score: float) -> None:
        earlier = [each for each in self.evaluations if each[0] < step]  # a restart repeats steps
        self.evaluations, self.score = [*earlier, [step, share, score]], score


class Ledger:
    def __init__(self, folder: Location, metric: Metric, identity: dict[str, Any]) -> None:
        """`identity` is all that must be the same for two sets of trials to be one sweep."""
        self.folder, self.metric = folder, metric
        self.trials: list[Trial] = []
        self._identity = json.loads(json.dumps(identity, default=str))
        self._is_to_clear = False
        self._digests: dict[str, int] | None = None
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.status == "finished"), None)

    def ranked(self) -> list[Trial]:
        """Those with a score. One that got further is taken to be better."""
        scored = [t for t in self.trials if t.score is not None and t.status != "failed"]
        return sorted(
            scored,
            key=lambda t: (
                -1 if t.status == "finished" else -t.share,
                self.metric.cost(t.score or 0),
            ),
        )

    def folder_of(self, trial: Trial) -> Location:
        return self.folder / _TRIALS / trial.name

    def open(self, overwrites: bool) -> None:
        names = set(self.folder.names()) - {LOCK_FILE, RAY_LOG}
        if SWEEP_FILE not in names:
            if names and (not overwrites or names & {*_WRITTEN_BY_A_SWEEP}):
                raise UserError(f"{self.folder} is not empty. Choose another `output_dir`.")
            return
        stored = self._read()
        if overwrites:
            self._is_to_clear = True
            return
        if changes := [
            f"`{key}` was {value!r} and is now {self._identity.get(key)!r}"
            for key, value in stored["identity"].items()
            if key not in FREE_KEYS and self._identity.get(key) != value
        ]:
            raise UserError(f"{self.folder} holds another sweep: {'; '.join(changes)}. {WAYS_OUT}")
        self.trials = [Trial(**each) for each in stored["trials"]]
        self._started -= stored["seconds"]
        self._digests = stored["data_digests"]
        if not self.best:  # the cause may have been mended since
            for trial in (each for each in self.trials if each.status == "failed"):
                self.trials[trial.number - 1] = Trial(trial.number, trial.point)

    def start(self, plan: Plan) -> None:
        """Once the data is known to be good: a sweep that cannot start must not delete another."""
        if self._is_to_clear:
            for name in _WRITTEN_BY_A_SWEEP:
                (self.folder / name).remove()
        if self._digests not in (None, digests(plan.counts)):
            raise UserError(f"The data has changed since the sweep in {self.folder}. {WAYS_OUT}")
        self._digests = digests(plan.counts)

    def save(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "data_digests": self._digests,
            "seconds": self.seconds,
            "trials": json.loads(json.dumps(list(map(asdict, self.trials)), default=str)),
        }
        RunFolder(self.folder).write_json(SWEEP_FILE, content)

    def _read(self) -> dict[str, Any]:
        try:
            stored = RunFolder(self.folder).read_json(SWEEP_FILE)
        except ValueError:
            raise UserError(
                f"{self.folder / SWEEP_FILE} is not JSON. Choose another folder."
            ) from None
        return versioned(stored, self.folder / SWEEP_FILE)
