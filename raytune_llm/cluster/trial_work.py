"""Making a trial's work, on the sweep's driver. Trials share their tokens where they can."""

import math
from dataclasses import replace
from typing import Any

from raytune_llm.cluster.data import Shards
from raytune_llm.cluster.placement import Placement
from raytune_llm.cluster.trial import Work
from raytune_llm.cluster.worker import Assignment, Course
from raytune_llm.config.model_checks import zero_config
from raytune_llm.console import only_new_warnings
from raytune_llm.data.tables import encode_here
from raytune_llm.nodes import this_node
from raytune_llm.search.ledger import Trial
from raytune_llm.search.sweep import MOST_HELD_OUT, Sweep
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.schedule import in_steps
from raytune_llm.training.trackers import TrackerEnvironment

_MOST_TOKENISATIONS = 8  # that are kept


class Workshop:
    def __init__(self, sweep: Sweep, placement: Placement, lock_token: str, at_once: int) -> None:
        self._sweep, self._placement, self._at_once = sweep, placement, at_once
        self._lock = sweep.folder, lock_token
        self._shards: dict[str, Shards] = {}
        self.deployments: tuple[str, Any] | None = None

    def look_at_data(self) -> Plan:
        """With Ray Data, while no trial holds any resource."""
        sweep = self._sweep
        job = replace(sweep.job, config=self._elsewhere(sweep.job))
        run = Run(job, like=sweep.ledger.recorded)
        shards = self._shards[_tokens_key(job)] = Shards(run.job)
        plan = run.plan(shards.encode, shards.keep, self._placement.workers)
        if sweep.chose_held_out and plan.held_out_rows > MOST_HELD_OUT:
            sweep.keys["val_size"] = MOST_HELD_OUT
        return plan

    def work_for(self, trial: Trial) -> Work:
        sweep = self._sweep
        with only_new_warnings(sweep.said):
            run = Run(prepare_job(sweep.config_of(trial)), like=sweep.ledger.recorded)
            shards, plan = self._plan(run)
        config = run.job.config
        given, steps = config.evaluation.eval_steps, plan.total_steps * sweep.settings.grace_period
        if not given or (sweep.stops_early and in_steps(given, plan.total_steps) > steps):
            evaluation = replace(config.evaluation, eval_steps=math.ceil(steps))
            run.job = replace(run.job, config=replace(config, evaluation=evaluation))
            trial.settled["eval_steps"] = evaluation.eval_steps
        for role in sweep.job.config.deployed.keys() - sweep.shared_roles:
            trial.settled[f"deployments.{role}.local"] = True
        assignment = Assignment(
            job=run.job,
            uses_gpu="GPU" in self._placement.per_worker,
            zero_config=zero_config(config),
            deployments=self.deployments,
            lock=self._lock,
            home=this_node(),
            neighbours=1 if "GPU" in self._placement.per_worker else self._at_once,
        )
        course, metric = Course(plan, shards), sweep.ledger.metric.name
        return Work(run, assignment, self._placement, course, metric, TrackerEnvironment())

    def _plan(self, run: Run) -> tuple[Shards, Plan]:
        key, workers = _tokens_key(run.job), self._placement.workers
        if shards := self._shards.get(key):
            run.job = replace(run.job, template=shards.job.template)  # one tokenizer to pickle
            return shards, run.plan(shards.again, lambda *_: None, workers)
        shards = Shards(run.job)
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
