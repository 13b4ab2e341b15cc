"""The function that Ray Train runs on each worker: it hands Ray's parts to the core.

Ray Train's controller unpickles it too, so what is slow to import is imported inside it.
"""

import os
import socket
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray.train

from raytune_llm.cluster.desk import Line
from raytune_llm.errors import UserError
from raytune_llm.nodes import read_paths_from
from raytune_llm.serving.process import use_cores
from raytune_llm.storage.lock import holder
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan


@dataclass(frozen=True)
class Assignment:
    job: Job
    plan: Plan
    uses_gpu: bool
    zero_config: dict[str, Any]
    deployments: tuple[str, Any] | None
    lock_token: str
    home: str | None  # the driver's node


def train_on_worker(assignment: Assignment, desk: Any) -> bool:
    line = Line(desk, ray.train.get_context().get_world_rank())
    with line.open(assignment.job.config.cluster.stall_timeout):
        _require_folder(assignment)
        read_paths_from(assignment.home)
        return _train(assignment, line)


def _require_folder(assignment: Assignment) -> None:
    if holder(folder := assignment.job.folder) != assignment.lock_token:
        raise UserError(
            f"The node {socket.gethostname()} does not share {folder} with the driver. On several "
            "nodes, `output_dir` must be a URI such as s3://bucket/run, or on a shared disk."
        )


def _train(assignment: Assignment, line: Line) -> bool:
    # DeepSpeed would take any GPU that it sees, whether or not Ray gave it to this worker.
    os.environ["DS_ACCELERATOR"] = "cuda" if assignment.uses_gpu else "cpu"

    from raytune_llm.cluster.data import shard_name, tables_of
    from raytune_llm.models.hardware import Hardware
    from raytune_llm.training.deepspeed_engine import DeepSpeed
    from raytune_llm.training.services import Services
    from raytune_llm.training.worker import Surroundings, run_worker
    from raytune_llm.training.world import World

    job, context = assignment.job, ray.train.get_context()
    world = World(context.get_world_rank(), context.get_world_size())
    reserved = job.config.cluster.resources_per_worker.get("CPU", 0)
    use_cores(reserved, context.get_local_world_size() * (1 + job.config.overlaps))
    hardware = Hardware.detect(job.config.model.torch_dtype, gpu=assignment.uses_gpu)
    if hardware.is_gpu:  # DeepSpeed takes this for the device's index
        os.environ["LOCAL_RANK"] = str(hardware.device.index)

    services = Services()
    if assignment.deployments:
        from raytune_llm.cluster.deploy import connect_services

        services = connect_services(job.config.deployed, world.size, *assignment.deployments)
    shards = {
        split: [ray.train.get_dataset_shard(shard_name(split, n)) for n in range(len(sources))]
        for split, sources in job.sources.items()
    }
    around = Surroundings(
        tables={split: [partial(tables_of, s) for s in found] for split, found in shards.items()},
        hardware=hardware,
        world=world,
        backend=DeepSpeed(assignment.zero_config),
        services=services,
        show=line.put_nowait,
        should_pause=line.should_pause,
    )
    return run_worker(job, assignment.plan, around)
