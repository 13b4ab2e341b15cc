"""The steps in which examples are trained. They depend only on the data and the seed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from raytune_llm.data.groups import Example
from raytune_llm.data.mixing import SHUFFLING, Kept, Selection
from raytune_llm.data.tables import example_at

T = TypeVar("T")
_Piece = tuple[Kept, int]  # a row, and which of its examples


class StepRows(NamedTuple):
    examples: list[Example]
    epoch: float  # passes made by the end of this step; under `streaming`, whole passes
    ends_epoch: bool


@dataclass(frozen=True)
class ExampleStream:
    selection: Selection
    rows_per_step: int

    def steps(self, skip: int = 0) -> Iterator[StepRows]:
        """Epoch after epoch. No step spans two of them."""
        steps = chain.from_iterable(map(self._numbered_steps, count()))
        for pieces, epoch, is_last in islice(steps, skip, None):
            yield StepRows(_examples(self.selection.config.data.dataset, pieces), epoch, is_last)

    def evaluation(self, size: int) -> Iterator[list[Example]]:
        config = self.selection.config
        named = partial(_examples, config.evaluation.eval_dataset or config.data.dataset)
        return map(named, _chunks(_pieces(self.selection.evaluated), size))

    def count_steps(self, epochs: float) -> int:
        if not self.selection.config.order.packing:
            return math.ceil(round(epochs * self._count(0), 6))
        # How the rows fill the steps depends on their order, which each epoch has anew.
        shares = (min(epochs - epoch, 1) for epoch in range(math.ceil(epochs)))
        return sum(math.ceil(round(share * self._count(e), 6)) for e, share in enumerate(shares))

    def _count(self, epoch: int) -> int:
        return sum(1 for _ in self._steps(epoch))

    def _numbered_steps(self, epoch: int) -> Iterator[tuple[list[_Piece], float, bool]]:
        total = math.inf if self.selection.config.data.streaming else self._count(epoch)
        steps = pairwise(chain(self._steps(epoch), [[]]))
        for number, (step, following) in enumerate(steps, 1):
            yield step, epoch + (number / total if following else 1), not following

    def _steps(self, epoch: int) -> Iterator[list[_Piece]]:
        config = self.selection.config
        pieces = _pieces(self.selection.train())
        if not config.order.disable_shuffling:
            window = config.order.buffer_size if config.data.streaming else None
            random = np.random.default_rng([config.run.seed, SHUFFLING, epoch])
            pieces = _shuffled(pieces, window, random)
        if config.order.packing:
            return _packed(pieces, self.rows_per_step * config.length.cutoff_len)
        return _chunks(pieces, self.rows_per_step)


def _pieces(rows: Iterable[Kept]) -> Iterator[_Piece]:
    return ((row, piece) for row in rows for piece in range(len(row.sizes)))


def _shuffled(items: Iterator[T], window: int | None, random: np.random.Generator) -> Iterator[T]:
    """A window at a time. A rolling buffer would keep a few rows of every table, and so all."""
    while chunk := list(islice(items, window)):
        yield from (chunk[index] for index in random.permutation(len(chunk)))
        chunk.clear()


def _packed(pieces: Iterator[_Piece], budget: int) -> Iterator[list[_Piece]]:
    step: list[_Piece] = []
    tokens = 0
    for row, piece in pieces:
        if step and tokens + row.sizes[piece] > budget:
            yield step
            step, tokens = [], 0
        step.append((row, piece))
        tokens += row.sizes[piece]
    yield step


def _chunks(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while chunk := list(islice(items, size)):
        yield chunk


def _examples(datasets: Sequence[str], pieces: list[_Piece]) -> list[Example]:
    return [example_at(row.table, row.at, n, datasets[row.identity[0]]) for row, n in pieces]
