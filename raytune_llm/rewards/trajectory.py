"""A trajectory: one sampled completion, as tokens and as text, with its rewards."""

from dataclasses import dataclass, field

from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Example, Group, Message
from raytune_llm.data.images.tokens import without_images
from raytune_llm.rewards.extraction import DELIMITERS, opened_by


@dataclass
class Trajectory:
    """A rollout fills in the first block of fields, and scoring the second."""

    example: Example  # the row that the prompt came from
    ids: list[int] = field(default_factory=list)  # every token after the prompt
    weights: list[float] = field(default_factory=list)  # 1 if the policy sampled it, else 0
    log_probs: list[float] = field(default_factory=list)  # the sampler's, for the sampled tokens
    turns: list[Message] = field(default_factory=list)  # `ids` as messages
    text: str = ""  # of the policy's last turn
    is_truncated: bool = False  # by a length limit
    info: bytes = b""  # the multi-turn scheduler's `Episode.info`, pickled

    rewards: dict[str, float | None] = field(default_factory=dict)  # by name; None if it gave none
    reward: float = 0.0  # their weighted sum; meaningless if `failure` is set
    failure: str | None = None  # why the trajectory is left out of training
    metrics: dict[str, float] = field(default_factory=dict)  # logged as means over the step
    extras: dict[str, float | str] = field(default_factory=dict)  # columns of completions.jsonl
    reference: list[float] | None = None  # the reference model's log-probs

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


TrajectoryGroups = list[list[Trajectory]]  # a group holds the trajectories of one prompt


def flatten(groups: TrajectoryGroups) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]


def without_failed(groups: TrajectoryGroups) -> TrajectoryGroups:
    """Drops the trajectories that have a `failure`, and any group that this leaves empty."""
    return [kept for group in groups if (kept := [each for each in group if not each.failure])]


def as_group(trajectories: list[Trajectory]) -> Group:
    """One prompt's trajectories as the `Group` that the learner takes."""
    return Group(
        trajectories[0].example.groups[0].prompt, [each.completion for each in trajectories]
    )


_PROMPT_END_TOKENS = 48  # enough for any delimiter, at a token for each byte


class CompletionDecoder:
    """Turns sampled ids into the text that rewards read, in training and in `eval` alike.

    Special tokens are dropped, except those that mark reasoning and tool calls.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.format = find_reply_format(template)
        self._tokenizer = template.tokenizer
        delimiters = " ".join([*DELIMITERS, *DELIMITERS.values()])
        self._hidden = {
            id
            for id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special and token.content not in delimiters
        } - self.format.special_ids()

    def text(self, prompt: list[int], ids: list[int], stopped: bool) -> str:
        """A whole turn. It starts with `<think>` even if the prompt wrote that tag."""
        last = without_images(prompt[-_PROMPT_END_TOKENS:])
        prompt_end = self._tokenizer.decode(last, skip_special_tokens=False)
        opening = self.format.opened_by(prompt_end) or opened_by(prompt_end)
        return opening + self.continuation(ids, stopped).removesuffix(self.format.after_content)

    def continuation(self, ids: list[int], stopped: bool) -> str:
        """The text of `ids` alone. If sampling `stopped`, the last id is the stop token."""
        visible = [id for id in ids[: -1 if stopped else None] if id not in self._hidden]
        return self._tokenizer.decode(visible, skip_special_tokens=False)
