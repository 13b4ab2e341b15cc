"""Runs a sweep on Ray Tune.

    SweepSearcher --TrialSpec--> Tune (concurrency limit, retries, ASHA) --> TrialTrainable
          ^                                                                       |
          +---------------- each evaluation, and the trial's end -----------------+

The searcher saves every result in sweep.json, and a sweep resumes from that file. Tune's own
experiment state is a pickle that need not load in another version, so it is thrown away.
"""

import logging
import math
import signal
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.reservations import wait_until_free
from raytune_llm.cluster.trial import PROGRESS, SCORE, TrialSpec, TrialTrainable
from raytune_llm.cluster.worker import TrainingData, WorkerSpec
from raytune_llm.config.run import in_steps
from raytune_llm.config.train_config import zero_config
from raytune_llm.console import only_new_warnings
from raytune_llm.data.tables import encode_here
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import endpoint_variables
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.nodes import find_capacity, this_node
from raytune_llm.placement.capacity import Capacity
from raytune_llm.placement.layout import Placement, count_side_by_side
from raytune_llm.placement.planner import place_without_memory, uses_gpus
from raytune_llm.process import environment, handler_restored
from raytune_llm.search.results import prune, write_results
from raytune_llm.search.state import Trial
from raytune_llm.search.sweep import MAX_HELD_OUT, Sweep
from raytune_llm.search.table import LiveTable
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import RunFolder
from raytune_llm.training.trackers import TrackerEnvironment

log = logging.getLogger(__name__)

_TUNE_ENV = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # it would move a stopped trial away from its tracker's store
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails has no score
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",  # sic; the trials log their own waits
}
_MAX_CACHED_ENCODINGS = 8
_KEYS_THAT_SAVE_MEMORY = {"model_name_or_path", "finetuning_type", "quantization_bit", "deepspeed"}
_KEYS_THAT_SAVE_MEMORY |= {"cutoff_len", "gradient_checkpointing", "max_tokens_per_pass"}


def sweep_on_ray(sweep: Sweep, lock_token: str) -> dict[str, Any]:
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=False))
        config, metric = sweep.base_config(), sweep.state.metric
        capacity = find_capacity()
        placement = place_without_memory(config, capacity)
        planner = TrialPlanner(sweep, placement, capacity, lock_token)
        wait_until_free([{"CPU": 1}], config.cluster.resource_timeout)  # for Ray Data
        job, plan = planner.encode_data()
        job = replace(job, config=config)
        if uses_gpus(job.config, capacity):
            placement = planner.placement = _place_on_gpus(sweep, job, capacity, plan.longest_group)
        max_concurrent = planner.max_concurrent = _max_concurrent_trials(sweep, placement, capacity)
        log.info(
            "A %s search of up to %d trials, %d at once, for the %s %s. Each has %s.",
            *(sweep.sampler.search, sweep.sampler.count, max_concurrent),
            *("lowest" if metric.mode == "min" else "highest", metric.name),
            placement.describe(),
        )
        sweep.state.start(sweep.job, plan)
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most sweeps need none

            deployments = stack.enter_context(deployed(job, placement))
            deployments.wait_until_running()
            planner.deployments = deployments.address
        table = LiveTable(sweep.state, sweep.space)
        with table.shown():
            _run_tuner(sweep, SweepSearcher(sweep, planner, table, max_concurrent), stack)
    return write_results(sweep)


def _place_on_gpus(sweep: Sweep, job: Job, capacity: Capacity, longest: int) -> Placement:
    """By the base config. Each trial is then checked in the same resources."""
    from raytune_llm.placement.runs import DoesNotFit  # slow, and sweeps on CPUs need none of it

    try:
        placed = job.placed_on(capacity, longest)
    except DoesNotFit:
        if job.config.deployed or not sweep.space.keys() & _KEYS_THAT_SAVE_MEMORY:
            raise
        return place_without_memory(job.config, capacity)  # some trials may fit all the same
    log.info("%s", "\n".join(placed.describe(lists_idle=False)))
    return placed.placement


