"""The order in which examples are trained. It depends only on the data and the seed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import pyarrow as pa

from raytune_llm.data.groups import Example
from raytune_llm.data.tables import example_at, usable

Tables = Callable[[], Iterable[pa.Table]]
_Place = tuple[pa.Table, int]


@dataclass(frozen=True)
class ExampleStream:
    tables: Tables  # gives the encoded tables in file order, each time it is called
    # Chooses among the usable rows by their position, to split one source in two.
    includes: Callable[[int], bool] = lambda position: True

    def steps(self, size: int, seed: int | None, skip: int = 0) -> Iterator[list[Example]]:
        """Epoch after epoch, in file order if there is no seed. No step spans two epochs."""
        steps = (step for epoch in count() for step in _chunks(self._epoch(seed, epoch), size))
        return map(_examples, islice(steps, skip, None))

    def once(self, size: int) -> Iterator[list[Example]]:
        return map(_examples, _chunks(self._places(), size))

    def _epoch(self, seed: int | None, epoch: int) -> Iterator[_Place]:
        if seed is None:
            return self._places()
        places = list(self._places())
        return (places[i] for i in np.random.default_rng([seed, epoch]).permutation(len(places)))

    def _places(self) -> Iterator[_Place]:
        tables = map(usable, self.tables())
        places = ((table, index) for table in tables for index in range(len(table)))
        return (place for position, place in enumerate(places) if self.includes(position))


def _chunks(places: Iterator[_Place], size: int) -> Iterator[list[_Place]]:
    while chunk := list(islice(places, size)):
        yield chunk


def _examples(places: list[_Place]) -> list[Example]:
    return [example_at(table, index) for table, index in places]
