"""Calling the deployments, from training workers and from the HTTP routes.

Serve does not repeat a call whose replica died. Ours change nothing, so we can.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import ray
import safetensors.torch
from ray import serve
from ray.exceptions import RayActorError

from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.generation.sampler import sound
from raytune_llm.models.inference import Reading
from raytune_llm.models.model import Weights
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.refusals import Refusal

log = logging.getLogger(__name__)

_RETRIES = 3
_LOST = "The replica that was answering was lost. Ask again."


class _Client:
    def __init__(self, application: str) -> None:
        self._application = application
        self._handle = serve.get_app_handle(application)

    def _call(self, method: str, items: Sequence[Any], *arguments: Any) -> Any:
        if not items:
            return []
        remote = getattr(self._handle, method).remote
        for _ in range(_RETRIES):
            try:
                return remote(items, *arguments).result()
            except RayActorError:
                log.warning("A replica of %s was lost. Asking again.", self._application)
        return remote(items, *arguments).result()


class RemoteSampler(_Client):
    def __init__(self, application: str, store: Any) -> None:
        super().__init__(application)
        self._store = store

    def publish(self, weights: Weights) -> int:
        reference = ray.put(safetensors.torch.save(dict(weights)))
        return ray.get(self._store.put.remote([reference]))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        return sound(self._call("sample", requests, version))


class RemoteScorer(_Client):
    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[Score]:
        return self._call("score", items, max_length)


class RemoteReference(_Client):
    def read(self, groups: Sequence[Group]) -> list[list[Reading]]:
        return self._call("read", groups)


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
        for _ in range(1 + _RETRIES):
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
        raise Refusal(503, _LOST)

    async def _call(self, method: str, *arguments: Any) -> Any:
        for _ in range(1 + _RETRIES):
            call = getattr(self._handle, method).remote(*arguments)
            try:
                return await call
            except RayActorError:
                log.warning("A replica was lost. Asking again.")
            except asyncio.CancelledError:
                call.cancel()
                raise
        raise Refusal(503, _LOST)
