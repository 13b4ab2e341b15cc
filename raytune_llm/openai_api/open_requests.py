"""The requests that a server holds: those whose bodies still arrive, and those that it answers.

Only the second kind counts towards `max_queued_requests`. The first kind has deadlines and a limit
of its own, at which the one that has been silent longest is dropped. So clients that never finish
a body cannot keep anyone out.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from raytune_llm.config.serve import ApiSettings
from raytune_llm.openai_api.errors import ApiError

BODY_SECONDS = 20.0  # of silence, or behind the least speed
_LEAST_BYTES_PER_SECOND = 2**14
_STOPPING = "The server is shutting down."


def max_uploads(settings: ApiSettings) -> int:
    """More than the queue holds, so that a burst of complete requests drops none."""
    return settings.max_queued_requests + 256


class OpenRequests:
    """One event loop uses it. Each request is known by its timeout, through which it is ended."""

    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._uploads: dict[asyncio.Timeout, int] = {}  # bytes so far; the longest silent first
        self._answering: set[asyncio.Timeout] = set()
        self._is_stopping = False

    def require_running(self) -> None:
        if self._is_stopping:
            raise ApiError(503, _STOPPING)

    def require_room(self) -> None:
        self.require_running()
        if (count := len(self._answering)) >= self._settings.max_queued_requests:
            message = f"{count} requests are running or waiting, which is the limit."
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def read_body(self, parts: AsyncIterator[bytes], limit: int) -> bytes:
        """The parts are counted as they arrive, since a chunked body declares no length."""
        body, clock = bytearray(), asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(BODY_SECONDS) as timeout:
                self._note_upload(timeout, 0, limit)
                async for part in parts:
                    body += part
                    if len(body) > limit:
                        raise too_large(limit)
                    if timeout in self._uploads:  # and so has not been dropped
                        earned = started + len(body) / _LEAST_BYTES_PER_SECOND
                        timeout.reschedule(min(clock(), earned) + BODY_SECONDS)
                        self._note_upload(timeout, len(body), limit)
        except TimeoutError:
            self.require_running()
            raise ApiError(408, "The body came too slowly, or not to its end.") from None
        finally:
            self._uploads.pop(timeout, None)
        return bytes(body)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """A place in the queue. If a shutdown ends the block, it raises status 503."""
        self.require_room()
        try:
            async with asyncio.timeout(None) as timeout:
                self._answering.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise ApiError(503, _STOPPING) from None
        finally:
            self._answering.discard(timeout)

    async def drain(self) -> None:
        """Refuses new requests, and ends those that still run after `shutdown_timeout`."""
        if not self._is_stopping:
            self._is_stopping = True
            for timeout in list(self._uploads):
                self._drop_upload(timeout)
            deadline = asyncio.get_running_loop().time() + self._settings.shutdown_timeout
            for timeout in self._answering:
                timeout.reschedule(deadline)
        while self._answering:
            await asyncio.sleep(0.05)

    def _note_upload(self, timeout: asyncio.Timeout, size: int, limit: int) -> None:
        self._uploads.pop(timeout, None)
        self._uploads[timeout] = size
        if len(self._uploads) > max_uploads(self._settings):
            self._drop_upload(next(iter(self._uploads)))
        excess = sum(self._uploads.values()) - self._max_bytes(limit)
        for other, held in list(self._uploads.items()) if excess > 0 else ():
            if excess > 0 and held:
                self._drop_upload(other)
                excess -= held

    def _max_bytes(self, limit: int) -> int:
        """Of all unfinished bodies: by default, 64 of the largest size."""
        return max(self._settings.max_queued_requests // 4, 4) * limit

    def _drop_upload(self, timeout: asyncio.Timeout) -> None:
        del self._uploads[timeout]
        if not timeout.expired():
            timeout.reschedule(asyncio.get_running_loop().time())


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body has more than {limit:,} bytes, which is the limit.")
