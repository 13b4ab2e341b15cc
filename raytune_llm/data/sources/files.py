"""Opening a data file, wherever it is and however it is compressed."""

import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, TextIO

import pyarrow as pa
from pyarrow.fs import FileSystem

from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.columnar import arrow_rows, parquet_rows
from raytune_llm.data.sources.delimited import delimited_rows, is_table
from raytune_llm.data.sources.driver_files import open_through_driver
from raytune_llm.data.sources.json_files import holds_rows, json_rows
from raytune_llm.data.sources.source import RawRow, head_of, lines_of, text_rows
from raytune_llm.errors import UserError, first_line

FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_COLUMNAR: dict[str, Callable[[pa.NativeFile, str, Columns], Iterator[RawRow]]] = {
    "parquet": parquet_rows,
    "arrow": arrow_rows,
}


def format_of(path: str) -> str | None:
    name = PurePosixPath(path.lower())
    return FORMATS.get((PurePosixPath(name.stem) if name.suffix in _CODECS else name).suffix)


@dataclass(frozen=True)
class DataFile:
    filesystem: FileSystem
    path: str
    name: str  # as messages show it
    size: int = field(default=0, compare=False)  # in bytes, when it was listed
    folder: str | None = field(default=None, compare=False)  # its own, as a path or a URI

    def __post_init__(self) -> None:
        if format_of(self.path) is None:
            raise UserError(
                f"Cannot read {self.path}. Save it as one of {', '.join(FORMATS)}; it may be "
                f"compressed as {', '.join(_CODECS)}."
            )

    def rows(self, columns: Columns) -> Iterator[RawRow]:
        return (row._replace(folder=self.folder) for row in self._rows(columns))

    def _rows(self, columns: Columns) -> Iterator[RawRow]:
        kind = format_of(self.path)
        try:
            if kind in _COLUMNAR:
                with self._seekable() as table:
                    yield from _COLUMNAR[kind](table, self.name, columns)
            else:
                kind = self._format_of_txt(columns) if kind == "text" else kind
                with self._text() as text:
                    yield from self._text_rows(text, kind, columns)
        except UnicodeDecodeError:
            raise UserError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {self.path}: {first_line(error)}") from None

    def _format_of_txt(self, columns: Columns) -> str:
        """Spreadsheets save tables as .txt, and editors save JSON lines so."""
        with self._text() as text:
            head = head_of(line for _, line in lines_of(text, self.name))
        says_text = {column for _, column in columns.names if column} == {"text"}
        if says_text or not head:
            return "text"
        if holds_rows(head, columns):
            return "json"
        return "tsv" if is_table(head, self.name, columns) else "text"

    def _text(self) -> TextIO:
        return io.TextIOWrapper(self._stream(), encoding="utf-8-sig")

    def _text_rows(self, file: TextIO, kind: str | None, columns: Columns) -> Iterator[RawRow]:
        if kind in ("csv", "tsv"):
            return delimited_rows(file, self.name, columns, "," if kind == "csv" else "\t")
        return (json_rows if kind == "json" else text_rows)(file, self.name)

    @property
    def _codec(self) -> str | None:
        return _CODECS.get(PurePosixPath(self.path.lower()).suffix)

    def _stream(self) -> Any:
        file = open_through_driver(self.filesystem, self.path)
        file = file or self.filesystem.open_input_stream(self.path, compression=None)
        stream = pa.input_stream(file, compression=None, buffer_size=2**20)
        if self._codec == "xz":  # the one that pyarrow lacks
            return lzma.LZMAFile(stream)
        return pa.input_stream(stream, self._codec)

    @contextmanager
    def _seekable(self) -> Iterator[pa.NativeFile]:
        if self._codec is None:
            remote = open_through_driver(self.filesystem, self.path)
            with remote or self.filesystem.open_input_file(self.path) as file:
                yield file
            return
        with self._stream() as stream, tempfile.NamedTemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.flush()
            with pa.OSFile(unpacked.name) as file:
                yield file
