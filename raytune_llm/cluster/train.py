"""A training job from start to end, on the driver."""

import logging
from contextlib import ExitStack, closing
from typing import Any

from raytune_llm.cluster.attempts import Attempts
from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import Shards
from raytune_llm.cluster.desk import new_desk
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import Placement, place, replica_bundles
from raytune_llm.cluster.reserve import reserved, wait_until_free
from raytune_llm.cluster.worker import Assignment
from raytune_llm.config.model_checks import zero_config
from raytune_llm.console import Progress
from raytune_llm.nodes import find_capacity, this_node
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.trackers import tracked

log = logging.getLogger(__name__)


def train_on_ray(run: Run, lock_token: str) -> dict[str, float]:
    job, config = run.job, run.job.config
    if "/runtime_resources/" in job.folder.name:
        log.warning("%s is in the job's copy of --working-dir, which Ray may delete.", job.folder)
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=False))

        placement = place(config, find_capacity())
        log.info("Running %s with %s.", config.stage, placement.describe())
        if placement.workers > 1 and (key := config.needs_whole_state):
            log.info("With `%s`, each worker keeps the optimiser's whole state (ZeRO-0).", key)
        wait_until_free([{"CPU": 1}], config.cluster.resource_timeout)  # for Ray Data
        shards = Shards(job)
        plan = run.plan(shards.encode, shards.keep, placement.workers)

        report = stack.enter_context(tracked(job, plan.run_id))
        progress = stack.enter_context(closing(Progress(config.stage)))

        def show(record: Record) -> None:
            progress.show(record)
            report(record)

        assignment = Assignment(
            job=job,
            plan=plan,
            uses_gpu="GPU" in placement.per_worker,
            zero_config=zero_config(config),
            deployments=deploy_around(job, placement, stack) if placement.roles else None,
            lock=(job.folder, lock_token),
            home=this_node(),
        )
        Attempts(
            run, assignment, placement, shards, stack.enter_context(new_desk()), show
        ).until_finished()
        results = run.finish()
        if config.predicts_text:
            results = _predict(job, plan)
    log.info("Saved to %s.", job.folder)
    return results


def _predict(job: Job, plan: Plan) -> dict[str, float]:
    from raytune_llm.cluster.spread import spread  # slow, and most runs need none
    from raytune_llm.evaluation.after_training import predict_after

    return predict_after(job, plan, lambda work: spread(work, None))


def deploy_around(job: Job, placement: Placement, stack: ExitStack) -> tuple[str, Any]:
    """The replicas choose first. Then the workers' room is held, or Serve would spread into it."""
    from raytune_llm.cluster.deploy import deployed  # slow, and most runs need none

    timeout = job.config.cluster.resource_timeout
    wait_until_free(placement.bundles, timeout)  # the autoscaler should see all of it at once
    with ExitStack() as for_workers:
        with reserved(replica_bundles(placement.roles), timeout):
            for_workers.enter_context(reserved(placement.worker_bundles, timeout))
        return stack.enter_context(deployed(job, placement.roles))
