"""Playing an episode with the user's own agent, which calls the model through OpenAI's protocol.

    episode's process                 worker
    agent(row, endpoint)  -- HTTP ->  read as `serve` does -> CallTree -> sampler
                          <---------  written as `serve` does

It is the one module of the RL stages that needs a web framework. Only a run with `agent` loads it.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import fastapi
from starlette.types import Receive, Scope, Send

from raytune_llm.config.serve import ApiSettings
from raytune_llm.data.chat.tokenizer import special_tokens
from raytune_llm.environments.agent import HOST, Endpoint, run_agent
from raytune_llm.environments.processes import EpisodeFailed
from raytune_llm.generation.detokenizer import Detokenizer
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.openai_api.constraints import is_strict
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.input_processor import InputProcessor, ProcessedInput
from raytune_llm.openai_api.private import private_server
from raytune_llm.openai_api.prompts import effort_kwargs
from raytune_llm.openai_api.responses import ResponseWriter
from raytune_llm.openai_api.responses_events import ResponsesWriter
from raytune_llm.openai_api.responses_request import ResponsesRequest
from raytune_llm.openai_api.routes import CHAT, RESPONSES, new_api, read_chat, unknown_model
from raytune_llm.openai_api.schema import ChatRequest
from raytune_llm.rewards.trajectory import CompletionDecoder, Prompt, Trajectory
from raytune_llm.rl.call_tree import CallTree, Context
from raytune_llm.rl.episodes import LiveEpisode
from raytune_llm.rl.turns import Turns

log = logging.getLogger(__name__)

MODEL = "policy"
_SETTINGS = ApiSettings(host=HOST)
_CALLS = "raytune_llm.calls"  # the key of a request's `_Calls` in its ASGI scope
_NEUTRAL: dict[str, object] = {
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "do_sample": True,
    "seed": None,
    "min_tokens": 0,
    "ignore_eos": False,
    "bad_words": [],
}
# With other values of these, a prompt could not be built from the ids of earlier calls.
_WHOLE_PROMPT = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
    "truncate_prompt_tokens": None,
}


class AgentPlayer:
    def __init__(self, turns: Turns, reference: str) -> None:
        self.code, self.turns = [reference], turns
        is_taken = "agent" in turns.config.rewards.names  # by a reward function
        self.reward_names = ["agent_returned" if is_taken else "agent"]
        self.decoder, template = CompletionDecoder(turns.template), turns.template
        self.special_ids = frozenset(special_tokens(template.tokenizer).values())
        defaults = Request([], turns.max_length, stop_ids=template.stop_ids)
        self._processor = InputProcessor(
            MODEL, template, None, defaults, True, turns.image_refusal, is_trained=True
        )
        self._api = new_api(lambda: [MODEL])
        self._api.post(CHAT)(self._chat)
        self._api.post(RESPONSES)(self._respond)
        self._warned: set[str] = set()

    async def play(self, episode: LiveEpisode) -> None:
        calls, (reference,), row = _Calls(self, episode), self.code, episode.trajectory.example

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await self._api({**scope, _CALLS: calls}, receive, send)

        async with private_server(app, _SETTINGS) as (url, key):
            call = partial(run_agent, reference, row, Endpoint(url, key, MODEL))
            try:
                reward = await episode.process.call(call, reference)
            except EpisodeFailed as error:
                raise EpisodeFailed(str(error).replace(key, "***"), error.kind) from None
            finally:
                calls.close()
        if not episode.trajectory.ids:
            cause = calls.limit or "It made no call to the endpoint that was answered."
            raise EpisodeFailed(f"{reference} has left nothing to train on. {cause}")
        episode.trajectory.rewards[self.reward_names[0]] = reward

    async def _chat(self, body: ChatRequest, request: fastapi.Request) -> fastapi.Response:
        writer, finished = await self._answer(body, request)
        return await writer.respond(finished)

    async def _respond(self, body: ResponsesRequest, request: fastapi.Request) -> fastapi.Response:
        writer, finished = await self._answer(body.as_chat(), request)
        return await ResponsesWriter(writer, body, self.turns.template).respond(finished)

    async def _answer(
        self, body: ChatRequest, request: fastapi.Request
    ) -> tuple[ResponseWriter, "_Finished"]:
        if body.model not in (None, MODEL):
            raise unknown_model(body.model or "", [MODEL])
        for name, value in _WHOLE_PROMPT.items():
            if getattr(body, name) not in (None, value):
                raise ApiError(400, f"`{name}` cannot be used in training.", param=name)
        self._warn_of_ignored(body)
        body.ignore_eos, body.min_tokens = False, 0
        calls: _Calls = request.scope[_CALLS]
        known = self.turns.template.variables
        of_row = {key: value for key, value in calls.row.template_kwargs.items() if key in known}
        effort = effort_kwargs(body.reasoning_effort, self.turns.template)
        body.chat_template_kwargs = of_row | effort | body.chat_template_kwargs
        read, writer = await read_chat(body, self._processor, _SETTINGS)
        writer.requests, samples = await calls.answer(read)
        return writer, _Finished(samples)

    def _warn_of_ignored(self, body: ChatRequest) -> None:
        """The losses take the run's sampling for granted, and a group needs different seeds."""
        rollout = self.turns.config.rollout
        used = _NEUTRAL | {key: getattr(rollout, key) for key in ("temperature", "top_p", "top_k")}
        for name, value in used.items():
            if getattr(body, name) not in (None, value) and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "The agent's `%s` is not used: the run's options decide sampling.", name
                )
        if any(map(is_strict, body.tools)) and "strict" not in self._warned:
            self._warned.add("strict")
            log.warning("A tool's `strict` is not used: no token is ruled out in training.")


