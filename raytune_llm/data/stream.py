"""Which rows make each training step, and in what order. Only the data and the seed decide that.

`DatasetMix` fixes the rows of an epoch, and `ExampleStream` orders them:

  1. sample `num_samples` rows of each dataset
  2. concatenate or interleave the datasets
  3. hold out `val_size` rows for evaluation, with every duplicate of them
  4. shuffle, anew in each epoch
  5. divide into steps: a number of examples, or under `packing` a number of tokens

The driver does 1 to 3, and gives the workers an `ExampleIndex`. Each of them does 4 and 5 alike,
and takes its share of a step afterwards. Under `streaming`, rank 0 does all five as it reads.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, islice, pairwise
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from raytune_llm.config.data import MixStrategy
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.counts import Tables
from raytune_llm.data.groups import Example
from raytune_llm.data.index import (
    ExampleIndex,
    ExampleRef,
    RowRef,
    TableLookup,
    entries_of,
    examples_of,
)
from raytune_llm.data.sources.blank import NO_DATASET
from raytune_llm.data.tables import example_at
from raytune_llm.errors import UserError

T = TypeVar("T")

# Each use of the seed has its own random stream.
_SAMPLING, _MIXING, _HOLDING_OUT, _SHUFFLING = range(4)

# How `val_size` tells duplicate rows. A run that began in format 1 keeps going by position, since
# another split would evaluate it on rows that it has trained on.
HeldOutBy = Literal["tokens", "position"]

Rows = Callable[[], Iterable[RowRef]]


@dataclass(frozen=True)
class DatasetMix:
    """The training and evaluation rows of a run, before shuffling."""

    config: TrainConfig
    tables: Mapping[str, Sequence[Tables]]  # by split, for each dataset
    draws: Sequence[int | None]  # `num_samples` of each training dataset
    held_out_by: HeldOutBy = "tokens"

    def train(self) -> Iterator[RowRef]:
        """One epoch's training rows, in the same order on every call."""
        held = set(map(self._key, self.held_out))
        return (row for row in self._rows() if self._key(row) not in held)

    def index(self) -> ExampleIndex | None:
        """The same rows, for workers that never mix them. A stream has no index."""
        if self.config.data.streaming:
            return None
        return ExampleIndex(entries_of(self.train()), entries_of(self.evaluated))

    def count_held_copies(self) -> int:
        """The number of rows left out of training because they duplicate a held-out row."""
        held = set(map(self._key, self.held_out))
        return len({row.identity for row in self._rows() if self._key(row) in held}) - len(held)

    @cached_property
    def evaluated(self) -> list[RowRef]:
        """The held-out rows, or else those of `eval_dataset`."""
        sources = enumerate(self.tables.get("eval", ()))
        return self.held_out or [
            row for number, each in sources for row in _usable_rows(number, each)
        ]

    @cached_property
    def held_out(self) -> list[RowRef]:
        """The `val_size` rows. They are distinct, even if the files or the mixing repeat rows."""
        if not (size := self.config.evaluation.val_size):
            return []
        if self.config.data.streaming:
            rows = list(islice(self._distinct(self._mixed()), int(size) + 1))
            return rows[: _held_out_count(size, len(rows))]
        rows = list(self._distinct(self._all))
        count = _held_out_count(size, len(rows))
        return [rows[i] for i in sorted(self._random(_HOLDING_OUT).choice(len(rows), count, False))]

    @cached_property
    def _all(self) -> list[RowRef]:
        return list(self._mixed())

    def _rows(self) -> Iterable[RowRef]:
        return self._mixed() if self.config.data.streaming else self._all

    def _key(self, row: RowRef) -> Hashable:
        return row.fingerprint if self.held_out_by == "tokens" else row.identity

    def _distinct(self, rows: Iterable[RowRef]) -> Iterator[RowRef]:
        seen = set()
        for row in rows:
            if (key := self._key(row)) not in seen:
                seen.add(key)
                yield row

    def _mixed(self) -> Iterator[RowRef]:
        sources = [self._source(*each) for each in enumerate(self.tables["train"])]
        order = self.config.order
        if order.mix_strategy == "concat" or not sources:  # a run that only evaluates has none
            return chain.from_iterable(source() for source in sources)
        weights = np.array(order.interleave_probs)
        return _interleaved(sources, order.mix_strategy, weights, self._random(_MIXING))

    def _source(self, number: int, tables: Tables) -> Rows:
        """One dataset's rows, sampled to `num_samples`: whole repeats, and a random remainder."""
        if self.config.data.streaming:
            return partial(_usable_rows, number, tables)
        rows = list(_usable_rows(number, tables))
        if draw := self.draws[number]:
            rounds, rest = divmod(draw, len(rows))
            chosen = sorted(self._random(_SAMPLING, number).choice(len(rows), rest, False))
            rows = rows * rounds + [rows[index] for index in chosen]
        return lambda: rows

    def _random(self, *use: int) -> np.random.Generator:
        return np.random.default_rng([self.config.run.seed, *use])


