"""Calling the deployments from training workers.

Serve does not repeat a call whose replica died. Ours change nothing, so we can.
"""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

import ray
import safetensors.torch
import torch
from ray import serve
from ray.exceptions import RayActorError

from raytune_llm.config.cluster import Deployment
from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Request, Sample, by_prompt, raise_errors
from raytune_llm.models.head import OutputHead
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.models.model import Weights
from raytune_llm.rewards.calls import Call
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.errors import ApiError
from raytune_llm.training.services import Services

log = logging.getLogger(__name__)


RETRIES = 3


class _Client:
    def __init__(self, application: str, parts: int) -> None:
        """A call is made in `parts`, so that a few workers can keep many replicas busy."""
        self._application, self._parts = application, parts
        self._handle = serve.get_app_handle(application)

    def _call(self, method: str, items: Sequence[Any], *arguments: Any) -> list[Any]:
        return self._call_on_runs(method, [[item] for item in items], *arguments)

    def _call_on_runs(self, method: str, runs: Sequence[list[Any]], *arguments: Any) -> list[Any]:
        ends = sorted({len(runs) * part // self._parts for part in range(self._parts + 1)})
        parts = [list(chain(*runs[start:end])) for start, end in pairwise(ends)]
        with ThreadPoolExecutor(self._parts) as threads:
            return list(
                chain(*threads.map(lambda part: self._ask(method, part, *arguments), parts))
            )

    def _ask(self, method: str, *arguments: Any) -> Any:
        remote = getattr(self._handle, method).remote
        for _ in range(RETRIES):
            try:
                return remote(*arguments).result()
            except RayActorError:
                log.warning("A replica of %s was lost. Asking again.", self._application)
        return remote(*arguments).result()


class RemoteSampler(_Client):
    is_shared = True

    def __init__(self, application: str, parts: int, store: Any) -> None:
        super().__init__(application, parts)
        self._store = store

    def publish(self, buckets: Iterable[Weights]) -> int:
        stored = [ray.put(safetensors.torch.save(dict(bucket))) for bucket in buckets]
        return ray.get(self._store.put.remote(stored))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        return raise_errors(self._call_on_runs("sample", by_prompt(requests), version))


class RemotePanel(_Client):
    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[list[Score]]:
        return self._call("score", items, max_length)


class RemoteReference(_Client):
    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        return self._call("read", groups)


class RemoteTeacher(RemoteReference):
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self._call("sample", requests)

    def head(self, device: torch.device) -> OutputHead:
        return self._ask("head").to(device)


class RemoteFunctions(_Client):
    def run(self, calls: Sequence[Call]) -> list[Any]:
        return self._call("run", calls)


_CLIENTS: dict[str, Any] = {
    "policy": RemoteSampler,
    "reward": RemotePanel,
    "reference": RemoteReference,
    "teacher": RemoteTeacher,
    "functions": RemoteFunctions,
}


def connect_services(
    roles: dict[str, Deployment], workers: int, prefix: str, store: Any
) -> Services:
    found = {}
    for role, resources in roles.items():
        parts = math.ceil(resources.most / workers)
        found[role] = _CLIENTS[role](f"{prefix}-{role}", parts, *[store] * (role == "policy"))
    return Services(**found)


_LOST = "The replica that was answering was lost. Ask again."


class RemoteBackend:
    """If the task that awaits a call is cancelled, as when its client leaves, so is the call."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._streaming = handle.options(method_name="stream", stream=True)

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await self._call("sample", requests)

    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]:
        return await self._call("score", items, max_length)

    async def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]:
        """Once a piece has been given out, the answer cannot start again."""
        for _ in range(1 + RETRIES):
            call, has_begun = self._streaming.remote(requests), False
            try:
                async for pieces in call:
                    has_begun = True
                    yield pieces
                return
            except RayActorError:
                if has_begun:
                    break
            finally:
                call.cancel()
        raise ApiError(503, _LOST)

    async def _call(self, method: str, *arguments: Any) -> Any:
        for _ in range(1 + RETRIES):
            call = getattr(self._handle, method).remote(*arguments)
            try:
                return await call
            except RayActorError:
                log.warning("A replica was lost. Asking again.")
            except asyncio.CancelledError:
                call.cancel()
                raise
        raise ApiError(503, _LOST)
