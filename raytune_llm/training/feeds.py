"""A feed turns a step's rows into updates, so the loop does not know online from offline."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from raytune_llm.data.groups import Example, Group
from raytune_llm.training.learner import Metrics


class Step(NamedTuple):
    updates: Iterable[list[Group]]  # the groups of each optimiser step, drawn just before it
    tokens: int  # each counted once, however many updates use it
    metrics: Metrics  # read after the last update
    answers: Sequence[Mapping[str, Any]] = ()  # those that were sampled, for people to read


class Feed:
    """Every worker calls it, and all get the same Step. This one trains on the rows as they are."""

    def __call__(self, examples: list[Example], step: int) -> Step:
        return one_update(groups_of(examples))

    def evaluate(self, examples: list[Example]) -> Step:
        """One update, for which nothing is learned."""
        return self(examples, 0)

    def review(self, metrics: Metrics) -> None:
        """Those of a step that has been trained."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep of it, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


def groups_of(examples: Iterable[Example]) -> list[Group]:
    return [group for example in examples for group in example.groups]


def one_update(groups: list[Group]) -> Step:
    return Step([groups], sum(group.size for group in groups), {})
