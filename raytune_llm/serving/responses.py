"""Getting a request's answers from a deployment, and sending them whole or as events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi.responses import JSONResponse, Response, StreamingResponse

from raytune_llm.generation.protocol import Request, Sample, raise_errors
from raytune_llm.serving.choices import Choice, Json
from raytune_llm.serving.errors import ApiError
from raytune_llm.serving.registry import ServedModel
from raytune_llm.serving.schema import ChatRequest, Sampling


@dataclass
class ResponseWriter:
    asked: Sampling
    served: ServedModel
    requests: list[Request]  # `n` for each prompt
    choices: list[Choice]
    _written: int = 0
    _reused: int = 0

    async def respond(self) -> Response:
        if not self.asked.stream:
            samples = await self.served.backend.sample(self.requests)
            return await asyncio.to_thread(self._whole, samples)
        events = self._events()
        await anext(events)  # an error up to here still gets its own status
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    def _whole(self, samples: list[Sample]) -> Response:
        choices = self._write(dict(enumerate(samples)))
        return JSONResponse(self._head() | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        head, with_usage = self._head(), self.asked.stream_options.include_usage
        if with_usage:
            head["usage"] = None
        stream: AsyncGenerator[dict[int, Sample], None] = self.served.backend.stream(self.requests)
        async with aclosing(stream):
            choices = await asyncio.to_thread(self._write, await anext(stream))
            yield ""
            try:
                yield _event(*(head | {"choices": [choice]} for choice in choices))
                async for pieces in stream:
                    if choices := self._write(pieces):
                        yield _event(*(head | {"choices": [choice]} for choice in choices))
            except Exception as error:
                yield _event(ApiError.of(error).body)
                return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _head(self) -> Json:
        is_chat = isinstance(self.asked, ChatRequest)
        kind = "chat.completion" + ".chunk" * self.asked.stream if is_chat else "text_completion"
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.served.processor.name,
        }
        if is_chat and self.asked.return_token_ids:
            head["prompt_token_ids"] = self.requests[0].prompt
        return head

    def _write(self, pieces: dict[int, Sample]) -> list[Json]:
        raise_errors(list(pieces.values()))
        choices = []
        for index, piece in pieces.items():
            self._written += len(piece.ids)
            self._reused += piece.cached_tokens * (index % self.asked.n == 0)
            if choice := self.choices[index].write(piece):
                choices.append({"index": index} | choice)
        return choices

    def _usage(self) -> Json:
        read = sum(len(request.prompt) for request in self.requests[:: self.asked.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": self._reused},
        }


def _event(*bodies: Json) -> str:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)
