"""Having a model read sampled answers."""

from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.rewards.trajectory import TrajectoryGroups, as_group
from raytune_llm.training.reference import Read


def read_attempts(read: Read, groups: TrajectoryGroups, tokens: int) -> list[CompletionOutputs]:
    """One for each attempt. A prompt is computed once for as many as fit in `tokens`."""
    parts = [part for group in groups for part in as_group(group).split_completions(tokens)]
    return [reading for readings in read(parts) for reading in readings]
