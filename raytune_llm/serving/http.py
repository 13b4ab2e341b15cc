"""The routes: OpenAI's, LLaMA-Factory's for scores, and vLLM's for adapters."""

import asyncio
import json
import math
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from raytune_llm.config.serve import ApiSettings
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.errors import UserError
from raytune_llm.rewards.scorer import Scorable
from raytune_llm.serving import schema
from raytune_llm.serving.choices import ChatChoice, Choice, Json, TextChoice
from raytune_llm.serving.errors import ApiError
from raytune_llm.serving.images import read_request
from raytune_llm.serving.input_processor import read_messages, scorable
from raytune_llm.serving.middleware import HEALTH, RequestGuard
from raytune_llm.serving.registry import ModelRegistry, ServedModel
from raytune_llm.serving.responses import ResponseWriter

_CHAT, _SCORE = "/v1/chat/completions", "/v1/score/evaluation"


def make_routes(
    registry: ModelRegistry, settings: ApiSettings, find_down: Callable[[], list[str]]
) -> FastAPI:
    """`find_down` names the deployments that have no running replica."""
    api = FastAPI(title="raytune-llm", redoc_url=None)
    for kind in (HTTPException, RequestValidationError, UserError, Exception):
        api.add_exception_handler(kind, _error_response)
    image_routes = (_CHAT, _SCORE) if registry.has_vision_model else ()
    api.add_middleware(RequestGuard, settings=settings, image_routes=image_routes)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        api.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    card = {"object": "model", "created": int(time.time()), "owned_by": "raytune-llm"}

    @api.get(HEALTH)
    def health() -> Json:
        if missing := find_down():
            raise ApiError(503, f"No replica is running for: {', '.join(missing)}.")
        return {"status": "ok"}

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [{"id": name} | card for name in registry.names]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name not in registry.names:
            raise registry.unknown(name)
        return {"id": name} | card

    @api.post(_CHAT)
    async def chat(body: schema.ChatRequest) -> Response:
        served = registry.find(body.model)
        read, refusal = partial(_chat, body, served, settings), served.processor.image_refusal
        return await (await read_request(read, refusal, settings.max_request_pixels)).respond()

    @api.post("/v1/completions")
    async def complete(body: schema.CompletionRequest) -> Response:
        return await (await asyncio.to_thread(_complete, body, registry.find(body.model))).respond()

    @api.post(_SCORE)
    async def score(body: schema.ScoreRequest) -> Json:
        if "reward" not in registry.backends:
            raise ApiError(405, "This server has no reward model. Set `reward_model`.")
        read, refusal = partial(_scorables, body, settings), registry.reward_image_refusal
        items = await read_request(read, refusal, settings.max_request_pixels)
        scores = await registry.backends["reward"].score(items, body.max_length)
        if not all(math.isfinite(score.value) for score in scores):
            raise ApiError(500, "The reward model gave a score that is not finite.")
        return {
            "id": f"scoreeval-{uuid.uuid4().hex}",
            "object": "score.evaluation",
            "model": registry.reward_name,
            "scores": [score.value for score in scores],
            "truncated": [score.truncated for score in scores],
        }

    @api.post("/v1/load_lora_adapter")
    async def load_adapter(body: schema.LoadRequest) -> Json:
        await registry.load(body)
        return {"id": body.lora_name} | card

    @api.post("/v1/unload_lora_adapter")
    async def unload_adapter(body: schema.UnloadRequest) -> Json:
        registry.unload(body.lora_name)
        return {"id": body.lora_name, "object": "model", "deleted": True}

    return api


def _chat(
    body: schema.ChatRequest, served: ServedModel, settings: ApiSettings, access: ImageAccess
) -> ResponseWriter:
    messages = read_messages(body.messages, access)
    _limit_text([messages, body.model_dump(exclude={"messages"}, exclude_unset=True)], settings)
    requests, reader = served.processor.chat(body, messages)
    template = served.processor.template
    choices: list[Choice] = [ChatChoice(body, each, template, reader()) for each in requests]
    return ResponseWriter(body, served, requests, choices)


def _scorables(
    body: schema.ScoreRequest, settings: ApiSettings, access: ImageAccess
) -> list[Scorable]:
    items = [scorable(item, access) for item in body.messages]
    _limit_text(items, settings)
    return items


def _limit_text(read: Any, settings: ApiSettings) -> None:
    """The room for images must not go to text, which takes far more memory to tokenise."""
    text = json.dumps(read, ensure_ascii=False, separators=(",", ":"), default=lambda image: 0)
    if len(text.encode()) > (limit := settings.max_body_bytes):
        raise ApiError(413, f"Apart from images, the body may have {limit:,} bytes at most.")


def _complete(body: schema.CompletionRequest, served: ServedModel) -> ResponseWriter:
    if len(body.prompt) * body.n > schema.MAX_CHOICES:
        raise ApiError(400, f"Prompts times `n` may be {schema.MAX_CHOICES} at most.", param="n")
    requested = [body.prompt_logprobs, body.logprobs if body.echo else None]
    top_n = max((each for each in requested if each is not None), default=None)
    template, writer = served.processor.template, ResponseWriter(body, served, [], [])
    for prompt in body.prompt:
        ids = template.encode(prompt, is_plain=True) if isinstance(prompt, str) else prompt
        if not all(0 <= id < 2**31 for id in ids):
            raise ApiError(400, "The prompt has an id that no token has.", param="prompt")
        requests = served.processor.requests(
            ids,
            body,
            max_new_tokens=body.max_tokens,
            top_log_probs=body.logprobs or 0,
            prompt_log_probs=top_n,
            continues_text=True,
        )
        text = prompt if isinstance(prompt, str) else template.tokenizer.decode(ids, False)
        writer.requests += requests
        writer.choices += [TextChoice(body, each, template, text) for each in requests]
    tokens = sum(len(request.prompt) for request in writer.requests)
    if top_n is not None and tokens * (top_n + 1) > schema.MAX_LOG_PROBS:
        raise ApiError(400, f"The prompts may have {schema.MAX_LOG_PROBS:,} log-probs in all.")
    return writer


async def _error_response(request: Any, error: Exception) -> Response:
    return ApiError.from_exception(error).response
