"""The worker of one-worker trials, which keeps its imports and its base model between them.

A `TorchTrainer` starts new processes for each run, and a short trial would spend most of its time
on their imports and on loading the model.
"""

import gc
import os
from dataclasses import dataclass
from typing import Any

import ray

from raytune_llm.cluster.events import EventQueue, RunCancelled
from raytune_llm.cluster.failures import find_cause
from raytune_llm.cluster.reservations import wait_until_free
from raytune_llm.cluster.restarts import RestartLoop
from raytune_llm.cluster.worker import Ranks, WorkerSpec, train_worker
from raytune_llm.nodes import model_runtime_env
from raytune_llm.placement.bundles import Resources
from raytune_llm.process import ON_LOOPBACK, never_collected

_SINGLE_RANK_ENV = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


# By default it would inherit the trial's placement group, which reserves no CPU or GPU.
@ray.remote(scheduling_strategy="DEFAULT")
class WarmWorker:
    def __init__(self, uses_gpu: bool) -> None:
        os.environ.update(
            _SINGLE_RANK_ENV | ON_LOOPBACK, DS_ACCELERATOR="cuda" if uses_gpu else "cpu"
        )
        with never_collected():
            import torch.distributed as dist

            from raytune_llm.models.base import BaseModelCache

        backend = "nccl" if uses_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self._base_cache = BaseModelCache()

    def train(self, spec: WorkerSpec, queue: EventQueue) -> bool:
        gc.collect()  # frees the previous run's model
        return train_worker(spec, queue, Ranks(), self._base_cache)


class WarmWorkerHandle:
    """Starts the WarmWorker actor when it is first needed, and again after it was closed."""

    def __init__(self, resources: Resources, timeout: float) -> None:
        self._resources, self._timeout = resources, timeout
        self._actor: Any = None

    def actor(self) -> Any:
        if self._actor is None:
            wait_until_free([self._resources], self._timeout)
            others = dict(self._resources)
            cpus, gpus, memory = (others.pop(name, 0) for name in ("CPU", "GPU", "memory"))
            self._actor = WarmWorker.options(  # type: ignore[attr-defined]
                num_cpus=cpus,
                num_gpus=gpus,
                memory=memory or None,
                resources=others,
                runtime_env=model_runtime_env(),
            ).remote(bool(gpus))
        return self._actor

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


@dataclass(kw_only=True)
class WarmRestartLoop(RestartLoop):
    """A RestartLoop that runs on the warm worker, in place of a `TorchTrainer`."""

    worker: WarmWorkerHandle

    def count_workers(self) -> int:
        self.worker.actor()
        return 1

    def fit(self, spec: ray.ObjectRef, workers: int) -> bool:
        try:
            return ray.get(self.worker.actor().train.remote(spec, self.queue))
        except Exception as error:
            if not find_cause(error, RunCancelled):  # after a failure, its state is unknown
                self.worker.close()
            raise
