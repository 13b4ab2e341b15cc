"""Adding turns to a trajectory: the model's samples, and the replies to them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.chat.images import images_of
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import ids_between_turns
from raytune_llm.data.groups import Message
from raytune_llm.data.rows.turns import TurnReader
from raytune_llm.errors import BadRow, UserError
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.rewards.trajectory import CompletionDecoder, Trajectory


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
            self.max_new_tokens(len(trajectory.log_probs), len(sequence)),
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

    def add_reply(self, trajectory: Trajectory, reply: list[Message] | str) -> bool:
        """Adds it as masked tokens. False if it would leave the model no room for another turn."""
        template, is_text = self.template, isinstance(reply, str)
        if isinstance(reply, str):
            ids = template.encode_continuation(template.escape(reply, "assistant"))
            continued = {"role": "assistant", "content": trajectory.text + reply}
            turns = [*trajectory.turns[:-1], continued]
        else:
            replies = TurnReader({}).read(reply, "the reply", "user")
            if self.image_refusal and images_of(replies):
                raise UserError(self.image_refusal)
            if not replies or replies[-1]["role"] == "assistant":
                raise BadRow("wrong turn order", "it must end with a user's or a tool's turn")
            row = trajectory.example
            template = template.with_kwargs(row.template_kwargs)
            ids = ids_between_turns(template, trajectory.messages, replies, row.tools)
            turns = trajectory.turns + replies
        kept = slice(-1 if is_text else None)  # a text takes the place of the stop token
        length = len(trajectory.sequence[kept]) + len(ids)
        if self.max_new_tokens(len(trajectory.log_probs[kept]), length) < 1:
            return False
        trajectory.ids = trajectory.ids[kept] + ids
        trajectory.weights = trajectory.weights[kept] + [0.0] * len(ids)
        trajectory.log_probs, trajectory.turns = trajectory.log_probs[kept], turns
        return True

    @cached_property
    def _decoder(self) -> CompletionDecoder:
        return CompletionDecoder(self.template)

    def _message(self, trajectory: Trajectory) -> Message:
        """The model's last turn. Its tool calls are parsed if something is to reply."""
        tools = trajectory.example.tools
        if self.config.turns.has_episodes and tools:
            reply = ReplyReader(self._decoder.format, tools).read(trajectory.text, True)
            if reply.calls:
                turn = {"role": "assistant", "content": reply.content, "tool_calls": reply.calls}
                turn["reasoning_content"] = reply.reasoning
                with suppress(BadRow):
                    return TurnReader({}).read(turn, "the completion", "assistant")[0]
        return {"role": "assistant", "content": trajectory.text}
