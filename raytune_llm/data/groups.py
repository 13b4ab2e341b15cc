"""The unit of training: a group, which is one prompt and its completions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# As OpenAI's API has them, except that a call's arguments are an object and not its text.
Message = dict[str, Any]
Call = dict[str, Any]
Tool = dict[str, Any]


# Remarks on a row that is kept: the detail of each, by reason.
Notes = dict[str, str]


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    # The loss weight of each id. A token with weight 0 is only context; the others are "scored".
    weights: list[float]
    # What a loss needs besides the tokens, such as advantages: a row for each scored token.
    columns: Mapping[str, Any] = field(default_factory=dict)
    # An episode of several sequences is as many completions in a row, which count as one.
    branch: int = 0  # its number among them
    share: float = 1.0  # its part of their scored tokens

    def with_columns(self, **columns: Any) -> "Completion":
        return replace(self, columns={**self.columns, **columns})

    @classmethod
    def trained(cls, ids: list[int]) -> "Completion":
        return cls(ids, [1.0] * len(ids))


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    completions: list[Completion]
    # What a loss needs of the whole group, such as a label: one number or a few.
    columns: Mapping[str, Any] = field(default_factory=dict)

    def with_columns(self, **columns: Any) -> "Group":
        return replace(self, columns={**self.columns, **columns})

    def with_token_column(self, name: str, values: Iterable[Any]) -> "Group":
        """Adds a column to each completion. `values` has one entry for each of them."""
        pairs = zip(self.completions, values, strict=True)
        return replace(self, completions=[each.with_columns(**{name: v}) for each, v in pairs])

    def split_completions(self, tokens: int) -> list["Group"]:
        """Splits into groups of about `tokens` each, for a loss that treats completions separately.

        Each part repeats the prompt, so its completions may always have as many tokens as the
        prompt has.
        """
        left = room = max(tokens - len(self.prompt), len(self.prompt))
        parts = [replace(self, completions=[])]
        for completion in self.completions:
            if parts[-1].completions and len(completion.ids) > left:
                parts.append(replace(self, completions=[]))
                left = room
            parts[-1].completions.append(completion)
            left -= len(completion.ids)
        return parts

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
    """One usable row. It has several groups if the template rewrites earlier turns."""

    groups: list[Group]
    # For stages that sample and score completions: the prompt's messages, and the row's
    # other columns.
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own
    place: str = field(default="", compare=False)  # its file and line
    dataset: str = field(default="", compare=False)  # as the config names it