class _Calls:
    """One episode's calls: their limits, their sampling and their record."""

    def __init__(self, player: AgentPlayer, episode: LiveEpisode) -> None:
        self._player, self._turns, self._episode = player, player.turns, episode
        self.row = episode.trajectory.example
        self._tree = CallTree(
            self.row, self._turns.template, player.decoder, self._turns.max_length
        )
        self._started = self._sampled = 0  # completions, and their tokens
        self._running: set[asyncio.Future[Sample]] = set()
        self._is_closed = self._is_truncated = False
        self._fault: Exception | None = None
        self.limit: str | None = None  # the one that a call has met

    async def answer(self, read: ProcessedInput) -> tuple[list[Request], list[Sample]]:
        rendered = Context(read.requests[0].prompt, read.conversation, read.forced)
        context = await asyncio.to_thread(self._tree.continued, rendered)
        if self._is_closed:
            raise _ended()
        requests = [self._request(each, context, n) for n, each in enumerate(read.requests, 1)]
        if limit := self._limit_met(requests):
            return requests, self._refuse(limit, len(requests))
        self._started += len(requests)
        samples = list(map(self._with_text, requests, await self._sample(requests)))
        for sample in samples:
            # With every call that was sampled: if the agent gets fewer, it does not extend this.
            reply = read.reader(most_calls=None).read(sample.text, is_last=True)
            self._tree.add(context, sample, reply)
            self._sampled += len(sample.ids)
        self._is_truncated = not all(each.stopped for each in samples)
        return requests, samples

    def close(self) -> None:
        """Drops the calls that are still open, and fills in the episode's trajectory."""
        self._is_closed = True
        for each in self._running:
            each.cancel()
        if self._fault:  # the sampler's, and so the run's, whatever the agent made of it
            raise self._fault
        self._tree.fill(self._episode.trajectory)
        self._episode.trajectory.is_truncated = self._is_truncated

    def _request(self, asked: Request, context: Context, number: int) -> Request:
        """The run's sampling. Of the agent's, only where to stop and what to report."""
        start = Trajectory(self.row, own_prompt=Prompt(context.ids, [], []))
        room = self._turns.max_new_tokens(self._sampled, len(context.ids))
        return replace(
            self._turns.request(start, self._episode.seed_of(self._started + number)),
            max_new_tokens=min(asked.max_new_tokens, room),
            stop_ids=asked.stop_ids,
            stop=asked.stop,
            keeps_stop=asked.keeps_stop,
            top_log_probs=asked.top_log_probs,
            continues_text=asked.continues_text,
            kept_special_ids=asked.kept_special_ids,
        )

    def _limit_met(self, requests: list[Request]) -> str | None:
        turns, (first, *_) = self._turns, requests
        if (most := turns.config.turns.turn_limit) and self._started + len(requests) > most:
            return f"An episode may have {most} completions (`max_turns`)."
        if len(first.prompt) >= turns.max_length:
            return f"A prompt must have under {turns.max_length} tokens; raise `cutoff_len`."
        if first.max_new_tokens < 1:
            return "The episode has used up `max_completion_length`."
        return None

    def _refuse(self, limit: str, count: int) -> list[Sample]:
        """An empty reply ends most agents' loops, with a reward. One that goes on gets an error."""
        is_first, self.limit, self._is_truncated = not self.limit, limit, True
        if not is_first:
            raise ApiError(400, limit, code="context_length_exceeded")
        return [Sample(finish="length") for _ in range(count)]

    async def _sample(self, requests: list[Request]) -> list[Sample]:
        running = [asyncio.ensure_future(self._episode.sample(each)) for each in requests]
        self._running.update(running)
        results = await asyncio.gather(*running, return_exceptions=True)
        self._running.difference_update(running)
        self._fault = next((each for each in results if isinstance(each, Exception)), self._fault)
        if self._is_closed or self._fault:
            raise _ended()
        return [each.result() for each in running]

    def _with_text(self, request: Request, sample: Sample) -> Sample:
        """A rollout server gives only ids, and does not know of stop strings."""
        tokens = Sample(list(sample.ids), list(sample.log_probs), list(sample.top_log_probs))
        tokenizer = self._turns.template.tokenizer
        whole = Detokenizer(request, tokenizer, self._player.special_ids).update(tokens)
        return replace(whole, finish=whole.finish or "length", cached_tokens=sample.cached_tokens)


def _ended() -> ApiError:
    return ApiError(410, "The episode has ended.")


@dataclass(frozen=True)
class _Finished:
    """Samples that are already recorded. A stream has each as one delta."""

    samples: list[Sample]

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self.samples

    async def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]:
        yield dict(enumerate(self.samples))
