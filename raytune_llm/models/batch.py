"""Groups laid end to end, with no padding.

tokens  P P P a a b b b Q Q c c      two groups: P with completions a and b, Q with c
spans   [ 0 ] [1] [ 2 ] [  3  ]      1 and 2 also see span 0; a lone completion joins its prompt
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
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

    @property
    def scored_counts(self) -> Tensor:
        """[completions] `scored_lengths`, on the device."""
        return to_device(self.scored_lengths, self.ids.device)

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


Pass = list[int]


@dataclass(frozen=True)
class MicroBatcher:
    """What groups cost in a model's batch layout, in the tokens that it computes."""

    is_padded: bool
    rotates_alike: Callable[[Iterable[int]], bool]  # whether rows of these lengths share a RoPE

    def shares_prompt(self, group: Group) -> bool:
        lengths = (len(group.prompt) + len(each.ids) for each in group.completions)
        return not self.is_padded and self.rotates_alike(lengths)

    def split_unshared(self, groups: Sequence[Group]) -> list[Group]:
        """Where a prompt cannot be computed once, each of its completions becomes a group."""
        return [
            part
            for group in groups
            for part in ([group] if self.shares_prompt(group) else _in_parts(group, 1))
        ]

    def cost(self, groups: Sequence[Group]) -> int:
        """Of one micro-batch."""
        parts = self.split_unshared(groups)
        if self.is_padded:
            return len(parts) * max(part.length for part in parts)
        return sum(part.size for part in parts)

    def split(self, group: Group, budget: int) -> list[Group]:
        """Groups within the budget, for a loss that does not couple the completions."""
        if self.shares_prompt(group):
            return group.split_completions(budget)
        return _in_parts(group, max(budget // group.length, 1))

    def assign(self, groups: Sequence[Group], budget: int, workers: int = 1) -> list[list[Pass]]:
        widths = [group.length for group in groups] if self.is_padded else None
        return deal([self.cost([group]) for group in groups], budget, workers, widths)


def deal(
    sizes: Sequence[int], budget: int, workers: int, widths: Sequence[int] | None = None
) -> list[list[Pass]]:
    """Each worker's passes, with about as many tokens on each.

    With `widths`, a group is rows of that length, which are padded to the widest in their pass.
    ZeRO-2 and ZeRO-3 communicate in every pass, so the shorter lists end in empty passes.
    """
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in _largest_first(sizes, range(len(sizes))):
        worker = loads.index(min(loads))
        shares[worker].append(index)
        loads[worker] += sizes[index]
    dealt = [_fill_passes(share, sizes, widths, budget) for share in shares]
    most = max(map(len, dealt))
    return [passes + [[] for _ in range(most - len(passes))] for passes in dealt]


def _fill_passes(
    indices: list[int], sizes: Sequence[int], widths: Sequence[int] | None, budget: int
) -> list[Pass]:
    """First fit, largest or widest first. A group larger than the budget has a pass to itself."""

    def cost(index: int, first: int) -> int:
        return sizes[index] // widths[index] * widths[first] if widths else sizes[index]

    passes: list[Pass] = []
    room: list[int] = []
    for index in _largest_first(widths or sizes, indices):
        fitting = (n for n, left in enumerate(room) if left >= cost(index, passes[n][0]))
        if (slot := next(fitting, len(room))) == len(room):
            passes.append([])
            room.append(budget)
        passes[slot].append(index)
        room[slot] -= cost(index, passes[slot][0])
    return passes


def _largest_first(sizes: Sequence[int], indices: Iterable[int]) -> list[int]:
    return sorted(indices, key=lambda index: -sizes[index])


def _in_parts(group: Group, completions: int) -> list[Group]:
    starts = range(0, len(group.completions), completions)
    return [replace(group, completions=group.completions[n : n + completions]) for n in starts]


_LEAST_SAVING = 0.03  # below that, gathering the keys costs as much


class Shortened(NamedTuple):
    spans: list[Span]
    kept: Tensor  # [fewer tokens] their indices in the batch
    places: Tensor  # [tokens] where each of the batch's is among those


def shorten(batch: Batch) -> Shortened | None:
    firsts = list(map(_first_span, batch.groups))
    columns = zip(*(first[:-1] for first in firsts), strict=False)  # each span keeps a token
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    if shared * (len(firsts) - 1) < _LEAST_SAVING * len(batch.ids):
        return None
    spans, kept, places = [Span(0, shared)], list(range(shared)), []
    for span in batch.spans:
        skipped, prompt = (shared, 0) if span.prompt is None else (0, span.prompt + 1)
        spans.append(Span(len(kept), span.length - skipped, prompt))
        places += [*range(skipped), *range(len(kept), len(kept) + spans[-1].length)]
        kept += range(span.start + skipped, span.start + span.length)
    device = batch.ids.device
    return Shortened(spans, to_device(kept, device), to_device(places, device))


def _first_span(group: Group) -> list[int]:
    return group.prompt + (group.completions[0].ids if len(group.completions) == 1 else [])
