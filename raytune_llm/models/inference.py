"""A model's outputs as plain numbers, in the order of the groups that were given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.batch import Batch, make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import Model, Outputs


class Reading(NamedTuple):
    """The Outputs of one completion."""

    log_probs: list[float]
    values: list[float]
    score: float | None
    entropy: Sequence[float] = ()
    states: Tensor | None = None
    best: Sequence[dict[int, float]] = ()  # a server's likeliest tokens, with their log-probs


def read_outputs(outputs: Outputs, batch: Batch) -> list[list[Reading]]:
    """For each group, a Reading for each completion."""
    lengths = batch.scored_lengths

    def by_completion(per_token: Tensor | None) -> Iterable[list[float]]:
        if per_token is None:
            return ([] for _ in lengths)
        return (part.tolist() for part in per_token.cpu().split(lengths))

    scores = [None] * len(lengths) if outputs.scores is None else outputs.scores.tolist()
    states: list[Tensor | None] = [None] * len(lengths)
    if outputs.states is not None:  # a view would be pickled with all that it is a view of
        states = [part.clone() for part in outputs.states.cpu().split(lengths)]
    log_probs, values, entropy = map(
        by_completion, (outputs.log_probs, outputs.values, outputs.entropy)
    )
    readings = map(Reading, log_probs, values, scores, entropy, states)
    return [[next(readings) for _ in group.completions] for group in batch.groups]


def regrouped(found: Mapping[int, list[Reading]], groups: Sequence[Group]) -> list[list[Reading]]:
    """From the readings of the groups' parts, by each part's index."""
    readings = (reading for index in range(len(found)) for reading in found[index])
    return [[next(readings) for _ in group.completions] for group in groups]


@torch.no_grad()
def infer(model: Model, groups: Sequence[Group], hardware: Hardware) -> list[list[Reading]]:
    found: dict[int, list[Reading]] = {}
    parts = model.batching.unshared(groups)
    for indices in model.batching.deal(parts, hardware.tokens_per_pass)[0]:
        batch = make_batch([parts[index] for index in indices], hardware.device)
        found.update(zip(indices, read_outputs(model(batch), batch), strict=True))
    return regrouped(found, groups)
