"""What a Ray worker runs: it gathers what Ray provides, and calls `raytune_llm.worker`.

The driver imports this module too, so the models' libraries are imported inside the functions.
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray.train

from raytune_llm.cluster.events import EventQueue, Reporter
from raytune_llm.cluster.timeouts import collective_timeout, set_timeout_of_new_groups
from raytune_llm.nodes import read_paths_from, use_cores
from raytune_llm.process import hidden, never_collected
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import require_shared
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

if TYPE_CHECKING:
    from raytune_llm.cluster.data import EncodedRows
    from raytune_llm.models.base import BaseModelCache
    from raytune_llm.worker import WorkerContext


class TrainingData(NamedTuple):
    plan: Plan
    rows: "EncodedRows"


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker is told."""

    job: Job
    uses_gpu: bool
    zero_config: dict[str, Any]
    deployments: tuple[str, Any] | None
    lock: tuple[Location, str] | None  # the folder that the driver has locked, and its token
    driver_node: str | None
    concurrent_runs: int = 1  # that share a node's cores, in a sweep
    gpu_share: float = 1  # of its GPU; deployments may have the rest
    # None for workers that start while the driver reads the data. They wait on the event queue for
    # it, and for the deployments.
    data: TrainingData | None = None


class Ranks(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1


def train_fn(spec: ray.ObjectRef, queue: EventQueue) -> bool:
    """The function that `TorchTrainer` calls on each worker, with a reference to the spec."""
    return train_worker(ray.get(spec), queue, ranks_in_trainer())


def ranks_in_trainer() -> Ranks:
    context = ray.train.get_context()
    return Ranks(context.get_world_rank(), context.get_world_size(), context.get_local_world_size())


def train_worker(
    spec: WorkerSpec, queue: EventQueue, ranks: Ranks, base_cache: "BaseModelCache | None" = None
) -> bool:
    """True if the run finished, and False if it paused. The process group must exist."""
    reporter = Reporter(queue, ranks.rank, bool(spec.job.config.reports.callbacks))
    with reporter.reporting(spec.job.config.cluster.stall_timeout):
        if spec.lock:
            require_shared(*spec.lock)
        context = worker_context(spec, reporter, ranks)
        from raytune_llm.worker import run_worker

        plan, rows = spec.data or queue.wait_for("data")
        context = replace(
            context,
            tables={
                split: [partial(rows.tables, split, number) for number in range(len(sources))]
                for split, sources in spec.job.sources.items()
            },
            wait_for_services=bool if spec.data else partial(queue.wait_for, "deployments_running"),
            base_cache=base_cache,
        )
        return run_worker(spec.job, plan, context)


def worker_context(spec: WorkerSpec, reporter: Reporter, ranks: Ranks) -> "WorkerContext":
    """Set this process up for a model. The context has no data yet."""
    read_paths_from(spec.driver_node)
    # DeepSpeed would take any GPU that it sees, whether or not Ray gave it to this worker.
    os.environ["DS_ACCELERATOR"] = "cuda" if spec.uses_gpu else "cpu"

    # DeepSpeed would import MLflow, for its autotuner. Only the driver reports to trackers.
    with never_collected(), hidden("mlflow"):
        from raytune_llm.engines.zero import DeepSpeed
        from raytune_llm.models.hardware import Hardware
        from raytune_llm.training.distributed import Communicator
        from raytune_llm.training.services import Services
        from raytune_llm.worker import WorkerContext

    config = spec.job.config
    set_timeout_of_new_groups(collective_timeout(config.cluster.stall_timeout))
    sharers = ranks.local_world_size * spec.concurrent_runs * (1 + config.overlaps)
    use_cores(config.cluster.resources_per_worker.get("CPU", 0), sharers)
    hardware = Hardware.detect(config.model.torch_dtype, gpu=spec.uses_gpu)
    if hardware.is_gpu:  # DeepSpeed takes this for the device's index
        os.environ["LOCAL_RANK"] = str(hardware.device.index)

    services = Services()
    if spec.deployments:
        from raytune_llm.serving.clients import connect_services

        services = connect_services(config.deployed, ranks.world_size, *spec.deployments)
        # Models that reserve nothing run on this worker's cores.
        scorers = [config.deployed.get(role) for role in ("reward", "reference")]
        is_unreserved = all(each and not (each.num_cpus or each.num_gpus) for each in scorers)
        services = replace(services, share_cores=is_unreserved and not hardware.is_gpu)
    return WorkerContext(
        tables={},
        hardware=hardware,
        comm=Communicator(ranks.rank, ranks.world_size),
        backend=DeepSpeed(spec.zero_config),
        services=services,
        on_record=reporter.report,
        on_micro_batch_size=reporter.report_micro_batch_size,
        should_pause=reporter.should_pause,
        should_stop=reporter.should_stop,
        gpu_share=spec.gpu_share,
    )