def _max_concurrent_trials(sweep: Sweep, placement: Placement, capacity: Capacity) -> int:
    """Tune cannot work this out: it does not see the resources that a trial's workers take."""
    asked = sweep.settings.max_concurrent_trials
    if not asked and not sweep.job.config.cluster.resources_per_worker.get("CPU"):
        asked = None if "GPU" in placement.per_worker else 1  # on CPUs, one uses all of the cores
    most = min(asked or sweep.sampler.count, sweep.sampler.count)
    nodes = capacity.at_most if sweep.settings.max_concurrent_trials else capacity.up
    return most if nodes is None else max(count_side_by_side(placement, nodes, most), 1)


def _run_tuner(sweep: Sweep, searcher: "SweepSearcher", stack: ExitStack) -> None:
    stack.enter_context(environment(_TUNE_ENV))
    storage = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    tuner = tune.Tuner(
        TrialTrainable,
        tune_config=tune.TuneConfig(
            search_alg=searcher.limiter,
            scheduler=_asha(sweep) if sweep.uses_asha else None,
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=storage,
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            # Tune retries a trial that raises or dies. Ours report every error, a user's mistake
            # included, as a result, so only a trial whose driver process met a fault is retried.
            failure_config=tune.FailureConfig(max_failures=sweep.job.config.cluster.max_failures),
            callbacks=[_RetryCounter(searcher)],
        ),
    )
    # Tune's handlers would outlive it, and swallow the caller's next Ctrl-C.
    with handler_restored(signal.SIGINT), handler_restored(signal.SIGUSR1):
        tuner.fit()
    if not searcher.is_done:  # on Ctrl-C, `fit()` returns as if it had finished
        raise UserError(searcher.no_room) if searcher.no_room else KeyboardInterrupt


def _asha(sweep: Sweep) -> ASHAScheduler:
    """The scheduler. In a resumed sweep, the results of the ended trials are replayed into it."""
    settings = sweep.settings
    scheduler: Any = ASHAScheduler(
        time_attr=PROGRESS,
        metric=SCORE,
        mode=sweep.state.metric.mode,
        max_t=1,
        grace_period=settings.grace_period,
        reduction_factor=settings.reduction_factor,
        stop_last_trials=False,
    )
    for trial in (each for each in sweep.state.trials if each.status != "running"):
        scheduler.on_trial_add(None, past := SimpleNamespace(trial_id=trial.name))
        for _, progress, score in trial.evaluations:
            scheduler.on_trial_result(None, past, {PROGRESS: progress, SCORE: score})
    return scheduler


