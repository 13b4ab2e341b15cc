"""JSON files: an array of rows, or one row after another. Neither is held in memory whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from typing import TextIO

from raytune_llm.data.rows.columns import Columns, plain_name
from raytune_llm.data.rows.values import MAX_NESTING
from raytune_llm.data.sources.source import RawRow, is_too_large, lines_of, read_line, too_large
from raytune_llm.errors import UserError

_CHUNK = 2**20
_GAP = re.compile(r"[\s,]*")
# It only finds where a row ends, so numbers need no converting.
_SCANNER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


def json_rows(file: TextIO, name: str) -> Iterator[RawRow]:
    """People put JSON lines in .json files and arrays in .jsonl, so the content decides."""
    number = 1
    while (line := read_line(file)).isspace():
        number += 1
    start = line.strip()
    if start.startswith("[") or (start.startswith("{") and start.endswith(("{", "[", ","))):
        yield from _Document(file, name, line, number).rows()
        return
    for at, text in chain([(number, line)], lines_of(file, name, number + 1)):
        if text.strip():
            yield RawRow(f"{name}, line {at}", text)


def holds_rows(head: list[str], columns: Columns) -> bool:
    """Whether a .txt file starts with a JSON row that can be read."""
    start = "".join(head).lstrip().removeprefix("[").lstrip()
    with suppress(ValueError, RecursionError):
        row, _ = _SCANNER.raw_decode(start)
        return isinstance(row, dict) and any(columns.knows(plain_name(key)) for key in row)
    return False


class _Document:
    """Rows that may span lines, found in a window that moves through the file."""

    def __init__(self, file: TextIO, name: str, text: str, line: int) -> None:
        self._file = file
        self._name = name
        self._text = text
        self._at = 0
        self._line = line  # of the window's start

    def rows(self) -> Iterator[RawRow]:
        is_array = self._peek() == "["
        self._at += is_array
        for number in count(1):
            if self._peek() == ("]" if is_array else ""):
                break
            place = f"{self._name}, row {number}"
            yield RawRow(place, self._take(place))
        self._at += is_array
        if self._peek():
            raise self._invalid("Text follows the array", self._at)

    def _peek(self) -> str:
        """The first character of the next row, or nothing at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            self._at = gap.end()
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _take(self, place: str) -> str:
        while True:
            try:
                _, end = _SCANNER.raw_decode(self._text, self._at)
            except RecursionError:
                raise UserError(f"{place} is nested more than {MAX_NESTING} deep.") from None
            except json.JSONDecodeError as error:
                self._widen(error, place)
                continue
            text, self._at = self._text[self._at : end], end
            return text

    def _widen(self, error: json.JSONDecodeError, place: str) -> None:
        """Read on if the window has cut the row short. Any other error is the file's."""
        is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
        if is_cut and is_too_large(self._text[self._at :]):
            raise too_large(place)
        if not (is_cut and self._read_on()):
            raise self._invalid(error.msg.removesuffix(" at"), error.pos)

    def _read_on(self) -> bool:
        if more := self._file.read(max(_CHUNK, (len(self._text) - self._at) // 2)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, position: int) -> UserError:
        line = self._line + self._text.count("\n", 0, position)
        return UserError(
            f"{self._name} is not valid JSON: {cause} at line {line}. Give one whole array of "
            "rows, or one row per line."
        )
