"""The Ray Serve deployments: policy, reward model, reference, teacher and reward functions.

A driver imports this module to deploy them, so only the replicas import torch and transformers.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle, serve
from ray.serve.config import RequestRouterConfig
from ray.serve.metrics import Counter, Gauge, Histogram

from raytune_llm.config.cluster import Deployment
from raytune_llm.config.model import DtypeName
from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import INITIAL_VERSION, Request, Sample, join_deltas
from raytune_llm.nodes import (
    keep_replica_on_loopback,
    model_runtime_env,
    read_paths_from,
    this_node,
    use_cores,
)
from raytune_llm.process import never_collected

if TYPE_CHECKING:
    from raytune_llm.generation.sampler import LocalSampler
    from raytune_llm.models.hardware import Hardware
    from raytune_llm.models.head import OutputHead
    from raytune_llm.models.inference import CompletionOutputs
    from raytune_llm.models.model import Weights
    from raytune_llm.rewards.calls import RewardCall
    from raytune_llm.rewards.scorer import Scorable, Score

GRACEFUL_SHUTDOWN_SECONDS = 60  # for the open requests of a replica that is being stopped
_REPORT_SECONDS = 2.0
_SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_UNLIMITED = 2**20  # a session's calls wait in its replica's sampler, and not for another replica
_TTFT_BUCKETS = [0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


@dataclass(frozen=True)
class ReplicaSpec:
    """How a replica loads its model, and with which resources."""

    load: Callable[[Hardware], Any]
    dtype: DtypeName
    resources: Deployment
    max_ongoing_requests: int = 64  # Serve queues the rest, for the first free replica
    has_sessions: bool = False  # the calls of a session all go to one replica, for its KV cache
    overlaps: bool = False  # it runs while the trainer does, so they split the node's cores
    concurrent_loads: int = 1  # these split the cores too, or their threads would spin
    driver_node: str | None = field(default_factory=this_node)  # where the config was read

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_spec, (cloudpickle.dumps(vars(self)),)

    def load_model(self) -> Any:
        with never_collected():
            from raytune_llm.models.hardware import Hardware

        keep_replica_on_loopback()
        read_paths_from(self.driver_node)
        cpus, gpus = self.resources.num_cpus, self.resources.num_gpus or 0
        use_cores(cpus, self.resources.fewest * self.concurrent_loads)
        model = self.load(replace(Hardware.detect(self.dtype, gpu=bool(gpus)), gpus=gpus))
        use_cores(cpus, self.resources.fewest * (1 + self.overlaps))
        return model


def _unpickle_spec(pickled: bytes) -> ReplicaSpec:
    with never_collected():  # unpickling imports the libraries, which is slow with GC on
        return ReplicaSpec(**cloudpickle.loads(pickled))


class _Replica:
    """Runs the model on one thread, which leaves the event loop free for health checks.

    Loading runs there too: Serve awaits the constructor, and can stop the replica meanwhile.
    """

    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        self._thread = ThreadPoolExecutor(1)
        self._model = await self._run(spec.load_model)

    async def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))


class Policy(_Replica):
    """Its sampler has its own thread, and batches all calls."""

    async def __init__(self, spec: ReplicaSpec, store: Any = None) -> None:  # type: ignore[misc]
        await super().__init__(spec)
        self._model.fetch = partial(_fetch_weights, store) if store else None
        self._serves_clients = store is None  # and not a run's rollouts
        # On a CPU, sending messages competes with the model for cores.
        self._seconds_per_message = 0.002 if spec.resources.num_gpus else 0.05
        self._metrics = SamplerMetrics(self._model)

    async def sample(
        self, requests: Sequence[Request], version: int = INITIAL_VERSION
    ) -> list[Sample]:
        deltas = [delta async for some in self.stream(requests, version) for delta in some.items()]
        return list(join_deltas(deltas).values())

    async def stream(
        self, requests: Sequence[Request], version: int = INITIAL_VERSION
    ) -> AsyncIterator[dict[int, Sample]]:
        count = self._metrics.start_call()
        stream = self._model.stream_async(requests, version, self._pause, self._serves_clients)
        async with aclosing(stream):
            async for deltas in stream:
                count(deltas)
                yield deltas

    async def sleep(self) -> bool:
        return await self._run(self._model.sleep)

    def _pause(self) -> float:
        """A Serve message costs far more than a token, so a busy replica sends fewer."""
        return min((self._model.unfinished + 3) * self._seconds_per_message, 1.0)

    def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if self._model.failure:
            raise self._model.failure
        self._model.engine.check_health()


def _fetch_weights(store: Any, version: int) -> Iterator[Weights]:
    import safetensors.torch

    for bucket in ray.get(store.get.remote(version)):
        yield safetensors.torch.load(ray.get(bucket))


class Reward(_Replica):
    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]:
        return await self._run(self._model.score, items, max_length)


class Reference(_Replica):
    async def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        return await self._run(self._model.read, groups)


class Teacher(Reference):
    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await self._run(self._model.sample, requests)

    async def head(self) -> OutputHead:
        import torch

        return await self._run(self._model.head, torch.device("cpu"))


class Functions(_Replica):
    async def run(self, calls: Sequence[RewardCall]) -> list[Any]:
        return await asyncio.to_thread(self._model.run, calls)


def bind(name: str, role: type[_Replica], spec: ReplicaSpec, *arguments: Any) -> serve.Application:
    """The Serve application for one role. A range of replicas turns autoscaling on."""
    resources = spec.resources
    scale: dict[str, Any] = {"num_replicas": resources.fewest}
    if resources.most > resources.fewest:
        limits = {"min_replicas": resources.fewest, "max_replicas": resources.most}
        timing = {"upscale_delay_s": 5, "metrics_interval_s": 2, "look_back_period_s": 10}
        load = {"target_ongoing_requests": resources.target_requests}
        scale = {"autoscaling_config": limits | timing | load}
    if spec.has_sessions and resources.most > 1:
        scale["request_router_config"] = RequestRouterConfig(request_router_class=_SESSION_ROUTER)
    deployment = serve.deployment(
        role,
        name=name,
        max_ongoing_requests=_UNLIMITED if spec.has_sessions else spec.max_ongoing_requests,
        max_constructor_retry_count=2,
        health_check_period_s=5,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=GRACEFUL_SHUTDOWN_SECONDS,
        ray_actor_options={
            "num_cpus": resources.num_cpus,
            "num_gpus": resources.num_gpus or 0,
            "runtime_env": model_runtime_env(),
        },
        **scale,
    )
    return deployment.bind(spec, *arguments)


class SamplerMetrics:
    """A sampler's load and speed as Ray metrics, which Serve tags by deployment and replica."""

    def __init__(self, sampler: LocalSampler) -> None:
        self._sampler = sampler
        self._tokens = 0
        self._waiting = Gauge("raytune_llm_queue_length", "Sequences waiting to join the batch.")
        self._running = Gauge("raytune_llm_batch_size", "Sequences in the batch.")
        self._speed = Gauge("raytune_llm_tokens_per_second", "Tokens generated per second.")
        self._total = Counter("raytune_llm_generated_tokens", "Tokens generated.")
        self._time_to_first_token = Histogram(
            "raytune_llm_time_to_first_token_seconds", "Time to first token.", _TTFT_BUCKETS
        )
        threading.Thread(target=self._report, daemon=True).start()

    def start_call(self) -> Callable[[dict[int, Sample]], None]:
        """Returns the function that counts that call's deltas."""
        started: float | None = time.monotonic()

        def count(deltas: dict[int, Sample]) -> None:
            nonlocal started
            tokens = sum(len(delta.ids) for delta in deltas.values())
            self._tokens += tokens
            if started and tokens:
                self._time_to_first_token.observe(time.monotonic() - started)
                started = None

        return count

    def _report(self) -> None:
        reported, then = 0, time.monotonic()
        while True:
            time.sleep(_REPORT_SECONDS)
            new, now = self._tokens - reported, time.monotonic()
            waiting = self._sampler.engine.waiting
            self._waiting.set(waiting)
            self._running.set(max(self._sampler.unfinished - waiting, 0))
            self._speed.set(new / (now - then))
            if new:
                self._total.inc(new)
            reported, then = reported + new, now


@ray.remote(max_restarts=-1, max_task_retries=-1)
class WeightStore:
    """The actor from which policy replicas fetch the trainer's weights.

        trainer --put--> WeightStore <--get-- a replica asked for a version that it lacks

    Replicas pull, so one that has just restarted catches up like any other. The actor holds only an
    object reference for each bucket; the bytes stay in Ray's object store.
    """

    def __init__(self) -> None:
        self._version = 0
        self._buckets: list[ray.ObjectRef] = []

    def put(self, buckets: list[ray.ObjectRef]) -> int:
        self._version = max(self._version + 1, time.time_ns())  # unique, even across restarts
        self._buckets = buckets
        return self._version

    def get(self, version: int) -> list[ray.ObjectRef]:
        if version != self._version:
            raise ConnectionError(f"The weights of version {version} are no longer held.")
        return self._buckets
