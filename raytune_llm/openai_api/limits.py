"""Limits on what one request may cost the server to read and to answer."""

import asyncio
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import Any, TypeVar

from raytune_llm.config.serve import ApiSettings
from raytune_llm.generation.protocol import MAX_LOG_PROBS, Request
from raytune_llm.openai_api.errors import ApiError

T = TypeVar("T")

MAX_TOP_LOG_PROBS = 2**18  # of a response's completions; in a chat, 75 bytes for each

BODY_BYTES: ContextVar[int] = ContextVar("BODY_BYTES", default=0)  # of the request being answered
_LARGE_BYTES = 2**18
_LARGE_THREADS = ThreadPoolExecutor(2, "large-requests")


async def on_thread(read: Callable[..., T], *arguments: Any) -> T:
    """Large requests share two threads. That bounds their memory, and no small one waits for it."""
    threads = _LARGE_THREADS if BODY_BYTES.get() > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(
        threads, copy_context().run, read, *arguments
    )


def limit_text(read: Callable[[], Any], settings: ApiSettings) -> None:
    """The room for images must not go to text. `read` gives the body with its images decoded."""
    if BODY_BYTES.get() <= (limit := settings.max_body_bytes):
        return
    text = json.dumps(read(), ensure_ascii=False, separators=(",", ":"), default=lambda image: 0)
    if len(text.encode()) > limit:
        raise ApiError(413, f"Apart from images, the body may have {limit:,} bytes at most.")


def limit_log_probs(
    requests: Sequence[Request], positions: int | None, of_completions: bool, has_max_tokens: bool
) -> list[Request]:
    """Refuses a response that could have too many.

    If the client has set no `max_tokens`, its completions end where the limit is reached instead.
    """
    scored = (each for each in requests if each.prompt_log_probs is not None)
    room = MAX_LOG_PROBS - sum(len(r.prompt) * ((r.prompt_log_probs or 0) + 1) for r in scored)
    top = requests[0].top_log_probs
    most = min(room // (top + 1), MAX_TOP_LOG_PROBS // top) if top else room  # generated tokens
    if of_completions and not has_max_tokens and (share := most // len(requests)) > 0:
        return [replace(r, max_new_tokens=min(r.max_new_tokens, share)) for r in requests]
    tokens = sum(_longest_completion(each, positions) for each in requests) * of_completions
    if tokens > most:
        raise ApiError(
            400,
            f"A response may have {MAX_LOG_PROBS:,} log-probs in all, and {MAX_TOP_LOG_PROBS:,} "
            "top log-probs of generated tokens. Lower `max_tokens`, `n`, the number of prompts or "
            "the number of top log-probs.",
        )
    return list(requests)


def _longest_completion(request: Request, positions: int | None) -> int:
    most = request.max_new_tokens
    return min(most, positions - len(request.prompt)) if positions else most
