"""Calling the deployments from the HTTP routes."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ray.exceptions import RayActorError

from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.clients import RETRIES
from raytune_llm.serving.refusals import Refusal

log = logging.getLogger(__name__)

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
        raise Refusal(503, _LOST)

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
        raise Refusal(503, _LOST)
