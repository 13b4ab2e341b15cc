"""A sweep from start to end, on the driver: Ray Tune runs the trials that our ledger gives it."""

import logging
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import Placement, count_side_by_side, place
from raytune_llm.cluster.reserve import wait_until_free
from raytune_llm.cluster.train import deploy_around
from raytune_llm.cluster.trial import SCORE, SHARE, TrialDriver
from raytune_llm.cluster.trial_work import Workshop
from raytune_llm.errors import UserError
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.nodes import Capacity, find_capacity
from raytune_llm.search.ledger import Trial
from raytune_llm.search.results import prune, write_results
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import LiveTable
from raytune_llm.training.run_folder import RunFolder

log = logging.getLogger(__name__)

_TUNE_ENV = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails has no score
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",  # its spelling; workers wait, and say so
}


def sweep_on_ray(sweep: Sweep, lock_token: str) -> dict[str, Any]:
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=False))
        typical = replace(sweep.job, config=sweep.config_of_typical())
        capacity = find_capacity()
        placement = place(typical.config, capacity)
        at_once = _count_at_once(sweep, placement, capacity)
        log.info(
            "A %s search of up to %d trials, %d at once, for the %s %s. Each has %s.",
            *(sweep.points.search, sweep.points.count, at_once),
            *(
                "lowest" if sweep.ledger.metric.mode == "min" else "highest",
                sweep.ledger.metric.name,
            ),
            placement.describe(),
        )
        workshop = Workshop(sweep, placement, lock_token, at_once)
        wait_until_free([{"CPU": 1}], typical.config.cluster.resource_timeout)  # for Ray Data
        sweep.ledger.start(workshop.look_at_data())
        if placement.roles:
            workshop.deployments = deploy_around(typical, placement, stack)
        table = LiveTable(sweep.ledger, sweep.space)
        with table.shown():
            _tune(sweep, _Searcher(sweep, workshop, table, at_once), stack)
    return write_results(sweep)


def _count_at_once(sweep: Sweep, placement: Placement, capacity: Capacity) -> int:
    asked = sweep.settings.max_concurrent_trials
    if not asked and not sweep.job.config.cluster.resources_per_worker.get("CPU"):
        asked = None if "GPU" in placement.per_worker else 1  # that one uses all of the cores
    most = min(asked or sweep.points.count, sweep.points.count)
    nodes = capacity.at_most if sweep.settings.max_concurrent_trials else capacity.up
    return most if nodes is None else max(count_side_by_side(placement, nodes, most), 1)


def _tune(sweep: Sweep, searcher: "_Searcher", stack: ExitStack) -> None:
    stack.enter_context(mock.patch.dict(os.environ, _TUNE_ENV))
    # A trial's driver holds no resource to speak of, and is beside the sweep's.
    beside = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    tuner = tune.Tuner(
        tune.with_resources(TrialDriver, tune.PlacementGroupFactory([beside])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_scheduler(sweep) if sweep.stops_early else None,
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=stack.enter_context(
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            ),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    tuner.fit()
    if not searcher.is_done:  # Tune takes Ctrl-C as a reason to return
        raise UserError(searcher.lack) if searcher.lack else KeyboardInterrupt


def _scheduler(sweep: Sweep) -> ASHAScheduler:
    """It is told of the trials that ended before the sweep was resumed."""
    settings = sweep.settings
    scheduler: Any = ASHAScheduler(
        time_attr=SHARE,
        metric=SCORE,
        mode=sweep.ledger.metric.mode,
        max_t=1,
        grace_period=settings.grace_period,
        reduction_factor=settings.reduction_factor,
        stop_last_trials=False,
    )
    for trial in (each for each in sweep.ledger.trials if each.status != "running"):
        scheduler.on_trial_add(None, past := SimpleNamespace(trial_id=trial.name))
        for _, share, score in trial.evaluations:
            scheduler.on_trial_result(None, past, {SHARE: share, SCORE: score})
    return scheduler


class _Searcher(tune.search.Searcher):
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
