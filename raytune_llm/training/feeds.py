"""A feed turns a step's rows into updates, so the loop does not know online from offline."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from raytune_llm.data.groups import Example, Group
from raytune_llm.training.learner import Metrics


class Step(NamedTuple):
    updates: list[list[Group]]  # the groups of each optimiser step
    tokens: int  # each counted once, however many updates use it
    metrics: Metrics


# Given a step's examples and its number. Every worker calls it, and all get the same Step.
Feed = Callable[[list[Example], int], Step]


def groups_of(examples: Iterable[Example]) -> list[Group]:
    return [group for example in examples for group in example.groups]


def one_update(groups: list[Group]) -> Step:
    return Step([groups], sum(group.size for group in groups), {})


def offline_feed(examples: list[Example], step: int) -> Step:
    return one_update(groups_of(examples))
