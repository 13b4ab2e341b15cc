"""A server on a free port of this machine, with a key of its own, for as long as a block runs."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import uvicorn
from starlette.types import ASGIApp

from raytune_llm.config.serve import ApiSettings
from raytune_llm.openai_api.middleware import RequestGuard
from raytune_llm.openai_api.routes import CHAT, RESPONSES

_KEEP_ALIVE_SECONDS = 24 * 3600  # so that a client never finds its idle connection closed


@asynccontextmanager
async def private_server(app: ASGIApp, settings: ApiSettings) -> AsyncIterator[tuple[str, str]]:
    """Gives the base URL and the key. It runs on this event loop, which is not the main thread's.

    The caller must see to it that open requests end when the block does.
    """
    key = secrets.token_urlsafe(32)
    config = uvicorn.Config(
        RequestGuard(app, replace(settings, api_key=key), [CHAT, RESPONSES]),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    # asyncio turns off Nagle's delay only for a socket that names its protocol.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind((settings.host, 0))
        listener.listen()
        server, port = uvicorn.Server(config), listener.getsockname()[1]
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{settings.host}:{port}/v1", key
        finally:
            server.should_exit = True
            await serving
