"""Ray Tune's source of trials: the sweep's ledger."""

import logging
import time
from typing import Any

import ray
from ray import tune

from raytune_llm.cluster.trial import SCORE, SHARE
from raytune_llm.cluster.trial_work import Workshop
from raytune_llm.errors import UserError
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.search.ledger import Trial
from raytune_llm.search.results import prune
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import LiveTable
from raytune_llm.training.run_folder import RunFolder

log = logging.getLogger(__name__)


class LedgerSearcher(tune.search.Searcher):
    """First the trials that were interrupted, then new points. It keeps the ledger."""

    def __init__(self, sweep: Sweep, workshop: Workshop, table: LiveTable, at_once: int) -> None:
        super().__init__()
        self._sweep, self._workshop, self._table, self._at_once = sweep, workshop, table, at_once
        self._ledger = sweep.ledger
        self._waiting = [trial for trial in self._ledger.trials if trial.status == "running"]
        self._running: dict[str, tuple[Trial, float]] = {}  # with when each was drawn
        self._has_more = True
        self.lack: str | None = None

    @property
    def is_done(self) -> bool:
        return not (self._has_more or self._running or self._waiting)

    def suggest(self, trial_id: str) -> Any:
        if len(self._running) >= self._at_once:
            return None if self._running else self.FINISHED
        while trial := self._next_trial():
            drawn = time.time()
            try:
                if not self._settle_if_finished(trial):
                    work = ray.put(self._workshop.work_for(trial))
                    self._running[trial_id] = trial, drawn
                    self._record(trial)
                    return {"work": work}
            except UserError as error:
                trial.status, trial.reason = "failed", str(error)
            self._record(trial)
        self._has_more = False
        return None if self._running else self.FINISHED  # a running one may have to start again

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._record(self._take_in(trial_id, result))

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if error:  # its driver was lost; the run resumes in another
            trial, _ = self._running.pop(trial_id)
            trial.losses += 1
            if not 0 <= self._sweep.job.config.cluster.max_failures < trial.losses:
                self._waiting.append(trial)
                return
            trial.status, trial.reason = "failed", "Its driver was lost too often. See ray.log."
        elif result and result.get("no_room"):  # that is not the point's fault
            self._waiting.append(self._running.pop(trial_id)[0])
            self._at_once, self.lack = self._at_once - 1, result["reason"]
            log.warning("One trial fewer runs at once. %s", self.lack)
            return
        else:
            trial = self._take_in(trial_id, result or {})
            del self._running[trial_id]
            trial.reason = (result or {}).get("reason", "")
            is_saved = (result or {}).get("is_saved")
            trial.status = "failed" if trial.reason else "finished" if is_saved else "stopped"
        self._record(trial)

    def save(self, checkpoint_path: str) -> None:
        """The ledger is its state."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its whole configuration, which nothing reads again."""
        return {}

    def _next_trial(self) -> Trial | None:
        ledger, budget = self._ledger, self._sweep.settings.time_budget_s
        if self._waiting:
            return self._waiting.pop(0)
        if not self._has_more or (budget and ledger.trials and ledger.seconds > budget):
            return None
        if (point := self._sweep.points.next(ledger.trials, ledger.ranked())) is None:
            return None
        ledger.trials.append(Trial(len(ledger.trials) + 1, point))
        return ledger.trials[-1]

    def _settle_if_finished(self, trial: Trial) -> bool:
        """A sweep may have been killed between a run's end and its entry."""
        folder, metric = RunFolder(self._ledger.folder_of(trial)), self._ledger.metric.name
        if not (folder.location / RESULTS_FILE).exists():
            return False
        results = folder.read_json(RESULTS_FILE)
        if results.get(metric) is None:
            raise UserError(f"Its {metric} is not finite.")
        trial.see(results["steps"], 1.0, results[metric])
        trial.status = "finished"
        return True

    def _take_in(self, trial_id: str, result: dict[str, Any]) -> Trial:
        trial, drawn = self._running[trial_id]
        trial.seconds = time.time() - drawn
        if began := result.get("began"):
            trial.start_seconds = began - drawn
        if SHARE in result:
            trial.see(result["step"], result[SHARE], result[SCORE])
        return trial

    def _record(self, trial: Trial) -> None:
        self._ledger.save()
        if trial.status != "running":
            prune(self._ledger)
        self._table.update(trial)
