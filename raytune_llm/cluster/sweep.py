"""A sweep from start to end, on the driver: Ray Tune runs the trials that our state gives it."""

import logging
import math
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import Placement, count_side_by_side, place, wait_until_free
from raytune_llm.cluster.trial import SCORE, SHARE, TrialSpec, TrialTrainable
from raytune_llm.cluster.worker import TrainingData, WorkerSpec
from raytune_llm.config.train_config import zero_config
from raytune_llm.console import only_new_warnings
from raytune_llm.data.tables import encode_here
from raytune_llm.errors import UserError
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.nodes import Capacity, find_capacity, this_node
from raytune_llm.process import environment
from raytune_llm.search.results import prune, write_results
from raytune_llm.search.state import Trial
from raytune_llm.search.sweep import MOST_HELD_OUT, Sweep
from raytune_llm.search.table import LiveTable
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.loop import in_steps
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import RunFolder
from raytune_llm.training.trackers import TrackerEnvironment

log = logging.getLogger(__name__)


_TUNE_ENV = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # it would move a stopped trial away from its tracker's store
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
            *(sweep.sampler.search, sweep.sampler.count, at_once),
            *(
                "lowest" if sweep.state.metric.mode == "min" else "highest",
                sweep.state.metric.name,
            ),
            placement.describe(),
        )
        planner = TrialPlanner(sweep, placement, lock_token, at_once)
        wait_until_free([{"CPU": 1}], typical.config.cluster.resource_timeout)  # for Ray Data
        sweep.state.start(sweep.job, planner.look_at_data())
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most sweeps need none

            deployments = stack.enter_context(deployed(typical, placement))
            deployments.wait_until_running()
            planner.deployments = deployments.address
        table = LiveTable(sweep.state, sweep.space)
        with table.shown():
            _tune(sweep, SweepSearcher(sweep, planner, table, at_once), stack)
    return write_results(sweep)


def _count_at_once(sweep: Sweep, placement: Placement, capacity: Capacity) -> int:
    asked = sweep.settings.max_concurrent_trials
    if not asked and not sweep.job.config.cluster.resources_per_worker.get("CPU"):
        asked = None if "GPU" in placement.per_worker else 1  # that one uses all of the cores
    most = min(asked or sweep.sampler.count, sweep.sampler.count)
    nodes = capacity.at_most if sweep.settings.max_concurrent_trials else capacity.up
    return most if nodes is None else max(count_side_by_side(placement, nodes, most), 1)


def _tune(sweep: Sweep, searcher: "SweepSearcher", stack: ExitStack) -> None:
    stack.enter_context(environment(_TUNE_ENV))
    # A trial's driver holds no resource to speak of, and is beside the sweep's.
    beside = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    tuner = tune.Tuner(
        tune.with_resources(TrialTrainable, tune.PlacementGroupFactory([beside])),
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
        mode=sweep.state.metric.mode,
        max_t=1,
        grace_period=settings.grace_period,
        reduction_factor=settings.reduction_factor,
        stop_last_trials=False,
    )
    for trial in (each for each in sweep.state.trials if each.status != "running"):
        scheduler.on_trial_add(None, past := SimpleNamespace(trial_id=trial.name))
        for _, share, score in trial.evaluations:
            scheduler.on_trial_result(None, past, {SHARE: share, SCORE: score})
    return scheduler


class SweepSearcher(tune.search.Searcher):
    """First the trials that were interrupted, then new points. It keeps the state."""

    def __init__(
        self, sweep: Sweep, planner: "TrialPlanner", table: LiveTable, at_once: int
    ) -> None:
        super().__init__()
        self._sweep, self._planner, self._table, self._at_once = sweep, planner, table, at_once
        self._state = sweep.state
        self._waiting = [trial for trial in self._state.trials if trial.status == "running"]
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
                    spec = ray.put(self._planner.spec_for(trial))
                    self._running[trial_id] = trial, drawn
                    self._record(trial)
                    return {"spec": spec}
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
        """The state is its state."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its whole configuration, which nothing reads again."""
        return {}

    def _next_trial(self) -> Trial | None:
        state, budget = self._state, self._sweep.settings.time_budget_s
        if self._waiting:
            return self._waiting.pop(0)
        if not self._has_more or (budget and state.trials and state.seconds > budget):
            return None
        if (point := self._sweep.sampler.suggest(state.trials, state.ranked())) is None:
            return None
        state.trials.append(Trial(len(state.trials) + 1, point))
        return state.trials[-1]

    def _settle_if_finished(self, trial: Trial) -> bool:
        """A sweep may have been killed between a run's end and its entry."""
        folder, metric = RunFolder(self._state.folder_of(trial)), self._state.metric.name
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
        self._state.save()
        if trial.status != "running":
            prune(self._state)
        self._table.update(trial)


