"""Parquet and Arrow files, and anything else whose rows come out of Arrow."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_llm.data.sources.source import RawRow

_ROWS_AT_ONCE = 1024
_ARROW_FILE_MAGIC = b"ARROW1"


def parquet_rows(file: pa.NativeFile, name: str) -> Iterator[RawRow]:
    batches = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(_ROWS_AT_ONCE)
    return as_rows(_records(batches), name)


def arrow_rows(file: pa.NativeFile, name: str) -> Iterator[RawRow]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    if file.read_at(len(_ARROW_FILE_MAGIC), 0) == _ARROW_FILE_MAGIC:
        reader = pa.ipc.open_file(file)
        return as_rows(_records(map(reader.get_batch, range(reader.num_record_batches))), name)
    file.seek(0)
    return as_rows(_records(pa.ipc.open_stream(file)), name)


def as_rows(records: Iterable[dict[str, Any]], name: str) -> Iterator[RawRow]:
    for number, record in enumerate(records, 1):
        row = {column: _without_nulls(value) for column, value in record.items()}
        yield RawRow(f"{name}, row {number}", json.dumps(row, ensure_ascii=False, default=_other))


def _records(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        # Python's dates end sooner than Arrow's.
        fields = (f.with_type(pa.string()) if _is_date(f.type) else f for f in batch.schema)
        yield from batch.cast(pa.schema(fields)).to_pylist(maps_as_pydicts="lossy")


def _is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls. A template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _other(value: Any) -> Any:
    """A date or a decimal becomes its text. Bytes must not: they would be trained as b'...'."""
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)
