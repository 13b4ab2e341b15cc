"""A training job from start to end, on the driver.

Processes take seconds to import, so they start before the data is read. They load no weights until
the driver publishes, on the event queue, that the data is valid. On GPUs the data comes first,
since the placement depends on the length of its rows. So it does for a model that takes images,
since the rows decide whether each process keeps the vision tower.

    driver    deploy | start workers | read the data | wait for the replicas | monitor, restart
    replicas         | import .......................| load                  |
    workers                          | import .......| load .................| train
"""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.cluster.events import EventQueue
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.monitor import OnRecord
from raytune_llm.cluster.reservations import wait_until_free
from raytune_llm.cluster.restarts import RestartLoop
from raytune_llm.cluster.worker import TrainingData, WorkerSpec
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.serve import ReplicaSettings
from raytune_llm.config.train_config import zero_config
from raytune_llm.console import Progress
from raytune_llm.nodes import find_capacity, this_node
from raytune_llm.placement.capacity import Capacity
from raytune_llm.placement.layout import Placement, can_start_while_encoding
from raytune_llm.placement.planner import place_without_memory, uses_gpus
from raytune_llm.ray_compat import free_resources_by_node, is_embedded
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan, Workers
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.trackers import tracked

log = logging.getLogger(__name__)


def train_on_ray(run: Run, lock_token: str) -> dict[str, float]:
    job, config = run.job, run.job.config
    with user_errors_unwrapped(), connected(dashboard=False), ExitStack() as stack:
        capacity = find_capacity()
        placement = place_without_memory(config, capacity)
        queue = stack.enter_context(closing(EventQueue()))
        listeners: list[OnRecord] = [stack.enter_context(closing(Progress(config.stage))).show]

        def on_record(record: Record) -> None:
            for listener in listeners:
                listener(record)
            run.callbacks(record)

        def read_data(workers: Workers) -> TrainingData:
            """Encode the rows with Ray Data, plan the steps, and start the trackers."""
            wait_until_free([{"CPU": 1}], config.cluster.resource_timeout)
            rows = EncodedRows(run.job)
            plan = run.plan(rows.encode, rows.keep, workers)
            listeners.append(stack.enter_context(tracked(run.job, plan.run_id)))
            return TrainingData(plan, rows)

        data = None
        if uses_gpus(config, capacity):
            place = cache(lambda longest: place_on_gpus(run.job, capacity, longest))
            data = read_data(lambda longest: place(longest)[1].workers)
            job, placement = place(data.plan.longest_group)
        elif job.model.tokenizer.processor:
            data = read_data(placement.workers)
            job = run.job
        log.info("Running %s with %s.", config.stage, placement.describe())
        if placement.workers > 1 and (key := config.needs_whole_state):
            log.info("With `%s`, each worker keeps the optimiser's whole state (ZeRO-0).", key)
        # The data also comes first if the other processes would leave it too few CPUs.
        if not can_start_while_encoding(placement, free_resources_by_node(), not is_embedded()):
            data = data or read_data(placement.workers)

        deployments = None
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most runs need none

            before_loading = partial(queue.wait_for, "data_checked")
            deployments = stack.enter_context(deployed(job, placement, before_loading))

        spec = WorkerSpec(
            job=job,
            uses_gpu="GPU" in placement.per_worker,
            zero_config=zero_config(config),
            deployments=deployments.address if deployments else None,
            lock=(job.folder, lock_token),
            driver_node=this_node(),
        )
        with closing(RestartLoop(run, spec, placement, queue, on_record)) as loop:
            loop.start()
            data = data or read_data(placement.workers)
            queue.publish("data_checked")  # the replicas load
            if deployments and _uses_vllm(job):
                # It holds its whole cache while it starts, in memory that a worker may need.
                deployments.wait_until_running()
            queue.publish("data", data)  # the workers load
            if deployments:
                deployments.wait_until_running()
            queue.publish("deployments_running")  # the workers train
            loop.run_until_finished(data)

        results = run.finish()
        if config.predicts_text:
            results = _predict(job, data.plan)
    log.info("Saved to %s.", job.folder)
    return results


def place_on_gpus(job: Job, capacity: Capacity, longest: int) -> tuple[Job, Placement]:
    """The job has a smaller micro-batch, if the default would not fit."""
    placed = job.placed_on(capacity, longest)
    log.info("%s", "\n".join(placed.describe()))
    return replace(job, config=placed.applied_to(job.config)), placed.placement


def _uses_vllm(job: Job) -> bool:
    return isinstance(job.config, OnlineConfig) and job.config.sampler.infer_backend == "vllm"


def _predict(job: Job, plan: Plan) -> dict[str, float]:
    from raytune_llm.cluster.infer import run_batch_job  # slow, and most runs need none
    from raytune_llm.evaluation.generation import predict_after

    replicas = ReplicaSettings(device_memory=job.config.cluster.device_memory)
    return predict_after(job, plan, partial(run_batch_job, replicas=replicas))
