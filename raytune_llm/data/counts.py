"""Counting the rows that were kept, truncated or dropped, by reason."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_NAMED_PER_REASON = 2
_MAX_COLUMNS = 20
_CUTS = {"left": "cut at the start", "right": "cut at the end", "split": "split into blocks"}

Tables = Callable[[], Iterable[pa.Table]]  # gives one source's encoded rows, each time it is called


@dataclass
class RowCounts:
    """Statistics of one split. `record` is stored in run.json, so the fields' names are fixed."""

    kept: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    images: int = 0  # in the kept rows
    image_tokens: int = 0  # a part of `tokens`
    labels: dict[str, int] = field(default_factory=dict)  # KTO's
    formats: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    cut: dict[str, int] = field(default_factory=dict)  # truncated or split
    noted: dict[str, int] = field(default_factory=dict)  # kept, with a remark
    unused_columns: dict[str, int] = field(default_factory=dict)
    first_rows: list[str] = field(default_factory=list)  # of each reason, with its fix
    digest: int = 0  # of the kept rows, in order
    token_digest: int = 0  # of their tokens alone, which is what format 1 stored

    @property
    def rows(self) -> int:
        return self.kept + sum(self.dropped.values())

    @property
    def has_remarks(self) -> bool:
        return bool(self.first_rows)

    def add(self, table: pa.Table) -> None:
        self.kept += len(table) - table["sizes"].null_count
        self.digest = _extended(self.digest, table["checksum"])
        self.token_digest = _extended(self.token_digest, table["fingerprint"])
        self.tokens += pc.sum(pc.list_flatten(table["sizes"]), min_count=0).as_py()
        self.trained_tokens += pc.sum(table["trained"], min_count=0).as_py()
        self.images += pc.sum(table["image_count"], min_count=0).as_py()
        self.image_tokens += pc.sum(table["image_tokens"], min_count=0).as_py()
        for found in pc.value_counts(table["desirable"].drop_null()).to_pylist():
            _tally(self.labels, "desirable" if found["values"] else "undesirable", found["counts"])
        for (shape, _, unused), rows in layouts(table):
            if shape:
                _tally(self.formats, shape, rows)
            for name in unused:
                if name in self.unused_columns or len(self.unused_columns) < _MAX_COLUMNS:
                    _tally(self.unused_columns, name, rows)
        self._add_remarks(table)

    def record(self) -> dict[str, Any]:
        hidden = ("digest", "token_digest", *(() if self.images else ("images", "image_tokens")))
        return {name: value for name, value in asdict(self).items() if name not in hidden}

    def describe(self) -> str:
        lines = [f"{self.kept:,} of {self.rows:,} rows kept ({self.tokens:,} tokens)"]
        if self.images:
            lines.append(f"images: {self.images:,} ({self.image_tokens:,} of the tokens)")
        listed = {
            "format": self.formats,
            "labels": self.labels,
            "dropped": self.dropped,
            "kept": self.cut | self.noted,
        }
        for title, reasons in listed.items():
            if reasons:
                lines.append(f"{title}: {'; '.join(f'{n:,} {r}' for r, n in reasons.items())}")
        if self.unused_columns:
            names = ", ".join(f"`{name:.40}`" for name in self.unused_columns)
            lines.append(f"columns that are not trained: {names}")
        return "\n  ".join(lines + self.first_rows)

    def _add_remarks(self, table: pa.Table) -> None:
        remarks = table.select(["place", "length", "dropped", "detail", "cut", "notes"])
        dropped, cut, noted = (pc.field(name).is_valid() for name in ("dropped", "cut", "notes"))
        for row in remarks.filter(dropped | cut | noted).to_pylist():
            if row["dropped"]:
                self._note_row(self.dropped, row["dropped"], row["place"], row["detail"])
            if row["cut"]:
                detail = f"it has {row['length']:,} tokens"
                self._note_row(self.cut, _CUTS[row["cut"]], row["place"], detail)
            for reason, detail in json.loads(row["notes"] or "{}").items():
                self._note_row(self.noted, reason, row["place"], detail)

    def _note_row(self, reasons: dict[str, int], reason: str, place: str, detail: str) -> None:
        if _tally(reasons, reason, 1) <= _NAMED_PER_REASON:
            self.first_rows.append(f"{place}: {reason}: {detail}")


class CountingTables:
    """Counts streamed rows as they go by. Later epochs do not count them again."""

    def __init__(self, tables: Tables, counts: RowCounts) -> None:
        self._tables = tables
        self._counts = counts
        self._counted = 0

    def __call__(self) -> Iterator[pa.Table]:
        start = 0
        for table in self._tables():
            if start + len(table) > self._counted:
                self._counts.add(table.slice(self._counted - start))
                self._counted = start + len(table)
            start += len(table)
            yield table


def layouts(table: pa.Table) -> Iterator[tuple[tuple[str, list[str], list[str]], int]]:
    """Each distinct (format, columns, unread columns) in the table, with its number of rows."""
    for found in pc.value_counts(table["layout"].drop_null()).to_pylist():
        yield json.loads(found["values"]), found["counts"]


def _extended(digest: int, hashes: pa.ChunkedArray) -> int:
    return zlib.crc32(hashes.drop_null().to_numpy().tobytes(), digest)


def _tally(counts: dict[str, int], key: str, amount: int) -> int:
    counts[key] = counts.get(key, 0) + amount
    return counts[key]
