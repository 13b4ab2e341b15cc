"""The checks that come before any route: the API key, the body's size and the queue limit."""

import hmac
import json
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytune_llm.config.serve import ApiSettings
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.limits import BODY_BYTES
from raytune_llm.openai_api.open_requests import OpenRequests, too_large

HEALTH = "/health"


class RequestGuard:
    """ASGI middleware. Only a POST request whose body has arrived takes a place in the queue."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ApiSettings,
        image_routes: Collection[str],
        open_requests: OpenRequests | None = None,
    ) -> None:
        """A body for one of `image_routes` may be larger by `max_image_bytes`."""
        self._app, self._settings, self._image_routes = app, settings, image_routes
        self._open = open_requests or OpenRequests(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        sender = _Sender(send)
        try:
            self._check(scope)
            if scope["method"] != "POST":
                return await self._app(scope, receive, sender)
            with suppress(ClientDisconnect):
                await self._post(scope, receive, sender)
        except ApiError as error:
            if not sender.has_started:
                await error.response(scope, receive, send)
            elif sender.is_open_stream:
                event = f"data: {json.dumps(error.body)}\n\n".encode()
                await send({"type": "http.response.body", "body": event})

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open.require_room()
        parts = Request(scope, receive).stream()
        unread = [await self._open.read_body(parts, self._body_limit(scope))]

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        BODY_BYTES.set(len(unread[0]))
        async with self._open.answering():
            await self._app(scope, replay, send)

    def _check(self, scope: Scope) -> None:
        headers, settings = Headers(scope=scope), self._settings
        if settings.api_key and _route(scope) != HEALTH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode())
            if scheme.lower() != "bearer" or not is_valid:
                message = "Send the API key as `Authorization: Bearer <key>`."
                raise ApiError(401, message, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > (limit := self._body_limit(scope)):
            raise too_large(limit)
        self._open.require_running()

    def _body_limit(self, scope: Scope) -> int:
        takes_images = _route(scope) in self._image_routes
        return self._settings.max_body_bytes + takes_images * self._settings.max_image_bytes


class _Sender:
    """Notes how far a response has come, which decides how an error can still be told."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_started = self.is_open_stream = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            self.has_started, self.is_open_stream = True, kind.startswith("text/event-stream")
        elif not message.get("more_body"):
            self.is_open_stream = False
        await self._send(message)


def _route(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))