_MOST_TOKENISATIONS = 8  # that are kept


class TrialPlanner:
    def __init__(self, sweep: Sweep, placement: Placement, lock_token: str, at_once: int) -> None:
        self._sweep, self._placement, self._at_once = sweep, placement, at_once
        self._lock = sweep.folder, lock_token
        self._shards: dict[str, EncodedRows] = {}
        self.deployments: tuple[str, Any] | None = None

    def look_at_data(self) -> Plan:
        """With Ray Data, while no trial holds any resource."""
        sweep = self._sweep
        job = replace(sweep.job, config=self._elsewhere(sweep.job))
        run = Run(job, like=sweep.state.recorded)
        shards = self._shards[_tokens_key(job)] = EncodedRows(run.job)
        plan = run.plan(shards.encode, shards.keep, self._placement.workers)
        if sweep.chose_held_out and plan.held_out_rows > MOST_HELD_OUT:
            sweep.keys["val_size"] = MOST_HELD_OUT
        return plan

    def spec_for(self, trial: Trial) -> TrialSpec:
        sweep = self._sweep
        with only_new_warnings(sweep.said):
            run = Run(prepare_job(sweep.config_of(trial)), like=sweep.state.recorded)
            shards, plan = self._plan(run)
        config = run.job.config
        given, steps = config.evaluation.eval_steps, plan.total_steps * sweep.settings.grace_period
        if not given or (sweep.stops_early and in_steps(given, plan.total_steps) > steps):
            evaluation = replace(config.evaluation, eval_steps=math.ceil(steps))
            run.job = replace(run.job, config=replace(config, evaluation=evaluation))
            trial.settled["eval_steps"] = evaluation.eval_steps
        for role in sweep.job.config.deployed.keys() - sweep.shared_roles:
            trial.settled[f"deployments.{role}.local"] = True
        worker = WorkerSpec(
            job=run.job,
            uses_gpu="GPU" in self._placement.per_worker,
            zero_config=zero_config(config),
            deployments=self.deployments,
            lock=self._lock,
            driver_node=this_node(),
            concurrent_runs=1 if "GPU" in self._placement.per_worker else self._at_once,
        )
        data, metric = TrainingData(plan, shards), sweep.state.metric.name
        return TrialSpec(run, worker, self._placement, data, metric, TrackerEnvironment())

    def _plan(self, run: Run) -> tuple[EncodedRows, Plan]:
        key, workers = _tokens_key(run.job), self._placement.workers
        if shards := self._shards.get(key):
            run.job = replace(run.job, template=shards.job.template)  # one tokenizer to pickle
            return shards, run.plan(shards.reuse, lambda *_: None, workers)
        shards = EncodedRows(run.job)
        plan = run.plan(encode_here, shards.keep, workers)  # the trials may hold every CPU
        if len(self._shards) < _MOST_TOKENISATIONS:
            self._shards[key] = shards
        return shards, plan

    def _elsewhere(self, job: Job) -> Any:
        """Nothing is written there."""
        run = replace(job.config.run, output_dir=(job.folder / ".planning").name)
        return replace(job.config, run=run)


def _tokens_key(job: Job) -> str:
    """All that decides which rows are read, and what their tokens are."""
    config, held = job.config, job.config.evaluation
    rows = config.data, config.order.num_samples, held.eval_dataset, held.eval_split
    form = config.row_kind, config.reads_teacher_prompt, config.length, config.chat, config.masking
    return repr((rows, form, job.model.tokenizer))
