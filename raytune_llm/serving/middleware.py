"""What a request must pass before its route sees it: the key, the size limit and a free place."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytune_llm.config.serve import ApiSettings
from raytune_llm.serving.errors import ApiError

HEALTH = "/health"


class RequestGuard:
    def __init__(self, app: ASGIApp, settings: ApiSettings) -> None:
        self._app, self._settings = app, settings
        self._inside = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        takes_place = scope["method"] == "POST"
        if refusal := self._refusal(scope, takes_place):
            return await refusal.response(scope, receive, send)
        self._inside += takes_place
        try:
            await self._app(scope, self._limited(receive), send)
        finally:
            self._inside -= takes_place

    def _refusal(self, scope: Scope, takes_place: bool) -> ApiError | None:
        headers, settings = Headers(scope=scope), self._settings
        if settings.api_key and scope["path"].removeprefix(scope.get("root_path", "")) != HEALTH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "Send the API key as `Authorization: Bearer <key>`."
                return ApiError(401, message, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > settings.max_body_bytes:
            return self._too_large()
        if takes_place and self._inside >= settings.max_queued_requests:
            message = f"{self._inside} requests are running or waiting, which is the limit."
            return ApiError(429, message, code="rate_limit_exceeded")
        return None

    def _limited(self, receive: Receive) -> Receive:
        """A body may come in chunks, with no length declared."""
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._settings.max_body_bytes:
                raise self._too_large()
            return message

        return counted

    def _too_large(self) -> ApiError:
        limit = self._settings.max_body_bytes
        return ApiError(413, f"The body has more than {limit:,} bytes, which is the limit.")
