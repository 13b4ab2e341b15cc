"""Running one HTTP request on a sampler, and responding with JSON or server-sent events."""

import asyncio
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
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
    _completion_tokens: Counter[int] = field(default_factory=Counter)  # by choice
    _cached_tokens: Counter[int] = field(default_factory=Counter)

    async def respond(self, backend: SamplingBackend) -> Response:
        if not self.body.stream:
            samples = await backend.sample(self.requests)
            return await asyncio.to_thread(self._json_response, samples)
        events = self._events(backend)
        await anext(events)  # an error before the first delta still gets its own HTTP status
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    def _json_response(self, samples: list[Sample]) -> Response:
        return JSONResponse(self._whole(self._write(dict(enumerate(samples)))))

    async def _events(self, backend: SamplingBackend) -> AsyncIterator[str]:
        async with aclosing(backend.stream(self.requests)) as stream:
            choices = await asyncio.to_thread(self._write, await anext(stream))
            yield ""
            try:
                yield self._chunks(choices)
                async for deltas in stream:
                    if choices := self._write(deltas):
                        yield self._chunks(choices)
            except Exception as error:
                yield self._failure(ApiError.from_exception(error))
                return
        yield self._closing()

    # The Responses API's writer replaces the next four.

    def _whole(self, choices: list[Json]) -> Json:
        return self._header | {"choices": choices, "usage": self._usage()}

    def _chunks(self, choices: list[Json]) -> str:
        options = self.body.stream_options
        chunks = [self._header | {"choices": [choice]} for choice in choices]
        for chunk, choice in zip(chunks, choices, strict=True):
            if options.continuous_usage_stats:
                chunk["usage"] = self._usage(choice["index"])
            elif options.include_usage:
                chunk["usage"] = None
        return _sse(*chunks)

    def _failure(self, error: ApiError) -> str:
        return _sse(error.body)

    def _closing(self) -> str:
        usage = _sse(self._header | {"choices": [], "usage": self._usage()})
        return usage * self.body.stream_options.include_usage + "data: [DONE]\n\n"

    @cached_property
    def _header(self) -> Json:
        is_chat = isinstance(self.body, ChatRequest)
        kind = "chat.completion" + ".chunk" * self.body.stream if is_chat else "text_completion"
        header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{self.body.request_id or uuid.uuid4().hex}",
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
            self._completion_tokens[index] += len(delta.ids)
            self._cached_tokens[index] += delta.cached_tokens
            if choice := self.choices[index].write(delta):
                choices.append({"index": index} | choice)
        return choices

    def _usage(self, index: int | None = None) -> Json:
        """Of one choice, or of all. A prompt counts once for its `n` choices."""
        indices = range(len(self.requests)) if index is None else [index]
        firsts = indices[:: self.body.n]
        prompt_tokens = sum(len(self.requests[each].prompt) for each in firsts)
        completion_tokens = sum(self._completion_tokens[each] for each in indices)
        cached_tokens = sum(self._cached_tokens[each] for each in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _sse(*bodies: Json) -> str:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)
