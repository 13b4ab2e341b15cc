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

from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.values import structure_of
from raytune_llm.errors import BadRow, UserError

_INSTANCES = re.compile(r'(?:nstances|NSTANCES) *"')
_INLINE = re.compile(r";base64,[\w+/=\\]*", re.ASCII)

MAX_ROW_CHARACTERS = 8_000_000  # apart from its data URIs
MAX_WITH_IMAGES = 200_000_000
_HEAD_LINES = 50


class RawRow(NamedTuple):
    place: str  # the file, and the line or row in it
    text: str
    fault: str | None = None  # why the reader could not make a row of it
    folder: str | None = None  # where the paths of its images start


@dataclass(frozen=True)
class RowReader:
    """What an encoder needs of a `Source`."""

    columns: Columns
    image_hosts: tuple[str, ...] = ()

    def __call__(self, raw: RawRow) -> Row:
        if raw.fault:
            raise BadRow("does not fit the header", raw.fault)
        return Row(raw.text, self.columns, ImageAccess(raw.folder, self.image_hosts))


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
    media_dir: str | None = None  # in place of each file's own folder
    image_hosts: tuple[str, ...] = ()

    @property
    def reader(self) -> RowReader:
        return RowReader(self.columns, self.image_hosts)

    def rows(self) -> Iterator[RawRow]:
        rows = (row for part in self.parts for row in part.rows(self.columns))
        for row in islice(rows, self.limit):
            if is_too_large(row.text):
                raise too_large(row.place)
            yield from self._each_instance(row._replace(folder=self.media_dir or row.folder))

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
            text = json.dumps(cells, ensure_ascii=False)
            yield raw._replace(place=f"{raw.place}, instance {number}", text=text)


def is_too_large(text: str) -> bool:
    """Of a row, or of the start of one."""
    if len(text) <= MAX_ROW_CHARACTERS:
        return False
    inline = sum(found.end() - found.start() for found in _INLINE.finditer(text))
    return len(text) > min(MAX_ROW_CHARACTERS + inline, MAX_WITH_IMAGES)


def too_large(place: str) -> UserError:
    return UserError(
        f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit for a row "
        f"({MAX_WITH_IMAGES:,} with its data URIs). Divide it, or remove it."
    )


def lines_of(file: TextIO, name: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """The file's lines with their numbers. An overlong line fails before it can fill the memory."""
    for number, line in enumerate(iter(partial(read_line, file), ""), first):
        if is_too_large(line):
            raise too_large(f"{name}, line {number}")
        yield number, line


def read_line(file: TextIO) -> str:
    """The next line, or enough of it to show that it is too large for a row."""
    line = more = file.readline(MAX_ROW_CHARACTERS + 1)
    while len(more) > MAX_ROW_CHARACTERS and more[-1] != "\n" and not is_too_large(line):
        line += (more := file.readline(MAX_ROW_CHARACTERS + 1))
    return line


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
