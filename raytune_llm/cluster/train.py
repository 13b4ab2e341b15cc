"""A training job from start to end, on the driver."""

import logging
from contextlib import ExitStack

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import Shards
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import cluster_nodes, place, wait_until_free
from raytune_llm.cluster.trainer import fit, shown
from raytune_llm.cluster.worker import Assignment
from raytune_llm.config.model_checks import zero_config
from raytune_llm.training.run import Run
from raytune_llm.training.trackers import tracked

log = logging.getLogger(__name__)


def train_on_ray(run: Run) -> dict[str, float]:
    job, config = run.job, run.job.config
    if "runtime_resources" in job.folder.parts:
        log.warning("%s is in the job's copy of --working-dir, which Ray may delete.", job.folder)
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=bool(config.deployed)))

        placement = place(config, cluster_nodes())
        log.info("Running %s with %s.", config.stage, placement.describe())
        if placement.workers > 1 and (key := config.needs_whole_state):
            log.info("With `%s`, each worker keeps the optimiser's whole state (ZeRO-0).", key)
        wait_until_free([{"CPU": 1}], config.cluster.resource_timeout)  # for Ray Data
        shards = Shards(job)
        plan = run.plan(shards.encode, shards.keep, placement.workers)
        datasets = shards.datasets()
        wait_until_free(placement.bundles, config.cluster.resource_timeout)

        report = stack.enter_context(tracked(job, plan.run_id))
        deployments = None
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most runs need none

            deployments = stack.enter_context(deployed(job, placement.roles))
            # Serve may have spread its replicas over GPUs that the workers were to have.
            wait_until_free(placement.worker_bundles, config.cluster.resource_timeout)
        assignment = Assignment(
            job=job,
            plan=plan,
            uses_gpu="GPU" in placement.per_worker,
            zero_config=zero_config(config),
            deployments=deployments,
            events=stack.enter_context(shown(config.stage, report)),
        )
        fit(assignment, placement, datasets)
        results = run.finish()
    log.info("Saved to %s.", job.folder)
    return results