class SweepSearcher(Searcher):
    """Suggests the interrupted trials and then new points, and records results in sweep.json."""

    def __init__(
        self, sweep: Sweep, planner: "TrialPlanner", table: LiveTable, max_concurrent: int
    ) -> None:
        super().__init__()
        self._sweep, self._state, self._planner, self._table = sweep, sweep.state, planner, table
        self._pending = [trial for trial in self._state.trials if trial.status == "running"]
        self._running: dict[str, tuple[Trial, float]] = {}  # by Tune's id, with the start time
        self._has_more_points = self._has_room = True
        self.no_room: str | None = None  # why the last trial to get no resources did not
        # What `TuneConfig(max_concurrent_trials=...)` would wrap us in. We hold it, to lower it.
        self.limiter = ConcurrencyLimiter(self, max_concurrent)

    @property
    def is_done(self) -> bool:
        return not (self._has_more_points or self._running or self._pending)

    def suggest(self, trial_id: str) -> Any:
        if not self._has_room:
            return self.FINISHED
        while trial := self._next_trial():
            started = time.time()
            try:
                if not self._load_result_if_finished(trial):
                    spec = self._planner.put_spec(trial)
                    self._running[trial_id] = trial, started
                    self._save(trial)
                    return {"spec": spec}
            except UserError as error:
                trial.status, trial.reason = "failed", str(error)
            self._save(trial)
        self._has_more_points = False
        return None if self._running else self.FINISHED  # a running trial may yet be requeued

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._save(self._add_result(trial_id, result))

    def on_trial_retry(self, trial_id: str) -> None:
        trial, _ = self._running[trial_id]
        trial.losses += 1
        self._save(trial)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        result = result or {}
        if result.get("no_room"):  # not the point's fault
            self._pending.append(self._running.pop(trial_id)[0])
            self._lower_concurrency(result["reason"])
            return
        trial = self._add_result(trial_id, result)
        del self._running[trial_id]
        if error:  # Tune's retries are used up
            trial.losses += 1
            trial.status, trial.reason = "failed", "Its driver was lost too often. See ray.log."
        elif reason := result.get("reason"):
            trial.status, trial.reason = "failed", reason
        else:
            trial.status = "finished" if result.get("is_saved") else "stopped"
        self._save(trial)

    def save(self, checkpoint_path: str) -> None:
        """Nothing to do: sweep.json is the searcher's checkpoint."""

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its whole configuration, which nothing reads again."""
        return {}

    def _next_trial(self) -> Trial | None:
        state = self._state
        if self._pending:
            return self._pending.pop(0)
        if not self._has_more_points or self._is_out_of_time():
            return None
        if (point := self._sweep.sampler.suggest(state.trials, state.ranked())) is None:
            return None
        state.trials.append(Trial(len(state.trials) + 1, point))
        return state.trials[-1]

    def _is_out_of_time(self) -> bool:
        """Our budget lets running trials finish, and lets at least one start. Tune's does not.

        `TuneConfig.time_budget_s` is a `TimeoutStopper`, on which the controller stops every trial
        (`_stop_experiment_if_needed`). A stopped trial saves no model, so it cannot be the best.
        """
        budget = self._sweep.settings.time_budget_s
        return bool(budget and self._state.trials and self._state.seconds > budget)

    def _lower_concurrency(self, reason: str) -> None:
        log.warning("One trial fewer runs at once. %s", reason)
        self.no_room, limit = reason, self.limiter.max_concurrent - 1
        if limit:
            self.limiter.set_max_concurrency(limit)
        else:  # at a limit of 0 Tune would wait for ever, without asking us
            self._has_room = False

    def _load_result_if_finished(self, trial: Trial) -> bool:
        """The sweep may have been killed after a trial finished, and before that was recorded."""
        folder, metric = RunFolder(self._state.folder_of(trial)), self._state.metric.name
        if not (folder.location / RESULTS_FILE).exists():
            return False
        results = folder.read_json(RESULTS_FILE)
        if results.get(metric) is None:
            raise UserError(f"Its {metric} is not finite.")
        trial.add_evaluation(results["steps"], 1.0, results[metric])
        trial.status = "finished"
        return True

    def _add_result(self, trial_id: str, result: dict[str, Any]) -> Trial:
        trial, started = self._running[trial_id]
        trial.seconds = time.time() - started
        if loop_started := result.get("loop_started"):
            trial.start_seconds = loop_started - started
        if PROGRESS in result:
            trial.add_evaluation(result["step"], result[PROGRESS], result[SCORE])
        return trial

    def _save(self, changed: Trial) -> None:
        self._state.save()
        if changed.status != "running":
            prune(self._state)
        self._table.update(changed)


class _RetryCounter(tune.Callback):
    """Tune tells its callbacks of a retry, and not its searcher."""

    def __init__(self, searcher: SweepSearcher) -> None:
        self._searcher = searcher

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._searcher.on_trial_retry(trial.trial_id)


class TrialPlanner:
    """Turns a point into a TrialSpec. Trials share their encoded data where it is the same."""

    def __init__(
        self, sweep: Sweep, placement: Placement, capacity: Capacity, lock_token: str
    ) -> None:
        self._sweep, self._capacity = sweep, capacity
        self.placement, self.max_concurrent = placement, 1
        self._lock = sweep.folder, lock_token
        self._encoded: dict[str, EncodedRows] = {}
        self.deployments: tuple[str, Any] | None = None

    def encode_data(self) -> tuple[Job, Plan]:
        """Encodes the base config's data on Ray Data, before any trial holds a resource.

        The job's models keep their vision towers if those rows need them.
        """
        sweep, config = self._sweep, self._sweep.job.config
        # A Run looks in its folder for a run to resume, so give it an unused one. It writes none.
        unused = replace(config.run, output_dir=(sweep.folder / ".planning").name)
        job = replace(sweep.job, config=replace(config, run=unused))
        run = Run(job, like=sweep.state.data_record)
        rows = self._encoded[_encoding_key(job)] = EncodedRows(run.job)
        plan = run.plan(rows.encode, rows.keep, self.placement.workers)
        if sweep.chose_held_out and plan.held_out_rows > MAX_HELD_OUT:
            sweep.keys["val_size"] = MAX_HELD_OUT
        return run.job, plan

    def put_spec(self, trial: Trial) -> "ray.ObjectRef[TrialSpec]":
        """Puts the spec in the object store, since Tune copies and logs each trial's config."""
        sweep, uses_gpu = self._sweep, "GPU" in self.placement.per_worker
        with only_new_warnings(sweep.logged_warnings):
            run = Run(prepare_job(sweep.config_of(trial)), like=sweep.state.data_record)
            data = self._plan(run)
        if uses_gpu:  # a trial that does not fit fails here, with the change that would fit
            placed = run.job.placed_on(self._capacity, data.plan.longest_group, self.placement)
            run.job = replace(run.job, config=placed.applied_to(run.job.config))
        self._set_eval_steps(run, trial, data.plan.total_steps)
        for role in sweep.job.config.deployed.keys() - sweep.shared_roles:
            trial.settled[f"deployments.{role}.local"] = True
        worker = WorkerSpec(
            job=run.job,
            uses_gpu=uses_gpu,
            zero_config=zero_config(run.job.config),
            deployments=self.deployments,
            lock=self._lock,
            driver_node=this_node(),
            concurrent_runs=1 if uses_gpu else self.max_concurrent,
        )
        metric = sweep.state.metric.name
        environment = TrackerEnvironment(), endpoint_variables()
        return ray.put(TrialSpec(run, worker, self.placement, data, metric, *environment))

    def _plan(self, run: Run) -> TrainingData:
        key, workers = _encoding_key(run.job), self.placement.workers
        if rows := self._encoded.get(key):
            run.job = replace(run.job, template=rows.job.template)  # one tokenizer to pickle
            return TrainingData(run.plan(rows.reuse, lambda *_: None, workers), rows)
        rows = EncodedRows(run.job)
        plan = run.plan(encode_here, rows.keep, workers)  # not Ray Data: trials may hold every CPU
        if len(self._encoded) < _MAX_CACHED_ENCODINGS:
            self._encoded[key] = rows
        return TrainingData(plan, rows)

    def _set_eval_steps(self, run: Run, trial: Trial, total_steps: int) -> None:
        """Evaluates every `grace_period`, unless `eval_steps` is set and would not delay ASHA."""
        sweep, config = self._sweep, run.job.config
        given, steps = config.evaluation.eval_steps, total_steps * sweep.settings.grace_period
        if not given or (sweep.uses_asha and in_steps(given, total_steps) > steps):
            evaluation = replace(config.evaluation, eval_steps=math.ceil(steps))
            run.job = replace(run.job, config=replace(config, evaluation=evaluation))
            trial.settled["eval_steps"] = evaluation.eval_steps


def _encoding_key(job: Job) -> str:
    """All that decides which rows are read, and what their tokens are."""
    config, held = job.config, job.config.evaluation
    rows = config.data, config.order.num_samples, held.eval_dataset, held.eval_split
    form = config.row_kind, config.reads_teacher_prompt, config.length, config.chat, config.masking
    return repr((rows, form, job.model.tokenizer))
