"""How workers find each other.

torch's usual meeting point is a port on every interface. Where Ray is on 127.0.0.1, all the
workers are on this machine, so they meet in a file and talk over the loopback interface.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend

from raytune_llm.serving.process import ON_LOOPBACK, is_loopback_cluster


def torch_config(scratch: str, stall_timeout: float) -> TorchConfig:
    """A worker that stalls is to be named before those that wait for it give up."""
    timeout = max(int(2 * stall_timeout), TorchConfig.timeout_s)
    if is_loopback_cluster():
        return _LoopbackConfig(meeting_file=f"{scratch}/process_group", timeout_s=timeout)
    return TorchConfig(timeout_s=timeout)


@dataclass
class _LoopbackConfig(TorchConfig):
    meeting_file: str = ""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join, backend, backend_config)


def _join(backend: str, config: _LoopbackConfig) -> None:
    _set_torch_distributed_env_vars()
    os.environ.update(ON_LOOPBACK)
    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{config.meeting_file}",
        timedelta(seconds=config.timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )
