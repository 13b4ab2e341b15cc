"""The policy, reward and reference models as Ray Serve deployments."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray
import safetensors.torch
from ray import serve

from raytune_llm.config.model import DtypeName
from raytune_llm.config.settings import Deployment
from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import Reading
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.process import MODEL_PROCESS_ENV, keep_replica_on_loopback, use_cores

_CALLS_AT_ONCE = 64


@dataclass(frozen=True)
class Recipe:
    """How a replica makes its model."""

    load: Callable[[Hardware], Any]
    dtype: DtypeName
    resources: Deployment


class _Replica:
    """The model has one thread, which leaves the event loop free to answer health checks."""

    def __init__(self, recipe: Recipe) -> None:
        keep_replica_on_loopback()
        use_cores(recipe.resources.num_cpus, recipe.resources.num_replicas)
        hardware = Hardware.detect(recipe.dtype, gpu=bool(recipe.resources.num_gpus))
        self._thread = ThreadPoolExecutor(1)
        self._model = self._thread.submit(recipe.load, hardware).result()

    async def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))


class Policy(_Replica):
    def __init__(self, recipe: Recipe, store: Any = None) -> None:
        super().__init__(recipe)
        self._store = store

    @serve.batch(max_batch_size=_CALLS_AT_ONCE, batch_wait_timeout_s=0.01)
    async def sample(
        self, calls: list[Sequence[Request]], versions: list[int]
    ) -> list[list[Sample]]:
        """Called as `sample(requests, version)`. Calls that arrive together share a batch."""
        answers = {}
        for version in set(versions):
            pairs = zip(calls, versions, strict=True)
            requests = [request for call, wanted in pairs if wanted == version for request in call]
            answers[version] = iter(await self._run(self._sample, requests, version))
        return [
            list(islice(answers[v], len(call))) for call, v in zip(calls, versions, strict=True)
        ]

    def _sample(self, requests: list[Request], version: int) -> list[Sample]:
        if version != self._model.version:
            (reference,) = ray.get(self._store.get.remote(version))
            self._model.publish(safetensors.torch.load(ray.get(reference)), version)
        return self._model.sample(requests, version)


class Reward(_Replica):
    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]:
        return await self._run(self._model.score, items, max_length)


class Reference(_Replica):
    async def read(self, groups: Sequence[Group]) -> list[list[Reading]]:
        return await self._run(self._model.read, groups)


def bind(role: type[_Replica], recipe: Recipe, *arguments: Any) -> serve.Application:
    deployment = serve.deployment(
        role,
        name=role.__name__.lower(),
        num_replicas=recipe.resources.num_replicas,
        max_ongoing_requests=_CALLS_AT_ONCE,
        max_constructor_retry_count=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=5,
        ray_actor_options={
            "num_cpus": recipe.resources.num_cpus,
            "num_gpus": recipe.resources.num_gpus or 0,
            "runtime_env": {"env_vars": MODEL_PROCESS_ENV},
        },
    )
    return deployment.bind(recipe, *arguments)
