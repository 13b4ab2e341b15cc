"""The HTTP API: OpenAI's routes for models and chat, and LLaMA-Factory's route for scores."""

import time
import uuid
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.turns import check_order
from raytune_llm.generation.protocol import AS_LOADED, Request
from raytune_llm.serving.schema import ChatRequest, ScoreRequest


@dataclass(frozen=True)
class Served:
    """What the routes need to know of the models behind them."""

    policy_name: str
    reward_name: str | None
    template: ChatTemplate
    positions: int | None
    defaults: Request  # for what a request leaves unsaid


def make_routes(served: Served, policy: Any, reward: Any) -> FastAPI:
    """`policy` and `reward` are deployment handles."""
    api = FastAPI(title="raytune-llm")
    api.add_exception_handler(HTTPException, _refusal)
    api.add_exception_handler(RequestValidationError, _invalid_body)
    started = int(time.time())

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        names = filter(None, [served.policy_name, served.reward_name])
        card = {"object": "model", "created": started, "owned_by": "raytune-llm"}
        return {"object": "list", "data": [{"id": name, **card} for name in names]}

    @api.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> dict[str, Any]:
        requests = _requests(body, served)
        samples = await policy.sample.remote(requests, AS_LOADED)
        read, written = len(requests[0].prompt), sum(len(sample.ids) for sample in samples)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": served.policy_name,
            "choices": [
                {
                    "index": index,
                    "message": {"role": "assistant", "content": served.template.decode(sample.ids)},
                    "finish_reason": "stop" if sample.stopped else "length",
                }
                for index, sample in enumerate(samples)
            ],
            "usage": {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            },
        }

    @api.post("/v1/score/evaluation")
    async def score(body: ScoreRequest) -> dict[str, Any]:
        if reward is None:
            raise HTTPException(405, "This server has no reward model. Set `reward_model`.")
        scores = await reward.score.remote(body.messages, body.max_length)
        return {
            "id": f"scoreeval-{uuid.uuid4().hex}",
            "object": "score.evaluation",
            "model": served.reward_name,
            "scores": [score.value for score in scores],
            "truncated": [score.truncated for score in scores],
        }

    return api


def _requests(body: ChatRequest, served: Served) -> list[Request]:
    messages = [message.model_dump() for message in body.messages]
    try:
        check_order(messages)
        prompt = served.template.prompt_ids(messages)
    except BadRow as error:
        raise HTTPException(400, f"messages: {error.detail}") from None

    limit = body.max_completion_tokens or body.max_tokens or served.defaults.max_new_tokens
    if served.positions:
        if len(prompt) >= served.positions:
            cause = f"the prompt has {len(prompt)} tokens, and the model takes {served.positions}"
            raise HTTPException(400, f"messages: {cause}")
        limit = min(limit, served.positions - len(prompt))
    given = body.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    request = replace(served.defaults, prompt=prompt, max_new_tokens=limit, **given)
    if body.seed is None:
        return [request] * body.n
    return [replace(request, seed=body.seed + index) for index in range(body.n)]


def _error(status: int, message: str) -> JSONResponse:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return JSONResponse({"error": error}, status)


async def _refusal(request: Any, error: Any) -> JSONResponse:
    return _error(error.status_code, error.detail)


async def _invalid_body(request: Any, error: Any) -> JSONResponse:
    first = error.errors()[0]
    return _error(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
