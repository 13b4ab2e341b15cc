"""A dataset, the form in which every reader gives its rows, and the limit on a row's size.

A row stays JSON text until it is encoded. Fields may then differ in type from row to row, which a
table with one schema would refuse or fill with nulls.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, TextIO

from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.values import structure_of
from raytune_llm.errors import BadRow, UserError

_INSTANCES = re.compile(r'(?:nstances|NSTANCES) *"')


MAX_ROW_CHARACTERS = 8_000_000


_HEAD_LINES = 50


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
            yield from self._each_instance(row)

    def _each_instance(self, raw: RawRow) -> Iterator[RawRow]:
        """Splits a Self-Instruct row, which holds several examples of one task."""
        instances = None
        if _INSTANCES.search(raw.text) or self.columns.is_named("instances"):
            with suppress(BadRow):
                row = Row(raw.text, self.columns)
                if row.peek("response") is None:
                    instances = structure_of(row.peek("instances"), "instances")
        if not (isinstance(instances, list) and len(instances) > 1):
            yield raw
            return
        for number, instance in enumerate(instances, 1):
            cells = row.cells | {row.column("instances"): [instance]}
            yield RawRow(f"{raw.place}, instance {number}", json.dumps(cells, ensure_ascii=False))


def too_large(place: str) -> UserError:
    return UserError(
        f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit for a row. "
        "Divide it, or remove it."
    )


def lines_of(file: TextIO, name: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """The file's lines with their numbers. An overlong line fails before it can fill the memory."""
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), first):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield number, line


def head_of(lines: Iterator[str]) -> list[str]:
    """The first lines, enough to detect a file's layout."""
    head, characters = [], 0
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
            break
    return head


def text_rows(file: TextIO, name: str) -> Iterator[RawRow]:
    for number, line in lines_of(file, name):
        if line.strip():
            text = json.dumps({"text": line.removesuffix("\n")}, ensure_ascii=False)
            yield RawRow(f"{name}, line {number}", text)
