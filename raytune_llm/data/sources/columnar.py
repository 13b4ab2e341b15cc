"""Rows that come out of Arrow: Parquet and Arrow files, and datasets on the hubs.

Arrow's encodings keep a repeated value once, so a few bytes can stand for gigabytes. Rows are
therefore decoded one at a time, and no further than the limit for a row.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_llm.data.images.image import MAX_BYTES
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.content import are_parts
from raytune_llm.data.sources.source import MAX_ROW_CHARACTERS, MAX_WITH_IMAGES, RawRow, too_large

_ARROW_FILE_MAGIC = b"ARROW1"
_LONG_LIST = 64  # values in a row
_TURN_FIELDS = ("messages", "prompt", "history", "chosen", "rejected")

# What a cell is a part of. Only the bytes of images are read.
_Holds = Literal["images", "turns"] | None


def parquet_rows(file: pa.NativeFile, name: str, columns: Columns) -> Iterator[RawRow]:
    return as_rows(_parquet_batches(file, name), name, columns)


def arrow_rows(file: pa.NativeFile, name: str, columns: Columns) -> Iterator[RawRow]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    if file.read_at(len(_ARROW_FILE_MAGIC), 0) == _ARROW_FILE_MAGIC:
        reader = pa.ipc.open_file(file)
        return as_rows(map(reader.get_batch, range(reader.num_record_batches)), name, columns)
    file.seek(0)
    return as_rows(pa.ipc.open_stream(file), name, columns)


def as_rows(
    batches: Iterable[pa.RecordBatch | pa.Table], name: str, columns: Columns
) -> Iterator[RawRow]:
    holds = cache(partial(_holds, columns))
    records = (
        zip(batch.schema.names, cells, strict=True)
        for batch in batches
        for cells in zip(*batch.columns, strict=True)
    )
    for number, record in enumerate(records, 1):
        decoder = _RowDecoder(f"{name}, row {number}")
        row = {column: decoder.value(cell, holds(column)) for column, cell in record}
        yield RawRow(decoder.place, json.dumps(row, ensure_ascii=False, default=str))


def may_hold_images(columns: Columns, column: str) -> bool:
    return _holds(columns, column) is not None


def _holds(columns: Columns, column: str) -> _Holds:
    if columns.may_hold("images", column):
        return "images"
    return "turns" if any(columns.may_hold(field, column) for field in _TURN_FIELDS) else None


def _parquet_batches(file: pa.NativeFile, name: str) -> Iterator[pa.RecordBatch]:
    """Batches of one row: no metadata tells how large a row will be once it is decoded."""
    metadata = pq.read_metadata(file)
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        chunks = list(map(group.column, range(group.num_columns)))
        if any(chunk.num_values > group.num_rows * MAX_ROW_CHARACTERS for chunk in chunks):
            raise too_large(f"A row of {name}")
        # Long lists of few distinct texts stay encoded. Each batch has a copy of the dictionary.
        encoded = [
            chunk.path_in_schema
            for chunk in chunks
            if chunk.has_dictionary_page
            and chunk.num_values > group.num_rows * _LONG_LIST
            and chunk.total_uncompressed_size < MAX_ROW_CHARACTERS
        ]
        reader = pq.ParquetFile(
            file, metadata=metadata, read_dictionary=encoded, pre_buffer=False, buffer_size=2**20
        )
        yield from reader.iter_batches(1, [index], use_threads=False)


class _RowDecoder:
    """Gives one row's cells as JSON values, and counts their characters on the way."""

    def __init__(self, place: str) -> None:
        self.place = place
        self._room = MAX_ROW_CHARACTERS
        self._room_for_images = MAX_WITH_IMAGES

    def value(self, cell: pa.Scalar, holds: _Holds = None, key: str = "") -> Any:
        if not cell.is_valid:
            return None
        match cell:
            case pa.StringScalar():
                text = cell.as_py()
                self._take(len(text), is_image=text.startswith("data:"))
                return text
            case pa.StructScalar():
                return self._object(cell.items(), holds)
            case pa.MapScalar():
                cells = ((str(each[0].as_py()), each[1]) for each in cell.values)
                return self._object(cells, holds)
            case pa.ListScalar():
                return self._list(cell.values, holds)
            case pa.JsonScalar():
                return _from_json(self.value(cell.value), is_content=key in ("content", "value"))
            case pa.DictionaryScalar() | pa.RunEndEncodedScalar():
                return self.value(cell.value, holds, key)
            case pa.BinaryScalar():  # as text, bytes would be trained as b'...'
                return {"bytes": self._bytes(cell.as_buffer(), holds)}
            case pa.TimestampScalar() | pa.Date32Scalar() | pa.Date64Scalar():
                return cell.cast(pa.string()).as_py()  # Python's dates end sooner than Arrow's
        return cell.as_py()

    def _bytes(self, content: pa.Buffer, holds: _Holds) -> str | int:
        """An image's as a data URI. Of any others, only how many there are."""
        if holds != "images" or content.size > MAX_BYTES:
            return content.size
        self._take(content.size * 4 // 3, is_image=True)
        return f"data:;base64,{base64.b64encode(content).decode()}"

    def _object(self, cells: Iterable[tuple[str, pa.Scalar]], holds: _Holds) -> dict[str, Any]:
        """Arrow gives each object the keys of all the others, as nulls. A template prints them."""
        values = (
            (key, self.value(cell, "images" if holds and key.startswith("image") else holds, key))
            for key, cell in cells
        )
        return {key: value for key, value in values if value is not None}

    def _list(self, items: pa.Array, holds: _Holds) -> list[Any]:
        self._take(len(items))
        if pa.types.is_integer(items.type) or pa.types.is_floating(items.type):
            return items.to_pylist()
        return [self.value(item, holds) for item in items]

    def _take(self, characters: int, is_image: bool = False) -> None:
        self._room -= 0 if is_image else characters
        self._room_for_images -= characters
        if min(self._room, self._room_for_images) < 0:
            raise too_large(self.place)


def _from_json(text: str, is_content: bool) -> Any:
    """The value of a cell of Arrow's JSON type.

    `datasets` stores a text that looks like JSON without quotes, so an answer such as `46.`, `1.50`
    or `{"a": 1}` must stay as it is written. What was no text, it writes without spaces.
    """
    try:
        value = json.loads(text, parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) or are_parts(value):
        return value
    if isinstance(value, list | dict) and not is_content:
        return value
    was_value = json.dumps(value, separators=(",", ":")) == text.replace("\\/", "/")
    return value if was_value and value is not None else text
