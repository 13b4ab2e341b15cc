"""The routes: OpenAI's, LLaMA-Factory's for scores, and vLLM's for adapters."""

import math
import uuid
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response

from raytune_llm.config.serve import ApiSettings
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.openai_api import schema, tokenizing
from raytune_llm.openai_api.choices import Json, TextChoice
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.images import read_request
from raytune_llm.openai_api.input_processor import InputProcessor, scorable
from raytune_llm.openai_api.limits import limit_log_probs, limit_text, on_thread
from raytune_llm.openai_api.middleware import HEALTH, RequestGuard
from raytune_llm.openai_api.open_requests import OpenRequests
from raytune_llm.openai_api.responses import ResponseWriter
from raytune_llm.openai_api.responses_events import ResponsesWriter
from raytune_llm.openai_api.responses_request import ResponsesRequest
from raytune_llm.openai_api.routes import CHAT, RESPONSES, model_card, new_api, read_chat
from raytune_llm.rewards.scorer import Scorable
from raytune_llm.serving.registry import ModelRegistry

_SCORE = "/v1/score/evaluation"


def make_routes(
    registry: ModelRegistry, settings: ApiSettings, find_down: Callable[[], list[str]]
) -> FastAPI:
    """`find_down` names the deployments that have no running replica."""
    api = new_api(lambda: registry.names)
    image_routes = (CHAT, RESPONSES, _SCORE) if registry.has_vision_model else ()
    api.state.open_requests = OpenRequests(settings)
    api.add_middleware(RequestGuard, settings, image_routes, api.state.open_requests)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        api.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )

    @api.get(HEALTH)
    def health() -> Json:
        if missing := find_down():
            raise ApiError(503, f"No replica is running for: {', '.join(missing)}.")
        return {"status": "ok"}

    @api.post(CHAT)
    async def chat(body: schema.ChatRequest) -> Response:
        processor, backend = registry.find(body.model)
        _, writer = await read_chat(body, processor, settings)
        return await writer.respond(backend)

    @api.post("/v1/completions")
    async def complete(body: schema.CompletionRequest) -> Response:
        processor, backend = registry.find(body.model)
        writer = await on_thread(_complete, body, processor)
        return await writer.respond(backend)

    @api.post(RESPONSES)
    async def respond(body: ResponsesRequest) -> Response:
        processor, backend = registry.find(body.model)
        _, writer = await read_chat(await on_thread(body.as_chat), processor, settings)
        return await ResponsesWriter(writer, body, processor.template).respond(backend)

    @api.post("/tokenize")
    async def tokenize(body: tokenizing.TokenizeRequest) -> Response:
        processor, _ = registry.find(body.model)
        read = partial(tokenizing.tokenize, body, processor)
        return await read_request(read, processor.image_refusal, settings.max_request_pixels)

    @api.post("/detokenize")
    async def detokenize(body: tokenizing.DetokenizeRequest) -> Json:
        processor, _ = registry.find(body.model)
        return await on_thread(tokenizing.detokenize, body, processor)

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
        return model_card(body.lora_name)

    @api.post("/v1/unload_lora_adapter")
    async def unload_adapter(body: schema.UnloadRequest) -> Json:
        registry.unload(body.lora_name)
        return {"id": body.lora_name, "object": "model", "deleted": True}

    return api


def _scorables(
    body: schema.ScoreRequest, settings: ApiSettings, access: ImageAccess
) -> list[Scorable]:
    items = [scorable(item, access) for item in body.messages]
    limit_text(lambda: items, settings)
    return items


def _complete(body: schema.CompletionRequest, processor: InputProcessor) -> ResponseWriter:
    if len(body.prompt) * body.n > schema.MAX_CHOICES:
        raise ApiError(400, f"Prompts times `n` may be {schema.MAX_CHOICES} at most.", param="n")
    requested = [body.prompt_logprobs, body.logprobs if body.echo else None]
    top_n = max((each for each in requested if each is not None), default=None)
    template, writer = processor.template, ResponseWriter(body, processor.name, [], [])
    for prompt in body.prompt:
        ids = (
            template.encode_plain(processor.worth_tokenising(prompt, body), body.add_special_tokens)
            if isinstance(prompt, str)
            else prompt
        )
        if not all(0 <= id < 2**31 for id in ids):
            raise ApiError(400, "The prompt has an id that no token has.", param="prompt")
        requests = processor.requests(
            ids,
            body,
            max_new_tokens=body.max_tokens,
            top_log_probs=body.logprobs or 0,
            prompt_log_probs=top_n,
            continues_text=True,
        )
        kept = requests[0].prompt  # after `truncate_prompt_tokens`
        is_given = isinstance(prompt, str) and len(kept) == len(ids)
        text = str(prompt) if is_given else template.tokenizer.decode(kept, False)
        writer.requests += requests
        writer.choices += [TextChoice(body, each, template, text) for each in requests]
    has_log_probs = body.logprobs is not None
    has_max_tokens = bool({"max_tokens", "max_new_tokens"} & body.model_fields_set)
    writer.requests = limit_log_probs(
        writer.requests, processor.positions, has_log_probs, has_max_tokens
    )
    return writer
