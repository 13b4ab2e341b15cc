"""A batch as a prefix tree: where rows start alike, the common tokens are computed once.

rows    S S S a a x      S S S a a y y      S S S b
tree    [S S S] - [a a] - [x]
             |         ` [y y]
             ` [b]

A row is a prompt with one completion. So the tree shares a group's prompt, a system prompt and a
conversation's earlier turns alike. Each node is a `Span` that sees the nodes above it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.batch import Batch, Span
from raytune_llm.models.hardware import to_device

MIN_NODE_TOKENS = 8  # fewer are computed again, which costs less than another span


class PrefixTree(NamedTuple):
    spans: list[Span]
    kept: Tensor  # [the tree's tokens] the index of each in the batch
    places: Tensor  # [the batch's tokens] the index of each in the tree
    kept_on_host: np.ndarray


class Row(NamedTuple):
    ids: list[int]
    indices: np.ndarray  # of its tokens in the batch
    shared_prompt: int  # the length of a prompt that its group has for several rows, or else 0


def prefix_tree(batch: Batch) -> PrefixTree:
    rows = sorted(rows_of(batch.groups), key=lambda row: row.ids)
    common = [common_length(one.ids, other.ids) for one, other in pairwise(rows)]
    spans: list[Span] = []
    kept, places, size = [], np.empty(len(batch.ids), np.int64), 0

    # Each entry is rows[first:stop], whose first `depth` tokens end with the span `parent`.
    pending: list[tuple[int, int, int, int | None]] = [(0, len(rows), 0, None)]
    while pending:
        first, stop, depth, parent = pending.pop()
        members = rows[first:stop]
        end = min(common[first : stop - 1], default=len(members[0].ids))
        # A prompt has one set of places in the batch, so it is shared however short it is.
        ends_prompt = any(depth < row.shared_prompt <= end for row in members)
        if ends_prompt or end - depth >= (MIN_NODE_TOKENS if len(members) > 1 else 1):
            spans.append(Span(size, end - depth, parent))
            kept.append(members[0].indices[depth:end])
            for row in members:
                places[row.indices[depth:end]] = np.arange(size, size + end - depth)
            size, depth, parent = size + end - depth, end, len(spans) - 1
        if len(members) > 1:
            forks = [at + 1 for at in range(first, stop - 1) if common[at] == end]
            branches = reversed(list(pairwise([first, *forks, stop])))
            pending += [(*branch, depth, parent) for branch in branches]
    device, order = batch.ids.device, np.concatenate(kept)
    return PrefixTree(spans, to_device(order, device), to_device(places, device), order)


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def rows_of(groups: Sequence[Group]) -> list[Row]:
    rows, start = [], 0
    for group in groups:
        prompt = np.arange(start, start := start + len(group.prompt))
        shared = len(prompt) if len(group.completions) > 1 else 0
        for completion in group.completions:
            own = np.arange(start, start := start + len(completion.ids))
            rows.append(Row(group.prompt + completion.ids, np.concatenate([prompt, own]), shared))
    return rows
