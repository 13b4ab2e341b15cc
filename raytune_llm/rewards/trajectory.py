"""A trajectory: one sampled completion or episode, as tokens and as text, with its rewards.

An episode whose turns do not all extend one another is several sequences, its branches. Each
sampled token is in one branch with weight 1; another that has it as context gives it weight 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.tokenizer import special_tokens
from raytune_llm.data.groups import Completion, Example, Group, Message, Tool
from raytune_llm.data.images.tokens import without_images
from raytune_llm.rewards.extraction import DELIMITERS, opened_by

T = TypeVar("T")


class Prompt(NamedTuple):
    ids: list[int]
    messages: list[Message]
    tools: list[Tool]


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
    is_out_of_turns: bool = False  # the scheduler had a reply, and `max_turns` left it unused
    info: bytes = b""  # the multi-turn scheduler's `Episode.info`, pickled
    own_prompt: Prompt | None = None  # in place of the row's, as from an environment or an agent
    # The episode's further sequences. Each has only a prompt, tokens, turns and a `reference`.
    other_branches: list["Trajectory"] = field(default_factory=list)

    rewards: dict[str, float | None] = field(default_factory=dict)  # by name; None if it gave none
    reward: float = 0.0  # their weighted sum; meaningless if `failure` is set
    failure: str | None = None  # why the trajectory is left out of training
    metrics: dict[str, float] = field(default_factory=dict)  # logged as means over the step
    extras: dict[str, float | str] = field(default_factory=dict)  # columns of completions.jsonl
    reference: list[float] | None = None  # the reference model's log-probs

    @property
    def prompt(self) -> Prompt:
        row = self.example
        return self.own_prompt or Prompt(self._prompt_ids, row.messages, row.tools)

    @property
    def messages(self) -> list[Message]:
        return self.prompt.messages + self.turns

    @property
    def sequence(self) -> list[int]:
        return self.prompt.ids + self.ids

    @property
    def branches(self) -> list["Trajectory"]:
        return [self, *self.other_branches]

    @property
    def sampled_ids(self) -> list[int]:
        """Those of all branches."""
        pairs = (zip(each.ids, each.weights, strict=True) for each in self.branches)
        return [id for branch in pairs for id, weight in branch if weight]

    def group(self, columns: Sequence[dict[str, Any]] = ()) -> Group:
        """A completion for each branch. `columns`, if given, has an entry for each too."""
        trained = [sum(each.weights) for each in self.branches]
        total, parts = sum(trained), []
        for number, each in enumerate(self.branches):
            own = {"sampler_log_probs": each.log_probs} if each.log_probs else {}
            own |= columns[number] if columns else {}
            share = trained[number] / total if total else 1.0
            completion = Completion(each.ids, each.weights, own, number, share)
            parts.append(Group(each.prompt.ids, [completion]))
        return joined(parts)

    @property
    def _prompt_ids(self) -> list[int]:
        """The row's. One that is only scored, as by `reward_function`, has none."""
        return self.example.groups[0].prompt if self.example.groups else []


TrajectoryGroups = list[list[Trajectory]]  # a group holds the trajectories of one prompt


def flatten(groups: TrajectoryGroups) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]


def without_failed(groups: TrajectoryGroups) -> TrajectoryGroups:
    """Drops the trajectories that have a `failure`, and any group that this leaves empty."""
    return [kept for group in groups if (kept := [each for each in group if not each.failure])]


def all_branches(groups: TrajectoryGroups) -> list[Trajectory]:
    return [branch for trajectory in flatten(groups) for branch in trajectory.branches]


def by_episode(groups: TrajectoryGroups, values: Sequence[T]) -> list[list[T]]:
    """Values that follow `all_branches`, as a list for each trajectory."""
    each_value = iter(values)
    return [[next(each_value) for _ in each.branches] for each in flatten(groups)]


def as_group(trajectories: list[Trajectory]) -> Group:
    """One row's trajectories as the `Group` that the learner takes."""
    return joined([each.group() for each in trajectories])


def joined(groups: Sequence[Group]) -> Group:
    """One group, whose prompt is what all the prompts start with. Their rests get weight 0."""
    first, last = min(each.prompt for each in groups), max(each.prompt for each in groups)
    differing = (at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    common = len(first) if first == last else next(differing, len(first))
    completions = [
        replace(each, ids=rest + each.ids, weights=[0.0] * len(rest) + each.weights)
        for group in groups
        for rest in [group.prompt[common:]]
        for each in group.completions
    ]
    return Group(first[:common], completions)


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
            id for text, id in special_tokens(self._tokenizer).items() if text not in delimiters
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
