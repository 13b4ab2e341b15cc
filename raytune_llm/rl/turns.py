"""Adding turns to a trajectory: the model's samples, and the replies to them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.chat.images import images_of, refuse_images
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import between_turns
from raytune_llm.data.groups import Message
from raytune_llm.data.rows.turns import TurnReader
from raytune_llm.errors import BadRow
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.rewards.trajectory import CompletionDecoder, Prompt, Trajectory


class Reply(NamedTuple):
    """Messages that follow a turn of the model's, as the template writes them."""

    messages: list[Message]
    ids: list[int]
    replaces_stop: bool  # the template ends that turn with another token than the model did


@dataclass(frozen=True)
class Turns:
    config: OnlineConfig
    template: ChatTemplate
    max_length: int  # the most tokens in a prompt with all of its turns
    image_refusal: str | None = None  # the error for a reply that has an image

    def max_new_tokens(self, sampled: int, length: int) -> int:
        """For the next turn of a sequence of `length` tokens, of which the model has `sampled`."""
        limit = self.config.rollout.max_completion_length
        if not self.config.turns.limits_each_turn:
            limit -= sampled
        return min(limit, self.max_length - length)

    def request(self, trajectory: Trajectory, seed: int) -> Request:
        """For the model's next turn."""
        settings, sequence = self.config.rollout, trajectory.sequence
        return Request(
            sequence,
            self.max_new_tokens(len(trajectory.sampled_ids), len(sequence)),
            settings.temperature,
            settings.top_p,
            settings.top_k,
            seed,
            stop_ids=self.template.stop_ids,
        )

    def add_sample(self, trajectory: Trajectory, sample: Sample) -> None:
        """Adds a turn of the model's, or the rest of one that a text reply has left open."""
        if trajectory.turns and trajectory.turns[-1]["role"] == "assistant":
            start = trajectory.turns.pop()["content"]
            trajectory.text = start + self._decoder.continuation(sample.ids, sample.stopped)
        else:
            trajectory.text = self._decoder.text(trajectory.sequence, sample.ids, sample.stopped)
        trajectory.ids += sample.ids
        trajectory.weights += [1.0] * len(sample.ids)
        trajectory.log_probs += sample.log_probs
        trajectory.is_truncated = not sample.stopped
        trajectory.turns.append(self._message(trajectory))

    def add_observation(self, trajectory: Trajectory, content: Any) -> bool:
        """Appends it to the prompt's last message. False if it leaves the model no room."""
        row = trajectory.example
        (seen,), last = self._read([{"role": "tool", "content": content}]), row.messages[-1]
        last = last | {"content": last["content"] + seen["content"]}
        if images := images_of([last, seen]):
            last["images"] = images
        messages = [*row.messages[:-1], last]
        ids = self.template.with_kwargs(row.template_kwargs).prompt_ids(messages, row.tools)
        if fits := len(ids) < self.max_length:
            trajectory.own_prompt = Prompt(ids, messages, row.tools)
        return fits

    def add_reply(self, trajectory: Trajectory, reply: list[Message] | str) -> bool:
        """Adds it as masked tokens. False if it would leave the model no room for another turn."""
        if not isinstance(reply, str):
            return self.add_encoded(trajectory, self.encode_reply(trajectory, reply))
        ids = self.template.encode_continuation(self.template.escape(reply, "assistant"))
        length = len(trajectory.sequence) - 1 + len(ids)  # a text takes the stop token's place
        if self.max_new_tokens(len(trajectory.sampled_ids) - 1, length) < 1:
            return False
        trajectory.ids[-1:], trajectory.weights[-1:] = ids, [0.0] * len(ids)
        trajectory.log_probs.pop()
        trajectory.turns[-1] = {"role": "assistant", "content": trajectory.text + reply}
        return True

    def encode_reply(self, trajectory: Trajectory, messages: list[Message]) -> Reply:
        replies, row = self._read(messages), trajectory.example
        if not replies or replies[-1]["role"] == "assistant":
            raise BadRow("wrong turn order", "it must end with a user's or a tool's turn")
        template = self.template.with_kwargs(row.template_kwargs)
        stop, ids = between_turns(template, trajectory.messages, replies, row.tools)
        if stop == trajectory.ids[-1]:
            return Reply(replies, ids, False)
        return Reply(replies, ids if stop is None else [stop, *ids], True)

    def add_encoded(self, trajectory: Trajectory, reply: Reply) -> bool:
        """As `add_reply`."""
        length = len(trajectory.sequence) - reply.replaces_stop + len(reply.ids)
        if self.max_new_tokens(len(trajectory.sampled_ids), length) < 1:
            return False
        if reply.replaces_stop:
            _branch_off_stop_token(trajectory)
        trajectory.ids += reply.ids
        trajectory.weights += [0.0] * len(reply.ids)
        trajectory.turns += reply.messages
        return True

    def room_for_reply(self, trajectory: Trajectory) -> int:
        """The tokens that leave the model its next turn's budget, or else half of what is left."""
        left = self.max_length - len(trajectory.sequence)
        budget = self.max_new_tokens(len(trajectory.sampled_ids), len(trajectory.sequence))
        return max(left - budget, left // 2) if budget > 0 else 0

    def _read(self, messages: list[Message]) -> list[Message]:
        replies = TurnReader({}).read(messages, "the reply", "user")
        refuse_images(replies, self.image_refusal)
        return replies

    @cached_property
    def _decoder(self) -> CompletionDecoder:
        return CompletionDecoder(self.template)

    def _message(self, trajectory: Trajectory) -> Message:
        """The model's last turn. Its tool calls are parsed if something is to reply."""
        tools, settings = trajectory.example.tools, self.config.turns
        if settings.has_episodes and tools:
            reader = ReplyReader(self._decoder.format, tools, takes_any_name=settings.has_tools)
            reply = reader.read(trajectory.text, True)
            if reply.calls:
                # Not random ids, since some templates write them into the next turn's prompt.
                place = len(trajectory.turns)
                calls = [each | {"id": f"call_{place}_{n}"} for n, each in enumerate(reply.calls)]
                turn = {"role": "assistant", "content": reply.content, "tool_calls": calls}
                turn["reasoning_content"] = reply.reasoning
                with suppress(BadRow):
                    return TurnReader({}).read(turn, "the completion", "assistant")[0]
        return {"role": "assistant", "content": trajectory.text}


def _branch_off_stop_token(trajectory: Trajectory) -> None:
    """It is then trained, and later turns do not see it, as they would not in serving.

    gpt-oss, for one, stops with <|return|>, and its template has <|end|> in an earlier turn.
    """
    weights = [*[0.0] * (len(trajectory.ids) - 1), trajectory.weights.pop()]
    ids, log_probs = trajectory.ids.copy(), [trajectory.log_probs.pop()]
    trajectory.ids.pop()
    trajectory.other_branches.append(
        Trajectory(trajectory.example, ids, weights, log_probs, own_prompt=trajectory.own_prompt)
    )
