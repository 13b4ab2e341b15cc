"""One worker that takes run after run, and keeps its imports and its base model between them."""

import gc
import os
from dataclasses import dataclass
from typing import Any

import ray

from raytune_llm.cluster.events import EventQueue, RunCancelled
from raytune_llm.cluster.failures import find_cause
from raytune_llm.cluster.placement import wait_until_free
from raytune_llm.cluster.restarts import RestartLoop
from raytune_llm.cluster.worker import Ranks, WorkerSpec, train_worker
from raytune_llm.nodes import MODEL_PROCESS_ENV, ON_LOOPBACK, Resources
from raytune_llm.process import never_collected

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


# Tune would put it in its maker's placement group, which holds nothing.
@ray.remote(runtime_env={"env_vars": MODEL_PROCESS_ENV}, scheduling_strategy="DEFAULT")
class WarmWorker:
    def __init__(self, uses_gpu: bool) -> None:
        os.environ.update(_ALONE | ON_LOOPBACK, DS_ACCELERATOR="cuda" if uses_gpu else "cpu")
        with never_collected():
            import torch.distributed as dist

            from raytune_llm.models.base import BaseModelCache

        backend = "nccl" if uses_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self._kept = BaseModelCache()

    def train(self, spec: WorkerSpec, queue: EventQueue) -> bool:
        gc.collect()  # the last run's model
        return train_worker(spec, queue, Ranks(), self._kept)


class WarmWorkerHandle:
    """The driver's end. The process starts when it is first needed."""

    def __init__(self, resources: Resources, timeout: float) -> None:
        self._resources, self._timeout = resources, timeout
        self._actor: Any = None

    def actor(self) -> Any:
        if self._actor is None:
            wait_until_free([self._resources], self._timeout)
            others = dict(self._resources)
            cpus, gpus, memory = (others.pop(name, 0) for name in ("CPU", "GPU", "memory"))
            self._actor = WarmWorker.options(  # type: ignore[attr-defined]
                num_cpus=cpus, num_gpus=gpus, memory=memory or None, resources=others
            ).remote(bool(gpus))
        return self._actor

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


@dataclass(kw_only=True)
class WarmRestartLoop(RestartLoop):
    worker: WarmWorkerHandle

    def count_workers(self) -> int:
        self.worker.actor()
        return 1

    def fit(self, spec: WorkerSpec, workers: int) -> bool:
        try:
            return ray.get(self.worker.actor().train.remote(spec, self.queue))
        except Exception as error:
            if not find_cause(error, RunCancelled):  # it may have left anything behind
                self.worker.close()
            raise
