"""A training job from start to end, on the driver.

driver    deploy | start workers | read the data | wait for the replicas | supervise
replicas         | import .......................| load                  |
workers                          | import .......| load .................| train
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache

from raytune_llm.cluster.attempts import Attempts
from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import Shards
from raytune_llm.cluster.desk import Promise, new_desk
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import can_start_while_encoding, place, wait_until_free
from raytune_llm.cluster.supervisor import Show
from raytune_llm.cluster.worker import Assignment, Course
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.train_config import zero_config
from raytune_llm.console import Progress
from raytune_llm.nodes import find_capacity, this_node
from raytune_llm.ray_compat import free_resources_by_node, is_embedded
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.trackers import tracked

log = logging.getLogger(__name__)


def train_on_ray(run: Run, lock_token: str) -> dict[str, float]:
    job, config = run.job, run.job.config
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=False))

        placement = place(config, find_capacity())
        log.info("Running %s with %s.", config.stage, placement.describe())
        if placement.workers > 1 and (key := config.needs_whole_state):
            log.info("With `%s`, each worker keeps the optimiser's whole state (ZeRO-0).", key)
        desk = stack.enter_context(new_desk())
        data_is_sound, all_is_loaded = Promise(desk), Promise(desk)
        viewers: list[Show] = [stack.enter_context(closing(Progress(config.stage))).show]

        @cache
        def read_data() -> Course:
            wait_until_free([{"CPU": 1}], config.cluster.resource_timeout)  # for Ray Data
            shards = Shards(job)
            plan = run.plan(shards.encode, shards.keep, placement.workers)
            viewers.append(stack.enter_context(tracked(job, plan.run_id)))
            data_is_sound.keep()
            return Course(plan, shards)

        if not can_start_while_encoding(
            placement, free_resources_by_node(), is_shared=not is_embedded()
        ):
            read_data()
        deployments = None
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most runs need none

            deployments = stack.enter_context(deployed(job, placement, data_is_sound.wait))

        def prepare(hand_over: Callable[[Course], None]) -> Course:
            course = read_data()
            if deployments and _sizes_cache_by_free_memory(job):
                deployments.wait_until_running()
            hand_over(course)
            if deployments:
                deployments.wait_until_running()
            all_is_loaded.keep()
            return course

        def show(record: Record) -> None:
            for viewer in viewers:
                viewer(record)

        assignment = Assignment(
            job=job,
            uses_gpu="GPU" in placement.per_worker,
            zero_config=zero_config(config),
            deployments=deployments.address if deployments else None,
            lock=(job.folder, lock_token),
            home=this_node(),
            wait_for_deployments=all_is_loaded.wait,
        )
        Attempts(run, assignment, placement, desk, show, prepare=prepare).until_finished()
        results = run.finish()
        if config.predicts_text:
            results = _predict(job, read_data().plan)
    log.info("Saved to %s.", job.folder)
    return results


def _sizes_cache_by_free_memory(job: Job) -> bool:
    """vLLM would count a trainer that loads on its GPU meanwhile against its own share."""
    return isinstance(job.config, OnlineConfig) and job.config.sampler.infer_backend == "vllm"


def _predict(job: Job, plan: Plan) -> dict[str, float]:
    from raytune_llm.cluster.infer import run_batch_job  # slow, and most runs need none
    from raytune_llm.evaluation.generation import predict_after

    return predict_after(job, plan, lambda work: run_batch_job(work, None))
