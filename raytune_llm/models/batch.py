"""Groups laid end to end, with no padding.

tokens  P P P a a b b b Q Q c c      two groups: P with completions a and b, Q with c
spans   [ 0 ] [1] [ 2 ] [  3  ]      1 and 2 also see span 0; a lone completion joins its prompt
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
    start: int
    length: int
    prompt: int | None = None  # the index of an earlier span that comes before this one's tokens


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    spans: list[Span]
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], as they would be in a row of their own
    ends: Tensor  # [completions] the index of each one's last token
    sources: Tensor  # [scored] the index of the token that predicts each scored token
    targets: Tensor  # [scored]
    weights: Tensor  # [scored]
    scored_lengths: list[int]  # [completions]

    def group_column(self, name: str, default: float | None = None) -> Tensor:
        """[groups], or [groups, n]"""
        values = [group.columns.get(name, default) for group in self.groups]
        return to_device(values, self.ids.device, torch.float64)

    def has(self, column: str) -> bool:
        return column in self.groups[0].completions[0].columns

    def column(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """[scored], or [scored, n]"""
        completions = (each for group in self.groups for each in group.completions)
        parts = [torch.as_tensor(each.columns[name], dtype=dtype) for each in completions]
        return to_device(torch.cat(parts), self.ids.device)


def make_batch(groups: Sequence[Group], device: torch.device) -> Batch:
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
    )
