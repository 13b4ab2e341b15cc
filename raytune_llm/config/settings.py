"""The sections of settings that every stage has. Their keys share one flat namespace."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option
from raytune_llm.errors import UserError

_OFF = {"false": "no"}  # what most YAML readers make of a bare `no`


@dataclass(frozen=True, kw_only=True)
class TemplateSettings:
    template: str | None = option(
        None, help="A template's name or a .jinja file (default: the model's own chat template)."
    )
    default_system: str | None = option(
        None, help="The system prompt of conversations that have none."
    )
    enable_thinking: bool | None = option(
        None, help="Whether answers start with reasoning (default: as the template has it)."
    )


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    global_batch_size: int | None = option(
        None,
        help="Rows in a step (default: per_device_train_batch_size x gradient_accumulation_steps "
        "x num_workers).",
        ge=1,
    )
    per_device_train_batch_size: int = option(8, help="See `global_batch_size`.", ge=1)
    gradient_accumulation_steps: int = option(1, help="See `global_batch_size`.", ge=1)
    max_tokens_per_pass: int | None = option(
        None,
        help="Tokens in a forward pass. It sets memory and speed, never the result (default: what "
        "suits the device, at most per_device_train_batch_size x cutoff_len).",
        ge=1,
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    output_dir: str | None = option(
        None,
        help="The run folder: a path or a URI (default: saves/<stage>-<date>-<time>).",
        min_length=1,
    )
    overwrite_output_dir: bool = option(
        False, help="Replace the folder's run, unless it is unfinished and has these settings."
    )
    resume_from_checkpoint: str | bool | None = option(
        None, help="A checkpoint to go on from, or a run folder for its last one."
    )
    resume_only_model: bool = option(False, help="Take only its weights, and start at step 0.")
    num_train_epochs: float = option(3.0, help="Passes over the data.", gt=0)
    max_steps: int = option(-1, help="Steps to take, in place of epochs; -1 is unset.", ge=-1)
    seed: int = option(42, help="Seeds weights, data order, dropout and sampling.", ge=0, lt=2**32)
    logging_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        help="When trainer_log.jsonl gets a line, besides at evaluations and at the end.",
        aliases=_OFF,
    )
    logging_steps: int | float = option(
        1, help="Steps between those lines, or below 1 a share of all steps.", gt=0
    )
    save_strategy: Literal["steps", "epoch", "best", "no"] = option(
        "steps",
        help="When a checkpoint is saved: every `save_steps`, after each epoch, or at each new "
        "best evaluation. A run that is stopped saves one in any case.",
        aliases=_OFF,
    )
    save_steps: int | float = option(
        500, help="Steps between checkpoints, or below 1 a share of all steps.", gt=0
    )
    save_total_limit: int | None = option(
        None, help="Keep only this many of the last checkpoints, and the best one.", ge=1
    )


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
