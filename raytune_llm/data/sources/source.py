"""A dataset, and the form in which every reader gives its rows.

A row stays JSON text until it is encoded. Fields may then differ in type from row to row, which
a table with one schema would refuse or fill with nulls.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

from raytune_llm.data.problems import MAX_ROW_CHARACTERS
from raytune_llm.data.rows.columns import Columns
from raytune_llm.errors import UserError


class RawRow(NamedTuple):
    place: str  # the file, and the line or row in it
    text: str
    fault: str | None = None  # why the reader could not make a row of it


class Part(Protocol):
    """A file, or a split of a hub dataset."""

    def rows(self, columns: Columns) -> Iterator[RawRow]: ...


@dataclass(frozen=True)
class Source:
    name: str
    parts: tuple[Part, ...]
    columns: Columns
    limit: int | None = None  # read only the first rows
    draw: int | None = None  # train on a random draw of this many

    def rows(self) -> Iterator[RawRow]:
        rows = (row for part in self.parts for row in part.rows(self.columns))
        for row in islice(rows, self.limit):
            if len(row.text) > MAX_ROW_CHARACTERS:
                raise too_large(row.place)
            yield row


def too_large(place: str) -> UserError:
    return UserError(
        f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit for a row. "
        "Divide it, or remove it."
    )
