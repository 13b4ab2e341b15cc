"""Running one group of workers with Ray Train's `TorchTrainer`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from raytune_llm import ray_compat
from raytune_llm.cluster.timeouts import collective_timeout
from raytune_llm.nodes import is_loopback_cluster, model_runtime_env
from raytune_llm.placement.bundles import Resources
from raytune_llm.process import ON_LOOPBACK

# Ray Train passes these on from the driver's environment to its controller.
_CONTROLLER_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # at the default, the end is noticed 2 s late
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process; our monitor does its job
}


def fit(
    train: Callable[[], bool], workers: int, per_worker: Resources, stall_timeout: float
) -> bool:
    """Call `train` on each worker, and return rank 0's result. Ray Train retries nothing."""
    with tempfile.TemporaryDirectory() as scratch, _controller_defaults():
        trainer = TorchTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu="GPU" in per_worker,
                resources_per_worker=dict(per_worker),
            ),
            torch_config=_torch_config(scratch, stall_timeout),
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                worker_runtime_env=model_runtime_env(),
                failure_config=ray.train.FailureConfig(
                    controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        ray_compat.drop_unused_train_actors(trainer)
        return bool(trainer.fit().return_value)


@contextmanager
def _controller_defaults() -> Iterator[None]:
    """Unlike `environment`, this undoes nothing that the main thread sets meanwhile."""
    added = {name: value for name, value in _CONTROLLER_ENV.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _torch_config(scratch: str, stall_timeout: float) -> TorchConfig:
    timeout = int(collective_timeout(stall_timeout).total_seconds())
    if is_loopback_cluster():
        return _LoopbackConfig(rendezvous_file=f"{scratch}/process_group", timeout_s=timeout)
    return TorchConfig(timeout_s=timeout)


@dataclass
class _LoopbackConfig(TorchConfig):
    """torch's usual rendezvous is a port on every interface.

    Where Ray is on 127.0.0.1, all workers are on this machine. So they rendezvous in a file, and
    communicate over the loopback interface.
    """

    rendezvous_file: str = ""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        worker_group.execute(_init_process_group, backend_config)


def _init_process_group(config: _LoopbackConfig) -> None:
    context = ray.train.get_context()
    os.environ.update(  # what torchrun and Ray's own backend set
        ON_LOOPBACK,
        RANK=str(context.get_world_rank()),
        WORLD_SIZE=str(context.get_world_size()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
        ACCELERATE_TORCH_DEVICE=str(get_device()),
    )
    dist.init_process_group(
        config.backend,  # TorchTrainer has chosen nccl or gloo
        f"file://{config.rendezvous_file}",
        timedelta(seconds=config.timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
