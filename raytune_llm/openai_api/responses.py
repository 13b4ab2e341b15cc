"""Running one HTTP request on a sampler, and responding with JSON or server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from fastapi.responses import JSONResponse, Response, StreamingResponse

from raytune_llm.data.images.tokens import vocabulary_ids
from raytune_llm.generation.protocol import Request, Sample, raise_errors
from raytune_llm.openai_api.choices import Choice, Json
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.schema import ChatRequest, Sampling


class SamplingBackend(Protocol):
    async def sample(self, requests: Sequence[Request]) -> list[Sample]: ...

    def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]: ...


@dataclass
class ResponseWriter:
    """`requests` and `choices` are parallel: one of each for every completion."""

    body: Sampling
    model: str
    requests: list[Request]  # `n` for each prompt
    choices: list[Choice]
    _completion_tokens: int = 0
    _cached_tokens: int = 0

    async def respond(self, backend: SamplingBackend) -> Response:
        if not self.body.stream:
            samples = await backend.sample(self.requests)
            return await asyncio.to_thread(self._json_response, samples)
        events = self._events(backend)
        await anext(events)  # an error before the first delta still gets its own HTTP status
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    def _json_response(self, samples: list[Sample]) -> Response:
        choices = self._write(dict(enumerate(samples)))
        return JSONResponse(self._header() | {"choices": choices, "usage": self._usage()})

    async def _events(self, backend: SamplingBackend) -> AsyncIterator[str]:
        header, with_usage = self._header(), self.body.stream_options.include_usage
        if with_usage:
            header["usage"] = None
        async with aclosing(backend.stream(self.requests)) as stream:
            choices = await asyncio.to_thread(self._write, await anext(stream))
            yield ""
            try:
                yield _sse(*(header | {"choices": [choice]} for choice in choices))
                async for deltas in stream:
                    if choices := self._write(deltas):
                        yield _sse(*(header | {"choices": [choice]} for choice in choices))
            except Exception as error:
                yield _sse(ApiError.from_exception(error).body)
                return
        if with_usage:
            yield _sse(header | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _header(self) -> Json:
        is_chat = isinstance(self.body, ChatRequest)
        kind = "chat.completion" + ".chunk" * self.body.stream if is_chat else "text_completion"
        header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
        }
        if is_chat and self.body.return_token_ids:
            header["prompt_token_ids"] = vocabulary_ids(self.requests[0].prompt)
        return header

    def _write(self, deltas: dict[int, Sample]) -> list[Json]:
        raise_errors(list(deltas.values()))
        choices = []
        for index, delta in deltas.items():
            self._completion_tokens += len(delta.ids)
            self._cached_tokens += delta.cached_tokens * (index % self.body.n == 0)
            if choice := self.choices[index].write(delta):
                choices.append({"index": index} | choice)
        return choices

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.requests[:: self.body.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _sse(*bodies: Json) -> str:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)