def _usable_rows(number: int, tables: Tables) -> Iterator[RowRef]:
    start = 0
    for table in tables():
        rows = zip(table["sizes"].to_pylist(), table["fingerprint"].to_pylist(), strict=True)
        for at, (sizes, fingerprint) in enumerate(rows):
            if sizes:
                yield RowRef((number, start + at), table, at, sizes, fingerprint)
        start += len(table)


def _held_out_count(size: float, rows: int) -> int:
    count = math.ceil(round(size * rows, 6)) if size < 1 else int(size)
    if count >= rows:
        raise UserError(
            f"`val_size` takes {count} of the {rows} distinct usable rows. Leave some to train."
        )
    return count


class _Cursor:
    """Cycles through a dataset. It reads one row ahead, to know when it has given the last."""

    def __init__(self, rows: Rows) -> None:
        self._open = rows
        self._rows = iter(rows())
        self._next = next(self._rows, None)
        self.has_ended = False

    def take(self) -> RowRef:
        if self._next is None:
            self._rows = iter(self._open())
        row = self._next or next(self._rows)
        self._next = next(self._rows, None)
        self.has_ended |= self._next is None
        return row


def _interleaved(
    sources: list[Rows], strategy: MixStrategy, weights: np.ndarray, random: np.random.Generator
) -> Iterator[RowRef]:
    """Takes rows round robin, or at random by `weights`, until `strategy` says to stop.

    `interleave_under` stops when any dataset ends, and the others when all have. Only
    `interleave_over` repeats a dataset that has ended.
    """
    cursors = list(map(_Cursor, sources))
    is_over = any if strategy == "interleave_under" else all
    repeats = strategy == "interleave_over"
    while not is_over(cursor.has_ended for cursor in cursors):
        turns = [number for number, each in enumerate(cursors) if repeats or not each.has_ended]
        if len(weights):
            turns = [random.choice(turns, p=weights[turns] / weights[turns].sum())]
        yield from (cursors[number].take() for number in turns)


class StepRows(NamedTuple):
    """The examples of one step, over all workers."""

    examples: list[Example]
    epoch: float  # epochs done by the end of this step; under `streaming`, only whole ones
    ends_epoch: bool


