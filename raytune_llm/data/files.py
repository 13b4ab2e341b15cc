"""Reading rows from files.

A row stays JSON text until it is encoded. Fields may then differ in type from row to row, which
a table with one schema would refuse or fill with nulls.
"""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from raytune_llm.errors import UserError


class RawRow(NamedTuple):
    place: str  # the file, and the line or row in it
    text: str


def read_rows(name: str, limit: int | None = None) -> Iterator[RawRow]:
    path = Path(name)
    if path.suffix.lower() not in (".json", ".jsonl"):
        raise UserError(f"Cannot read {path}. Give a .json or .jsonl file.")
    try:
        yield from islice(_json_rows(path), limit)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _json_rows(path: Path) -> Iterator[RawRow]:
    """People put JSON lines in .json files and arrays in .jsonl, so the content decides."""
    with path.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = next(lines, None)
        if first is None:
            return
        if not (first[1].lstrip().startswith("[") or first[1].strip() == "{"):
            for number, line in chain([first], lines):
                yield RawRow(f"{path.name}, line {number}", line)
            return
        file.seek(0)
        try:
            document = json.load(file, parse_float=str, parse_int=str)  # as the encoder reads them
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(
                f"{path} is not valid JSON: {error}. Give one array of rows, or one row per line."
            ) from None
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield RawRow(f"{path.name}, row {number}", json.dumps(row))
