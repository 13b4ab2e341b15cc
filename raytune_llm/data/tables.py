"""Rows as Arrow tables, the form in which they travel through Ray Data.

A dropped row stays in its table, with the reason, so that nothing is lost before it is counted.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytune_llm.data.encode import Encoder
from raytune_llm.data.files import RawRow, read_rows
from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.data.rows import BadRow

_ROWS_PER_TABLE = 1024

_IDS = pa.large_list(pa.int32())
_COMPLETION = pa.struct({"ids": _IDS, "weights": pa.large_list(pa.float32())})
_GROUP = pa.struct({"prompt": _IDS, "completions": pa.list_(_COMPLETION)})
_ENCODED = pa.schema(
    {
        "place": pa.string(),
        "groups": pa.list_(_GROUP),
        "messages": pa.large_string(),
        "tokens": pa.int64(),
        "dropped": pa.string(),
        "detail": pa.string(),
    }
)


def read_tables(name: str, limit: int | None) -> Iterator[pa.Table]:
    rows = read_rows(name, limit)
    while chunk := list(islice(rows, _ROWS_PER_TABLE)):
        yield pa.table(list(zip(*chunk, strict=True)), names=RawRow._fields)


def encode_table(table: pa.Table, encoder: Encoder) -> pa.Table:
    records = [
        {"place": row["place"], **_record(row["text"], encoder)} for row in table.to_pylist()
    ]
    return pa.Table.from_pylist(records, _ENCODED)


def _record(text: str, encoder: Encoder) -> dict[str, Any]:
    try:
        example = encoder(text)
    except BadRow as error:
        return {"dropped": error.reason, "detail": error.detail}
    return {
        "groups": [
            {"prompt": group.prompt, "completions": [vars(c) for c in group.completions]}
            for group in example.groups
        ],
        "messages": json.dumps(example.messages),
        "tokens": sum(group.size for group in example.groups),
    }


def usable(table: pa.Table) -> pa.Table:
    return table.filter(pc.field("dropped").is_null())


def example_at(table: pa.Table, index: int) -> Example:
    groups = [
        Group(group["prompt"], [Completion(**fields) for fields in group["completions"]])
        for group in table["groups"][index].as_py()
    ]
    return Example(groups, json.loads(table["messages"][index].as_py()))
