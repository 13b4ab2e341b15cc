"""Having a model read sampled answers."""

from raytune_llm.data.groups import Group
from raytune_llm.models.inference import Reading
from raytune_llm.rewards.attempt import Attempts, as_group
from raytune_llm.training.reference import Read


def read_groups(read: Read, groups: list[Group], tokens: int) -> list[Reading]:
    """One for each completion. A prompt is computed once for as many as fit in `tokens`."""
    parts = [part for group in groups for part in group.cut_into(tokens)]
    return [reading for readings in read(parts) for reading in readings]


def read_attempts(read: Read, groups: Attempts, tokens: int) -> list[Reading]:
    return read_groups(read, list(map(as_group, groups)), tokens)
