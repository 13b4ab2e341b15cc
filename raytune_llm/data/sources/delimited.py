"""CSV and TSV files as spreadsheets and people write them. Every cell is text."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, TextIO

from raytune_llm.data.rows.columns import Columns, listed, plain_name
from raytune_llm.data.rows.values import parse_json
from raytune_llm.data.sources.source import MAX_ROW_CHARACTERS, RawRow, head_of, lines_of, too_large
from raytune_llm.errors import BadRow, UserError

_DELIMITERS = (",", ";", "\t")
_TABLE_SHARE = 0.7  # of the lines; the others may be titles
_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")

csv.field_size_limit(2 * MAX_ROW_CHARACTERS)


class _Header(NamedTuple):
    """A candidate header: one line under one delimiter. The greatest of these is chosen."""

    known: int  # its cells that name a column which can be read; two are enough
    same_width: int  # the records below it that are just as wide
    width: int


def delimited_rows(file: TextIO, name: str, columns: Columns, default: str) -> Iterator[RawRow]:
    lines: Iterator[str] = (line for _, line in lines_of(file, name))
    head = head_of(lines)
    if not any(map(str.strip, head)):
        return
    if headerless := _delimiter_without_header(head, columns.unwritten, default):
        lines, head = chain(head, lines), [headerless.join(columns.unwritten)]
    delimiter, skipped = (headerless, 0) if headerless else _find_header(head, columns, default)
    # If the header has a space after each delimiter, the rows have one too.
    is_spaced = (
        delimiter != "\t"
        and head[skipped].count(delimiter) == head[skipped].count(f"{delimiter} ") > 0
    )
    records = _records(
        chain(head[skipped:], lines), name, skipped - bool(headerless), delimiter, is_spaced
    )
    _, header = next(records, (0, []))
    names = list(map(plain_name, header))
    for column, times in Counter(names).items():
        if times > 1 and columns.knows(column):
            raise UserError(f"{name} has {times} columns named `{column}`. Rename or remove one.")

    for line, cells in records:
        place = f"{name}, line {line}"
        if any(map(str.strip, cells[len(header) :])):
            fault = f"it has {len(cells)} cells and the header has {len(header)}"
            yield RawRow(place, "", f"{fault}; put a text that holds {delimiter!r} in quotes")
        elif list(map(plain_name, cells)) == names:
            yield RawRow(place, "", "it repeats the header")
        else:
            row = {key: cell for key, cell in zip(header, cells, strict=False) if key.strip()}
            yield _with_turns_read(place, row, columns)


def is_table(head: list[str], name: str, columns: Columns) -> bool:
    """Whether a .txt file is a spreadsheet's. Raises UserError if it may be that or prose."""
    delimiter, skipped = _find_header(head, columns, "\t")
    header, *rows = _filled(head[skipped:], delimiter) or [[]]
    known = sum(map(columns.knows, set(map(plain_name, header))))
    same_width = sum(len(cells) == len(header) for cells in rows)
    if delimiter == "\t" and (known > 1 or (known and len(header) > 1 and not skipped)):
        return True
    if known > 1 and 2 * same_width > len(rows):
        return True
    # Indented lines have tabs too, but only before their text.
    rows = _filled(head, "\t")
    widths = Counter(len(cells) for cells in rows if sum(bool(c.strip()) for c in cells) > 1)
    if sum(widths.values()) > 1 and max(widths.values()) >= _TABLE_SHARE * len(rows):
        first = next(cells for cells in rows if len(cells) == widths.most_common(1)[0][0])
        raise UserError(
            f"{name} is a table with tabs, whose first row has {listed(first)}. Give it a header "
            "such as `prompt` and `response`, or name its columns, as in --columns.prompt NAME "
            "--columns.response NAME. To train on its lines as they are, give --columns.text text."
        )
    return False


def _filled(lines: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, cells))]


def _with_turns_read(place: str, row: dict[str, Any], columns: Columns) -> RawRow:
    """A cell that holds turns is JSON, in whichever column it stands."""
    for key, cell in row.items():
        if columns.knows(plain_name(key)) and _TURNS.match(cell) and _SPEAKER.search(cell):
            try:
                row[key] = parse_json(cell, f"`{key}`")
            except BadRow as error:
                return RawRow(place, "", f"{error.detail}; write the turns as JSON")
    return RawRow(place, json.dumps(row, ensure_ascii=False))


def _delimiter_without_header(head: list[str], names: tuple[str, ...], default: str) -> str | None:
    if not names:
        return None
    read = {each: list(csv.reader(head, delimiter=each)) for each in (default, *_DELIMITERS)}
    if any(names[0] in map(plain_name, next(filter(any, rows), [])) for rows in read.values()):
        return None
    return max(read, key=lambda each: sum(len(cells) == len(names) for cells in read[each]))


def _find_header(head: list[str], columns: Columns, default: str) -> tuple[str, int]:
    """The delimiter, and how many lines stand above the header."""
    headers = {}
    for delimiter in dict.fromkeys([default, *_DELIMITERS]):
        reader = csv.reader(head, delimiter=delimiter)
        records = [(cells, reader.line_num) for cells in reader]
        for number, (cells, _) in enumerate(records):
            index = records[number - 1][1] if number else 0
            known = min(sum(map(columns.knows, set(map(plain_name, cells)))), 2)
            same_width = sum(len(below) == len(cells) for below, _ in records[number + 1 :])
            width = sum(bool(cell.strip()) for cell in cells)
            # Where no name is known, the widest line makes the most useful error.
            headers[delimiter, index] = _Header(known, same_width if known else 0, width)
    return max(headers, key=headers.__getitem__)


def _records(
    lines: Iterator[str], name: str, skipped: int, delimiter: str, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not empty, each with the line on which it starts."""
    start, characters = skipped + 1, 0

    def bounded(line: str) -> str:
        """With quotes, one record can span any number of lines."""
        nonlocal characters
        if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {start}")
        return line

    reader = csv.reader(
        map(bounded, lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, characters = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f"Cannot read {name}, line {start}: {error}. A cell that starts with a quote must end "
            'with one, and a quote inside it is written "".'
        ) from None
