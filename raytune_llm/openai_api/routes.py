"""What every server of OpenAI's protocol here has: its errors, its models, and chat completions."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from raytune_llm.config.serve import ApiSettings
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.errors import UserError
from raytune_llm.openai_api.choices import ChatChoice, Choice, Json
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.images import read_request
from raytune_llm.openai_api.input_processor import InputProcessor, ProcessedInput, read_messages
from raytune_llm.openai_api.limits import limit_log_probs, limit_text
from raytune_llm.openai_api.responses import ResponseWriter
from raytune_llm.openai_api.schema import ChatRequest

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
_STARTED = int(time.time())


def new_api(model_names: Callable[[], list[str]]) -> FastAPI:
    """It gives errors in OpenAI's format, and lists the models."""
    api = FastAPI(title="raytune-llm", redoc_url=None)
    for kind in (HTTPException, RequestValidationError, UserError, Exception):
        api.add_exception_handler(kind, _error_response)

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(model_card, model_names()))}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name not in model_names():
            raise unknown_model(name, model_names())
        return model_card(name)

    return api


def model_card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "raytune-llm"}


def unknown_model(name: str, names: list[str]) -> ApiError:
    message = f"There is no model `{name:.200}`. Choose from: {', '.join(names)}."
    return ApiError(404, message, code="model_not_found", param="model")


async def read_chat(
    body: ChatRequest, processor: InputProcessor, settings: ApiSettings
) -> tuple[ProcessedInput, ResponseWriter]:
    """Checks and renders the request, on a thread."""
    read = partial(_read_chat, body, processor, settings)
    return await read_request(read, processor.image_refusal, settings.max_request_pixels)


def _read_chat(
    body: ChatRequest, processor: InputProcessor, settings: ApiSettings, access: ImageAccess
) -> tuple[ProcessedInput, ResponseWriter]:
    messages = read_messages(body.messages, access)
    rest = partial(body.model_dump, exclude={"messages"}, exclude_unset=True)
    limit_text(lambda: [messages, rest()], settings)
    read = processor.chat(body, messages)
    has_max_tokens = bool(body.max_completion_tokens or body.max_tokens or body.max_new_tokens)
    requests = limit_log_probs(read.requests, processor.positions, body.logprobs, has_max_tokens)
    choices: list[Choice] = [
        ChatChoice(body, each, processor.template, read.reader()) for each in requests
    ]
    return read, ResponseWriter(body, processor.name, requests, choices)


async def _error_response(request: Any, error: Exception) -> Response:
    return ApiError.from_exception(error).response
