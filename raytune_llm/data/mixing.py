"""Which rows are trained and which are evaluated: draw from each dataset, mix, then hold out."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from raytune_llm.config.data import MixStrategy
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.counts import Tables
from raytune_llm.errors import UserError

# Each use of the seed has its own stream of numbers.
_DRAWING, _MIXING, _HOLDING_OUT, SHUFFLING = range(4)

# What makes two rows the same for `val_size`. Runs that began in format 1 go by position, and
# keep to it: another split would evaluate them on rows that they have trained on.
HeldOutBy = Literal["tokens", "position"]


class Kept(NamedTuple):
    """A usable row. Its tokens stay in the table until a step needs them."""

    identity: tuple[int, int]  # its dataset, and its place in that
    table: pa.Table
    at: int
    sizes: list[int]
    fingerprint: int


Rows = Callable[[], Iterable[Kept]]


@dataclass(frozen=True)
class Selection:
    config: TrainConfig
    tables: Mapping[str, Sequence[Tables]]  # by split, for each dataset
    draws: Sequence[int | None]  # for each training dataset
    held_out_by: HeldOutBy = "tokens"

    def train(self) -> Iterator[Kept]:
        """The same rows in the same order, each time."""
        held = set(map(self._key, self.held_out))
        return (row for row in self._rows() if self._key(row) not in held)

    def count_held_copies(self) -> int:
        """The rows that are left out because another, with the same tokens, is evaluated."""
        held = set(map(self._key, self.held_out))
        return len({row.identity for row in self._rows() if self._key(row) in held}) - len(held)

    @cached_property
    def evaluated(self) -> list[Kept]:
        sources = enumerate(self.tables.get("eval", ()))
        return self.held_out or [row for number, each in sources for row in _kept(number, each)]

    @cached_property
    def held_out(self) -> list[Kept]:
        """One of each set of equal rows, whether the files or the mixing repeat it."""
        if not (size := self.config.evaluation.val_size):
            return []
        if self.config.data.streaming:
            rows = list(islice(self._distinct(self._mixed()), int(size) + 1))
            return rows[: _count_to_hold(size, len(rows))]
        rows = list(self._distinct(self._all))
        count = _count_to_hold(size, len(rows))
        return [rows[i] for i in sorted(self._random(_HOLDING_OUT).choice(len(rows), count, False))]

    @cached_property
    def _all(self) -> list[Kept]:
        return list(self._mixed())

    def _rows(self) -> Iterable[Kept]:
        return self._mixed() if self.config.data.streaming else self._all

    def _key(self, row: Kept) -> Hashable:
        return row.fingerprint if self.held_out_by == "tokens" else row.identity

    def _distinct(self, rows: Iterable[Kept]) -> Iterator[Kept]:
        seen = set()
        for row in rows:
            if (key := self._key(row)) not in seen:
                seen.add(key)
                yield row

    def _mixed(self) -> Iterator[Kept]:
        sources = [self._source(*each) for each in enumerate(self.tables["train"])]
        order = self.config.order
        if order.mix_strategy == "concat" or not sources:  # a run that only evaluates has none
            return chain.from_iterable(source() for source in sources)
        weights = np.array(order.interleave_probs)
        return _interleaved(sources, order.mix_strategy, weights, self._random(_MIXING))

    def _source(self, number: int, tables: Tables) -> Rows:
        if self.config.data.streaming:
            return partial(_kept, number, tables)
        rows = list(_kept(number, tables))
        if draw := self.draws[number]:
            rounds, rest = divmod(draw, len(rows))
            chosen = sorted(self._random(_DRAWING, number).choice(len(rows), rest, False))
            rows = rows * rounds + [rows[index] for index in chosen]
        return lambda: rows

    def _random(self, *use: int) -> np.random.Generator:
        return np.random.default_rng([self.config.run.seed, *use])


def _kept(number: int, tables: Tables) -> Iterator[Kept]:
    start = 0
    for table in tables():
        rows = zip(table["sizes"].to_pylist(), table["fingerprint"].to_pylist(), strict=True)
        for at, (sizes, fingerprint) in enumerate(rows):
            if sizes:
                yield Kept((number, start + at), table, at, sizes, fingerprint)
        start += len(table)


def _count_to_hold(size: float, rows: int) -> int:
    count = math.ceil(round(size * rows, 6)) if size < 1 else int(size)
    if count >= rows:
        raise UserError(
            f"`val_size` takes {count} of the {rows} distinct usable rows. Leave some to train."
        )
    return count


class _Cursor:
    """Reads one row ahead, to know when a dataset has given its last."""

    def __init__(self, rows: Rows) -> None:
        self._open = rows
        self._rows = iter(rows())
        self._next = next(self._rows, None)
        self.has_ended = False

    def take(self) -> Kept:
        if self._next is None:
            self._rows = iter(self._open())
        row = self._next or next(self._rows)
        self._next = next(self._rows, None)
        self.has_ended |= self._next is None
        return row


def _interleaved(
    sources: list[Rows], strategy: MixStrategy, weights: np.ndarray, random: np.random.Generator
) -> Iterator[Kept]:
    cursors = list(map(_Cursor, sources))
    is_over = any if strategy == "interleave_under" else all
    repeats = strategy == "interleave_over"
    while not is_over(cursor.has_ended for cursor in cursors):
        turns = [number for number, each in enumerate(cursors) if repeats or not each.has_ended]
        if len(weights):
            turns = [random.choice(turns, p=weights[turns] / weights[turns].sum())]
        yield from (cursors[number].take() for number in turns)
