"""The unit of training: a prompt and its completions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

# As OpenAI's API has them, except that a call's arguments are an object and not its text.
Message = dict[str, Any]
Call = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    # One per id. A token whose weight is 0 is context only; the others are "scored".
    weights: list[float]
    # What an objective needs beside the tokens, such as advantages: one value per scored token.
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)

    @classmethod
    def trained(cls, ids: list[int]) -> "Completion":
        return cls(ids, [1.0] * len(ids))


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    completions: list[Completion]
    # What an objective needs of the whole group, such as a label: a number, or a few.
    columns: Mapping[str, Any] = field(default_factory=dict)

    def with_columns(self, **columns: Any) -> "Group":
        return replace(self, columns={**self.columns, **columns})

    @property
    def size(self) -> int:
        """The tokens that a forward pass computes: the prompt counts once."""
        return len(self.prompt) + sum(len(completion.ids) for completion in self.completions)

    @property
    def length(self) -> int:
        """The longest sequence that the model sees."""
        return len(self.prompt) + max((len(c.ids) for c in self.completions), default=0)


@dataclass(frozen=True)
class Example:
    """One usable row. It has several groups where the template rewrites earlier turns."""

    groups: list[Group]
    # For stages that sample the answer and have it scored: the prompt as text, and the row's
    # other columns.
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    place: str = field(default="", compare=False)  # its file and line