@dataclass(frozen=True)
class ExampleStream:
    """Shuffles the mix and divides it into steps. It reads nothing until a step is asked for."""

    mix: DatasetMix
    rows_per_step: int
    index: ExampleIndex | None  # of the mix; None under `streaming`, which reads it as it goes

    @property
    def is_streamed(self) -> bool:
        return self.index is None

    def steps(self, skip: int = 0) -> Iterator[StepRows]:
        """The steps, epoch after epoch without end, from step `skip`. No step spans two epochs."""
        steps = chain.from_iterable(map(self._numbered_steps, count()))
        names = self.mix.config.data.dataset or (NO_DATASET,)
        for refs, epoch, is_last in islice(steps, skip, None):
            yield StepRows(_examples(names, refs), epoch, is_last)

    def evaluation(self, size: int) -> Iterator[list[Example]]:
        """The evaluation examples, unshuffled, in batches of `size`."""
        settings = self.mix.config.evaluation
        if self.index is None:
            refs = examples_of(self.mix.evaluated)
        else:
            lookup = self._train_lookup if settings.val_size else self._eval_lookup
            refs = lookup.examples(self.index.evaluated)
        for chunk in _chunks(refs, size):
            yield _examples(settings.eval_dataset or self.mix.config.data.dataset, chunk)

    def count_steps(self, epochs: float) -> int:
        if not self.mix.config.order.packing:
            return math.ceil(round(epochs * self._count(0), 6))
        # How the rows fill the steps depends on their order, which differs in each epoch.
        shares = (min(epochs - epoch, 1) for epoch in range(math.ceil(epochs)))
        return sum(math.ceil(round(share * self._count(e), 6)) for e, share in enumerate(shares))

    @cached_property
    def _train_lookup(self) -> TableLookup:
        return TableLookup(self.mix.tables["train"])

    @cached_property
    def _eval_lookup(self) -> TableLookup:
        return TableLookup(self.mix.tables.get("eval", ()))

    def _count(self, epoch: int) -> int:
        if self.index is None or self.mix.config.order.packing:
            return sum(1 for _ in self._steps(epoch))
        return math.ceil(len(self.index.train) / self.rows_per_step)

    def _numbered_steps(self, epoch: int) -> Iterator[tuple[list[ExampleRef], float, bool]]:
        total = math.inf if self.is_streamed else self._count(epoch)
        steps = pairwise(chain(self._steps(epoch), [[]]))
        for number, (step, following) in enumerate(steps, 1):
            yield step, epoch + (number / total if following else 1), not following

    def _steps(self, epoch: int) -> Iterator[list[ExampleRef]]:
        config, refs = self.mix.config, self._ordered(epoch)
        if config.order.packing:
            return _packed(refs, self.rows_per_step * config.length.cutoff_len)
        return _chunks(refs, self.rows_per_step)

    def _ordered(self, epoch: int) -> Iterator[ExampleRef]:
        config, shuffles = self.mix.config, not self.mix.config.order.disable_shuffling
        random = np.random.default_rng([config.run.seed, _SHUFFLING, epoch])
        if self.index is None:
            refs = examples_of(self.mix.train())
            return _shuffled(refs, config.order.buffer_size, random) if shuffles else refs
        order = random.permutation(len(self.index.train)) if shuffles else None
        return self._train_lookup.examples(self.index.train, order)


def _shuffled(items: Iterator[T], window: int, random: np.random.Generator) -> Iterator[T]:
    """Shuffles `window` items at a time.

    A rolling buffer would hold a few rows of every table, and so keep all the tables in memory.
    """
    while chunk := list(islice(items, window)):
        yield from (chunk[index] for index in random.permutation(len(chunk)))
        chunk.clear()


def _packed(refs: Iterator[ExampleRef], budget: int) -> Iterator[list[ExampleRef]]:
    """Fills each step with whole examples, in order, up to `budget` tokens."""
    step: list[ExampleRef] = []
    tokens = 0
    for ref in refs:
        if step and tokens + ref.size > budget:
            yield step
            step, tokens = [], 0
        step.append(ref)
        tokens += ref.size
    yield step


def _chunks(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while chunk := list(islice(items, size)):
        yield chunk


def _examples(datasets: Sequence[str], refs: list[ExampleRef]) -> list[Example]:
    return [example_at(ref.table, ref.at, ref.piece, datasets[ref.dataset]) for ref in refs]
