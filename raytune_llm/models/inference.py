"""Forward passes without gradient, and their outputs as plain numbers for each completion."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.adapters import Network
from raytune_llm.models.batch import Batch, make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.model import LanguageModel, Model, Outputs


class CompletionOutputs(NamedTuple):
    """The `Outputs` of one completion, on the CPU. The lists have an item for each scored token."""

    log_probs: list[float]
    values: list[float]
    score: float | None
    entropy: Sequence[float] = ()
    states: Tensor | None = None
    top_log_probs: Sequence[dict[int, float]] = ()  # by token id, from a server


def split_outputs(outputs: Outputs, batch: Batch) -> list[list[CompletionOutputs]]:
    """A micro-batch's outputs, by group and then by completion."""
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
    each_output = map(CompletionOutputs, log_probs, values, scores, entropy, states)
    return [[next(each_output) for _ in group.completions] for group in batch.groups]


def regroup(
    found: Mapping[int, list[CompletionOutputs]], groups: Sequence[Group]
) -> list[list[CompletionOutputs]]:
    """Undo `split_unshared`: `found` holds the outputs of the groups' parts, by part index."""
    each_output = (output for index in range(len(found)) for output in found[index])
    return [[next(each_output) for _ in group.completions] for group in groups]


@torch.no_grad()
def infer(
    model: Model, groups: Sequence[Group], hardware: Hardware
) -> list[list[CompletionOutputs]]:
    """Run groups through a model that has no engine, a micro-batch at a time."""
    found: dict[int, list[CompletionOutputs]] = {}
    parts = model.micro_batcher.split_unshared(groups)
    for indices in model.micro_batcher.assign(parts, hardware.micro_batch_tokens)[0]:
        batch = make_batch([parts[index] for index in indices], hardware.device)
        found.update(zip(indices, split_outputs(model(batch), batch), strict=True))
    return regroup(found, groups)


class Reference(Protocol):
    """The frozen model that a policy is compared with, in this process or behind a deployment."""

    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        """The log-probs of each group's completions."""


class LocalReference:
    def __init__(
        self, network: Network, hardware: Hardware, temperature: float, states: bool = False
    ) -> None:
        self._model = LanguageModel(network, temperature=temperature, states=states)
        self._hardware = hardware

    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        return infer(self._model, groups, self._hardware)
