"""The checks that come before any route: the API key, the body's size and the queue limit."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytune_llm.config.serve import ApiSettings
from raytune_llm.openai_api.errors import ApiError

HEALTH = "/health"


class RequestGuard:
    """ASGI middleware. Only POST requests count towards `max_queued_requests`."""

    def __init__(self, app: ASGIApp, settings: ApiSettings, image_routes: Collection[str]) -> None:
        """A body for one of `image_routes` may be larger by `max_image_bytes`."""
        self._app, self._settings, self._image_routes = app, settings, image_routes
        self._open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_counted = scope["method"] == "POST"
        if error := self._check(scope, is_counted):
            return await error.response(scope, receive, send)
        self._open_requests += is_counted
        try:
            await self._app(scope, _with_size_limit(receive, self._body_limit(scope)), send)
        finally:
            self._open_requests -= is_counted

    def _check(self, scope: Scope, is_counted: bool) -> ApiError | None:
        headers, settings = Headers(scope=scope), self._settings
        if settings.api_key and _route(scope) != HEALTH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
            if scheme.lower() != "bearer" or not is_valid:
                message = "Send the API key as `Authorization: Bearer <key>`."
                return ApiError(401, message, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > (limit := self._body_limit(scope)):
            return _too_large(limit)
        if is_counted and self._open_requests >= settings.max_queued_requests:
            message = f"{self._open_requests} requests are running or waiting, which is the limit."
            return ApiError(429, message, code="rate_limit_exceeded")
        return None

    def _body_limit(self, scope: Scope) -> int:
        takes_images = _route(scope) in self._image_routes
        return self._settings.max_body_bytes + takes_images * self._settings.max_image_bytes


def _route(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def _with_size_limit(receive: Receive, limit: int) -> Receive:
    """Counts the body as it arrives, since a chunked one declares no length."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise _too_large(limit)
        return message

    return counted


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body has more than {limit:,} bytes, which is the limit.")
