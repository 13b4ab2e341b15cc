"""Sampling answers: one turn, or several with a scheduler that replies in between."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.rewards import SCHEDULER
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import ids_between_turns
from raytune_llm.data.groups import Message
from raytune_llm.data.rows.turns import TurnReader
from raytune_llm.errors import BadRow
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.rewards.calls import CallFailure, Episode, TurnCall
from raytune_llm.rewards.pool import FunctionRunner
from raytune_llm.rewards.trajectory import CompletionDecoder, Trajectory

Ask = Callable[[Sequence[Request]], list[Sample]]

_TURN_STRIDE = 0x9E3779B97F4A7C15  # keeps a turn's seed apart from every other's


@dataclass(frozen=True)
class Player:
    config: OnlineConfig
    template: ChatTemplate
    longest: int  # the most tokens in a sequence
    functions: FunctionRunner | None

    def play(self, attempts: list[Trajectory], seeds: list[int], ask: Ask) -> None:
        """All take a turn together, and those that are replied to go on."""
        live, turns = list(zip(attempts, seeds, strict=True)), self.config.turns
        for turn in range(1, (turns.max_turns or 1) + 1):
            requests = [
                self._request(each, seed + (turn - 1) * _TURN_STRIDE) for each, seed in live
            ]
            for (attempt, _), sample in zip(live, ask(requests), strict=True):
                self.take(attempt, sample)
            if not (turns.multi_turn_scheduler and live):
                return
            self._have_replies([attempt for attempt, _ in live], turn)
            live = [(each, seed) for each, seed in live if _awaits_model(each)]

    def take(self, attempt: Trajectory, sample: Sample) -> None:
        """Adds a turn of the model's."""
        if attempt.turns and attempt.turns[-1]["role"] == "assistant":
            start = attempt.turns.pop()["content"]
            attempt.text = start + self._decoder.continuation(sample.ids, sample.stopped)
        else:
            attempt.text = self._decoder.text(attempt.sequence, sample.ids, sample.stopped)
        attempt.ids += sample.ids
        attempt.weights += [1.0] * len(sample.ids)
        attempt.log_probs += sample.log_probs
        attempt.is_truncated = not sample.stopped
        attempt.turns.append(self._message(attempt))

    @cached_property
    def _decoder(self) -> CompletionDecoder:
        return CompletionDecoder(self.template)

    def _message(self, attempt: Trajectory) -> Message:
        if self.config.turns.multi_turn_scheduler and attempt.example.tools:
            reply = ReplyReader(self._decoder.format, attempt.example.tools).read(
                attempt.text, True
            )
            if reply.calls:
                turn = {"role": "assistant", "content": reply.content, "tool_calls": reply.calls}
                turn["reasoning_content"] = reply.reasoning
                with suppress(BadRow):
                    return TurnReader({}).read(turn, "the answer", "assistant")[0]
        return {"role": "assistant", "content": attempt.text}

    def _room(self, sampled: int, length: int) -> int:
        is_shared = self.config.turns.completion_length_limit_scope == "total"
        return min(
            self.config.rollout.max_completion_length - sampled * is_shared, self.longest - length
        )

    def _request(self, attempt: Trajectory, seed: int) -> Request:
        settings = self.config.rollout
        return Request(
            attempt.sequence,
            self._room(len(attempt.log_probs), len(attempt.sequence)),
            settings.temperature,
            settings.top_p,
            settings.top_k,
            seed % 2**63,
            stop_ids=self.template.stop_ids,
        )

    def _call(self, attempt: Trajectory, turn: int) -> TurnCall:
        row, is_last = attempt.example, attempt.is_truncated or turn == self.config.turns.max_turns
        episode = Episode(attempt.messages, row.tools, row.columns, turn, is_last)
        return TurnCall(SCHEDULER, episode, attempt.info)

    def _have_replies(self, attempts: list[Trajectory], turn: int) -> None:
        assert self.functions
        calls, without_room = [self._call(attempt, turn) for attempt in attempts], []
        for attempt, call, result in zip(attempts, calls, self.functions.run(calls), strict=True):
            try:
                if isinstance(result, CallFailure):
                    attempt.failure = result.cause
                elif (
                    call.episode.is_last
                    or not result.reply
                    or self._add_reply(attempt, result.reply)
                ):
                    attempt.info = result.info
                else:
                    attempt.is_truncated = True
                    without_room.append(attempt)
            except BadRow as error:
                attempt.failure = (
                    f"The scheduler's reply cannot be used ({error.reason}): {error.detail}."
                )
        if without_room:  # that turn was the last after all, which the scheduler may need to know
            self._have_replies(without_room, turn)

    def _add_reply(self, attempt: Trajectory, reply: list[Message] | str) -> bool:
        """Unless it would leave the model no room."""
        template, is_text = self.template, isinstance(reply, str)
        if isinstance(reply, str):
            ids = template.encode_continuation(template.escape(reply, "assistant"))
            turns = [*attempt.turns[:-1], {"role": "assistant", "content": attempt.text + reply}]
        else:
            replies = TurnReader({}).read(reply, "the reply", "user")
            if not replies or replies[-1]["role"] == "assistant":
                raise BadRow("wrong turn order", "it must end with a user's or a tool's turn")
            ids = ids_between_turns(template, attempt.messages, replies, attempt.example.tools)
            turns = attempt.turns + replies
        kept = slice(-1 if is_text else None)  # a text takes the place of the stop token
        if self._room(len(attempt.log_probs[kept]), len(attempt.sequence[kept]) + len(ids)) < 1:
            return False
        attempt.ids = attempt.ids[kept] + ids
        attempt.weights = attempt.weights[kept] + [0.0] * len(ids)
        attempt.log_probs, attempt.turns = attempt.log_probs[kept], turns
        return True


def _awaits_model(attempt: Trajectory) -> bool:
    return not attempt.weights[-1]
