"""The sections of settings that every stage has. Their keys share one flat namespace."""

from dataclasses import dataclass

from raytune_llm.config.option import option
from raytune_llm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    num_workers: int | tuple[int, int] | None = option(
        None,
        help="Training processes, or a range such as 2-8 that follows the cluster (default: one "
        "per GPU, or one on all the cores).",
    )
    sequence_parallel_size: int = option(1, help="Workers that share each sequence.", ge=1)
    resources_per_worker: dict[str, float] = option(
        {}, help="Ray resources of each worker, such as {GPU: 1} or {CPU: 4}."
    )
    deepspeed: str = option(
        "zero1", help="zero0 to zero3, zero2_offload, zero3_offload, or a DeepSpeed JSON file."
    )
    device_memory: float | None = option(
        None, help="GiB that the memory estimate must fit in (default: this machine's).", gt=0
    )
    resource_timeout: float = option(
        900.0, help="Seconds to wait for new nodes, or for resources that other jobs hold.", gt=0
    )
    max_failures: int = option(3, help="Restarts after a fault; -1 is no limit.", ge=-1)
    stall_timeout: float = option(
        1800.0, help="Seconds that a worker may stand still before it is replaced.", gt=0
    )

    @property
    def worker_range(self) -> tuple[int, int] | None:
        given = self.num_workers
        return (given, given) if isinstance(given, int) else given

    @property
    def most_workers(self) -> int | None:
        return self.worker_range[1] if self.worker_range else None


@dataclass(frozen=True, kw_only=True)
class Deployment:
    num_replicas: int | tuple[int, int] = option(
        1, help="Copies of the model, or a range such as 1-4 that follows the load."
    )
    target_requests: int = option(16, help="The load for each replica that a range aims at.", ge=1)
    num_gpus: float | None = option(
        None, help="GPUs for each replica (default: a share of one, if there is any).", ge=0
    )
    num_cpus: float = option(0.0, help="CPUs reserved for each replica.", ge=0)
    local: bool | None = option(None, help="Run it inside each worker, and not on Ray Serve.")

    def __post_init__(self) -> None:
        if not 1 <= self.fewest <= self.most:
            raise UserError("`num_replicas` must be at least 1, or a rising range such as 1-4.")
        if self.num_gpus and self.num_gpus > 1 and self.num_gpus % 1:
            raise UserError("`num_gpus` is a share of one GPU, or a whole number of them.")

    @property
    def fewest(self) -> int:
        return self.num_replicas if isinstance(self.num_replicas, int) else self.num_replicas[0]

    @property
    def most(self) -> int:
        return self.num_replicas if isinstance(self.num_replicas, int) else self.num_replicas[1]


@dataclass(frozen=True, kw_only=True)
class Deployments:
    policy: Deployment = option(Deployment(), help="Samples answers.")
    reward: Deployment = option(Deployment(), help="Scores them.")
    reference: Deployment = option(Deployment(), help="The policy as the run found it.")
    teacher: Deployment = option(Deployment(), help="The model that is distilled.")
    functions: Deployment = option(Deployment(), help="Runs reward functions and the scheduler.")


@dataclass(frozen=True, kw_only=True)
class DeploymentSettings:
    deployments: Deployments = option(
        Deployments(),
        help="`num_replicas`, `target_requests`, `num_gpus`, `num_cpus` or `local` of `policy`, "
        "`reward`, `reference`, `teacher` and `functions`.",
    )
