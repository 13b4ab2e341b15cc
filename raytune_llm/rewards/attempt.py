"""One sampled answer, and what is learned about it on its way to the loss."""

from dataclasses import dataclass, field

from raytune_llm.data.groups import Completion, Example, Group, Message


@dataclass
class Attempt:
    example: Example
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    weights: list[float] = field(default_factory=list)  # 0 for what the model did not write
    log_probs: list[float] = field(default_factory=list)  # the sampler's, of what it did
    turns: list[Message] = field(default_factory=list)  # all that follows the prompt, as messages
    text: str = ""  # of the model's last turn
    is_cut: bool = False  # by a limit on its length
    info: bytes = b""  # a scheduler's, pickled

    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float = 0.0  # their weighted sum
    failure: str | None = None  # why it is left out
    metrics: dict[str, float] = field(default_factory=dict)  # logged as means
    shown: dict[str, float | str] = field(default_factory=dict)  # beside it in completions.jsonl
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


Attempts = list[list[Attempt]]  # for each prompt


def flat(groups: Attempts) -> list[Attempt]:
    return [attempt for group in groups for attempt in group]


def sound(groups: Attempts) -> Attempts:
    """Without those that failed, and without a group that has no other."""
    return [kept for group in groups if (kept := [each for each in group if not each.failure])]


def as_group(attempts: list[Attempt]) -> Group:
    return Group(attempts[0].example.groups[0].prompt, [each.completion for each in attempts])
