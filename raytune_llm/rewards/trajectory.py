"""One sampled answer, and what is learned about it on its way to the loss."""

from dataclasses import dataclass, field

from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Example, Group, Message
from raytune_llm.rewards.extraction import DELIMITERS, opened_by


@dataclass
class Trajectory:
    example: Example
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    weights: list[float] = field(default_factory=list)  # 0 for what the model did not write
    log_probs: list[float] = field(default_factory=list)  # the sampler's, of what it did
    turns: list[Message] = field(default_factory=list)  # all that follows the prompt, as messages
    text: str = ""  # of the model's last turn
    is_truncated: bool = False  # by a limit on its length
    info: bytes = b""  # a scheduler's, pickled

    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float = 0.0  # their weighted sum
    failure: str | None = None  # why it is left out
    metrics: dict[str, float] = field(default_factory=dict)  # logged as means
    extras: dict[str, float | str] = field(default_factory=dict)  # beside it in completions.jsonl
    reference: list[float] | None = None  # that model's log-probs

    @property
    def messages(self) -> list[Message]:
        return self.example.messages + self.turns

    @property
    def sequence(self) -> list[int]:
        return self.example.groups[0].prompt + self.ids

    @property
    def sampled_ids(self) -> list[int]:
        return [id for id, weight in zip(self.ids, self.weights, strict=True) if weight]

    @property
    def completion(self) -> Completion:
        columns = {"sampler_log_probs": self.log_probs} if self.log_probs else {}
        return Completion(self.ids, self.weights, columns)


TrajectoryGroups = list[list[Trajectory]]  # for each prompt


def flatten(groups: TrajectoryGroups) -> list[Trajectory]:
    return [attempt for group in groups for attempt in group]


def without_failed(groups: TrajectoryGroups) -> TrajectoryGroups:
    """Without those that failed, and without a group that has no other."""
    return [kept for group in groups if (kept := [each for each in group if not each.failure])]


def as_group(attempts: list[Trajectory]) -> Group:
    return Group(attempts[0].example.groups[0].prompt, [each.completion for each in attempts])


_CUE_TOKENS = 48  # enough for any delimiter, at a token for each byte


class CompletionDecoder:
    """Of the special tokens, it keeps those that mark reasoning and tool calls."""

    def __init__(self, template: ChatTemplate) -> None:
        self.format = find_reply_format(template)
        self._tokenizer = template.tokenizer
        delimiters = " ".join([*DELIMITERS, *DELIMITERS.values()])
        self._hidden = {
            id
            for id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special and token.content not in delimiters
        } - self.format.special_ids

    def text(self, prompt: list[int], ids: list[int], stopped: bool) -> str:
        """A whole turn. It starts with `<think>` also where the prompt has written that."""
        cue = self._tokenizer.decode(prompt[-_CUE_TOKENS:], skip_special_tokens=False)
        return opened_by(cue) + self.continuation(ids, stopped)

    def continuation(self, ids: list[int], stopped: bool) -> str:
        shown = [id for id in ids[: -1 if stopped else None] if id not in self._hidden]
        return self._tokenizer.decode(shown, skip_special_tokens=False)
