"""Calling the deployments, from training workers and from the HTTP routes.

Serve does not retry a call whose replica died. Ours have no side effects, so `_attempts` does. If
the last attempt fails too, a training worker raises, and an HTTP request gets status 503.
"""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, pairwise
from typing import Any

import ray
import safetensors.torch
import torch
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from raytune_llm.config.cluster import Deployment
from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Request, Sample, by_prompt, raise_errors
from raytune_llm.models.head import OutputHead
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.models.model import Weights
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.rewards.calls import RewardCall
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.training.services import Services

log = logging.getLogger(__name__)

RETRIES = 3
_REPLICA_LOST = "The replica that was answering was lost. Ask again."


def _attempts(deployment: str) -> Iterator[AbstractContextManager[None]]:
    """Use as `for attempt in _attempts(name): with attempt: return call()`.

    Each attempt but the last swallows the loss of a replica, so that the loop goes on.
    """
    for _ in range(RETRIES):
        yield suppress(RayActorError)
        log.warning("A replica of %s was lost. Retrying.", deployment)
    yield nullcontext()


class _Client:
    """A training worker's blocking client of one deployment."""

    def __init__(self, application: str, parts: int) -> None:
        """A call is split into `parts`, so that a few workers can keep many replicas busy."""
        self._application, self._parts = application, parts
        self._handle = serve.get_app_handle(application)

    def _map(self, method: str, items: Sequence[Any], *arguments: Any) -> list[Any]:
        return self._map_groups(method, [[item] for item in items], *arguments)

    def _map_groups(self, method: str, groups: Sequence[list[Any]], *arguments: Any) -> list[Any]:
        """A result for each item of each group. A group stays on one replica."""
        ends = sorted({len(groups) * part // self._parts for part in range(self._parts + 1)})
        parts = [list(chain(*groups[start:end])) for start, end in pairwise(ends)]
        with ThreadPoolExecutor(self._parts) as threads:
            results = threads.map(lambda part: self._call(method, part, *arguments), parts)
            return list(chain(*results))

    def _call(self, method: str, *arguments: Any) -> Any:
        for attempt in _attempts(self._application):
            with attempt:
                return getattr(self._handle, method).remote(*arguments).result()


class RemoteSampler(_Client):
    is_shared = True

    def __init__(self, application: str, parts: int, store: Any) -> None:
        super().__init__(application, parts)
        self._store = store

    def publish(self, buckets: Iterable[Weights]) -> int:
        stored = [ray.put(safetensors.torch.save(dict(bucket))) for bucket in buckets]
        return ray.get(self._store.put.remote(stored))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        return raise_errors(self._map_groups("sample", by_prompt(requests), version))

    async def sample_async(self, request: Request, version: int, session: str) -> Sample:
        handle = self._handle.options(method_name="sample", session_id=session)
        for attempt in _attempts(self._application):
            with attempt:
                samples = await _cancellable(handle.remote([request], version))
                break
        return raise_errors(samples)[0]

    def sleep(self) -> bool:
        """A replica that was lost holds no memory, and the one that replaces it starts asleep."""
        try:
            replies = self._handle.broadcast("sleep").results(return_exceptions=True)
        except DeploymentUnavailableError:
            return True
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, RayActorError):
                raise reply
        return any(reply is not False for reply in replies)


class RemoteRewardModels(_Client):
    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[list[Score]]:
        return self._map("score", items, max_length)


class RemoteReference(_Client):
    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        return self._map("read", groups)


class RemoteTeacher(RemoteReference):
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self._map("sample", requests)

    def head(self, device: torch.device) -> OutputHead:
        return self._call("head").to(device)


class RemoteFunctions(_Client):
    def run(self, calls: Sequence[RewardCall]) -> list[Any]:
        return self._map("run", calls)


_CLIENTS: dict[str, Any] = {
    "policy": RemoteSampler,
    "reward": RemoteRewardModels,
    "reference": RemoteReference,
    "teacher": RemoteTeacher,
    "functions": RemoteFunctions,
}


def connect_services(
    roles: dict[str, Deployment], workers: int, prefix: str, store: Any
) -> Services:
    """A client for each role that is deployed, as the application `<prefix>-<role>`."""
    found = {}
    for role, resources in roles.items():
        parts = math.ceil(resources.most / workers)
        found[role] = _CLIENTS[role](f"{prefix}-{role}", parts, *[store] * (role == "policy"))
    return Services(**found)


class RemoteBackend:
    """The HTTP routes' async client of one deployment.

    If the task that awaits a call is cancelled, as when its HTTP client leaves, so is the call.
    """

    def __init__(self, name: str, handle: Any) -> None:
        self._name, self._handle = name, handle
        self._streaming = handle.options(method_name="stream", stream=True)

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await self._call("sample", requests)

    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]:
        return await self._call("score", items, max_length)

    async def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]:
        """Only the wait for the first delta is retried: what has been sent cannot be taken back."""
        for attempt in _attempts(self._name):
            with _lost_replica_as_503(), attempt:
                call = self._streaming.remote(requests)
                try:
                    first = await anext(call)
                    with _lost_replica_as_503():
                        yield first
                        async for deltas in call:
                            yield deltas
                    return
                finally:
                    call.cancel()

    async def _call(self, method: str, *arguments: Any) -> Any:
        for attempt in _attempts(self._name):
            with _lost_replica_as_503(), attempt:
                return await _cancellable(getattr(self._handle, method).remote(*arguments))


async def _cancellable(call: Any) -> Any:
    """The result of a deployment's call, which is cancelled if the task that awaits it is."""
    try:
        return await call
    except asyncio.CancelledError:
        call.cancel()
        raise


@contextmanager
def _lost_replica_as_503() -> Iterator[None]:
    try:
        yield
    except RayActorError:
        raise ApiError(503, _REPLICA_LOST) from None
