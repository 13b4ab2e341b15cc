"""What a worker runs: it hands Ray's parts to the core.

Ray Train's controller unpickles it too, so what is slow to import is imported inside it.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray.train

from raytune_llm.cluster.desk import Line
from raytune_llm.errors import UserError
from raytune_llm.nodes import read_paths_from
from raytune_llm.process import hidden, never_collected
from raytune_llm.serving.process import use_cores
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import holder
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

if TYPE_CHECKING:
    from raytune_llm.cluster.data import Shards


@dataclass(frozen=True)
class Assignment:
    """What is known before the data is read."""

    job: Job
    uses_gpu: bool
    zero_config: dict[str, Any]
    deployments: tuple[str, Any] | None
    lock: tuple[Location, str]  # the folder that the driver has locked, and its token
    home: str | None  # the driver's node
    wait_for_deployments: Callable[[], object] = bool
    neighbours: int = 1  # the runs that share a node's cores


class Course(NamedTuple):
    plan: Plan
    shards: "Shards"


class Seat(NamedTuple):
    rank: int
    workers: int
    workers_here: int
    kept: Any = None  # a BaseModelCache


def train_on_worker(assignment: Assignment, course: Callable[[], Course], desk: Any) -> bool:
    context = ray.train.get_context()
    seat = Seat(context.get_world_rank(), context.get_world_size(), context.get_local_world_size())
    return work(assignment, course, desk, seat)


def work(assignment: Assignment, course: Callable[[], Course], desk: Any, seat: Seat) -> bool:
    """Whether the run finished. `course` may wait for the driver, so it is called after imports."""
    line = Line(desk, seat.rank)
    with line.open(assignment.job.config.cluster.stall_timeout):
        _require_folder(*assignment.lock)
        read_paths_from(assignment.home)
        return _train(assignment, course, line, seat)


def _require_folder(folder: Location, token: str) -> None:
    if holder(folder) != token:
        raise UserError(
            f"The node {socket.gethostname()} does not share {folder} with the driver. On several "
            "nodes, `output_dir` must be a URI such as s3://bucket/run, or on a shared disk."
        )


def _train(assignment: Assignment, course: Callable[[], Course], line: Line, seat: Seat) -> bool:
    # DeepSpeed would take any GPU that it sees, whether or not Ray gave it to this worker.
    os.environ["DS_ACCELERATOR"] = "cuda" if assignment.uses_gpu else "cpu"

    # DeepSpeed would import MLflow, for its autotuner. Only the driver reports to trackers.
    with never_collected(), hidden("mlflow"):
        from raytune_llm.engines.zero import DeepSpeed
        from raytune_llm.models.hardware import Hardware
        from raytune_llm.training.distributed import Communicator
        from raytune_llm.training.services import Services
        from raytune_llm.worker import WorkerContext, run_worker

    job, config = assignment.job, assignment.job.config
    sharers = seat.workers_here * assignment.neighbours * (1 + config.overlaps)
    use_cores(config.cluster.resources_per_worker.get("CPU", 0), sharers)
    hardware = Hardware.detect(config.model.torch_dtype, gpu=assignment.uses_gpu)
    if hardware.is_gpu:  # DeepSpeed takes this for the device's index
        os.environ["LOCAL_RANK"] = str(hardware.device.index)

    services = Services()
    if assignment.deployments:
        from raytune_llm.serving.clients import connect_services

        services = connect_services(config.deployed, seat.workers, *assignment.deployments)
        judges = [config.deployed.get(role) for role in ("reward", "reference")]
        is_unreserved = all(each and not (each.num_cpus or each.num_gpus) for each in judges)
        services = replace(services, share_cores=is_unreserved and not hardware.is_gpu)
    plan, shards = course()
    context = WorkerContext(
        tables={
            split: [partial(shards.tables, split, number) for number in range(len(sources))]
            for split, sources in job.sources.items()
        },
        hardware=hardware,
        comm=Communicator(seat.rank, seat.workers),
        backend=DeepSpeed(assignment.zero_config),
        services=services,
        wait_for_services=assignment.wait_for_deployments,
        show=line.show,
        should_pause=line.should_pause,
        kept=seat.kept,
    )
    return run_worker(job, plan, context)
