"""A micro-batch on the device, as the losses see it.

Its groups lie end to end with no padding, and each prompt is there once.

tokens  P P P a a b b b Q Q c c      two groups: P with completions a and b, Q with c
spans   [ 0 ] [1] [ 2 ] [  3  ]      1 and 2 also see span 0; a lone completion joins its prompt

`decoder.py` runs it as a prefix tree, or as it lies here, or as padded rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.hardware import to_device


class Span(NamedTuple):
    """A run of tokens that attends to itself causally, and to all of its prompt."""

    start: int
    length: int
    prompt: int | None = None  # the index of an earlier span that comes before this one's tokens


@dataclass(frozen=True)
class Batch:
    """One micro-batch on the device. A token is *scored* if its loss weight is not zero."""

    groups: Sequence[Group]
    spans: list[Span]
    ids: Tensor  # [tokens] negative for an image's
    positions: Tensor  # [tokens] position ids, as if each completion were alone with its prompt
    ends: Tensor  # [completions] the index of each one's last token
    sources: Tensor  # [scored] the index of the token that predicts each scored token
    targets: Tensor  # [scored] token ids
    weights: Tensor  # [scored] loss weights
    scored_lengths: list[int]  # [completions] the number of scored tokens in each
    tower_passes: int = 0  # the most images that any worker has in its micro-batch

    @property
    def scored_counts(self) -> Tensor:
        """[completions] `scored_lengths`, on the device."""
        return self.on_device(self.scored_lengths)

    def on_device(self, values: Sequence[float]) -> Tensor:
        return to_device(values, self.ids.device)

    def group_column(self, name: str, default: float | None = None) -> Tensor:
        """A per-group column, as [groups] or [groups, n]."""
        values = [group.columns.get(name, default) for group in self.groups]
        return to_device(values, self.ids.device, torch.float64)

    def has(self, column: str) -> bool:
        """Whether the completions have this per-token column."""
        return column in self.groups[0].completions[0].columns

    def column(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """A per-token column such as the advantages, as [scored] or [scored, n]."""
        completions = (each for group in self.groups for each in group.completions)
        parts = [torch.as_tensor(each.columns[name], dtype=dtype) for each in completions]
        return to_device(torch.cat(parts), self.ids.device)


def make_batch(groups: Sequence[Group], device: torch.device, tower_passes: int = 0) -> Batch:
    spans: list[Span] = []
    ids: list[int] = []
    positions: list[int] = []
    ends, sources, targets, weights, scored_lengths = [], [], [], [], []

    for group in groups:
        shares_prompt, prompt_span = len(group.completions) > 1, len(spans)
        spans.append(Span(len(ids), len(group.prompt) if shares_prompt else group.size))
        ids += group.prompt
        positions += range(len(group.prompt))
        last_of_prompt = len(ids) - 1

        for completion in group.completions:
            start, length = len(ids), len(completion.ids)
            if shares_prompt:
                spans.append(Span(start, length, prompt_span))
            ids += completion.ids
            positions += range(len(group.prompt), len(group.prompt) + length)
            ends.append(len(ids) - 1)

            scored = [index for index, weight in enumerate(completion.weights) if weight]
            sources += [start + index - 1 if index else last_of_prompt for index in scored]
            targets += [completion.ids[index] for index in scored]
            weights += [completion.weights[index] for index in scored]
            scored_lengths.append(len(scored))

    integers = partial(to_device, dtype=torch.long, device=device)
    return Batch(
        groups=groups,
        spans=spans,
        ids=integers(ids),
        positions=integers(positions),
        ends=integers(ends),
        sources=integers(sources),
        targets=integers(targets),
        weights=to_device(weights, device, torch.float32),
        scored_lengths=scored_lengths,
        tower_passes=tower_passes,
    )
