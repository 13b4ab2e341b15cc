"""Reading a text file by lines, none of which may fill the memory."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TextIO

from raytune_llm.data.problems import MAX_ROW_CHARACTERS
from raytune_llm.data.sources.source import RawRow, too_large

_HEAD_LINES = 50


def lines_of(file: TextIO, name: str, first: int = 1) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), first):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield number, line


def head_of(lines: Iterator[str]) -> list[str]:
    """Enough lines to tell a file's layout by."""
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
