"""Rows as Arrow tables, the form in which they travel through Ray Data and are kept on disk.

A dropped row stays in its table, with the reason, so that nothing is lost before it is counted.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raytune_llm.config.train_config import PROMPTS
from raytune_llm.data.encode import Encoded, Encoder
from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.data.images.columns import IMAGE_COLUMNS, ImageReader, ImageWriter
from raytune_llm.data.images.tokens import images_in
from raytune_llm.data.sources.source import RawRow, RowReader, Source
from raytune_llm.errors import BadRow

ROWS_PER_TABLE = 1024
_CHARACTERS_PER_TABLE = 2**22
_ROWS_WITH_URLS = 16

RAW = pa.schema(dict.fromkeys(RawRow._fields, pa.large_string()))
_IDS = pa.large_list(pa.int32())
_COMPLETION = pa.struct({"ids": _IDS, "weights": pa.large_list(pa.float32())})
_GROUP = pa.struct({"prompt": _IDS, "completions": pa.list_(_COMPLETION), "columns": pa.string()})
ENCODED = pa.schema(
    {
        "place": pa.string(),  # the file and line
        "layout": pa.string(),  # JSON: the row's shape, its columns, and those that nothing reads
        "length": pa.int64(),  # before truncation
        "examples": pa.list_(pa.list_(_GROUP)),
        "sizes": pa.list_(pa.int64()),  # the tokens of each example; null if the row is dropped
        "trained": pa.int64(),
        "desirable": pa.bool_(),
        "fingerprint": pa.int64(),  # of the tokens
        "checksum": pa.int64(),  # of all that a run reads of the row
        "context": pa.large_string(),  # JSON: the rest of an Example
        "cut": pa.string(),  # the truncation strategy, if one was applied
        "notes": pa.string(),  # JSON
        "dropped": pa.string(),
        "detail": pa.string(),
        **IMAGE_COLUMNS,
        "image_count": pa.int64(),
        "image_tokens": pa.int64(),
        "files": pa.string(),  # JSON: the folder of its images, and `ImageAccess.files`
    }
)
# The columns that are enough to mix and order the rows, and to count the steps.
METADATA = ["length", "sizes", "fingerprint"]


def read_tables(source: Source) -> Iterator[pa.Table]:
    rows: list[RawRow] = []
    characters = 0
    for row in source.rows():
        rows.append(row)
        characters += len(row.text)
        if len(rows) == ROWS_PER_TABLE or characters >= _CHARACTERS_PER_TABLE:
            yield _raw_table(rows)
            rows, characters = [], 0
    if rows:
        yield _raw_table(rows)


def encode_table(table: pa.Table, encoder: Encoder, reader: RowReader) -> pa.Table:
    records = [_record(RawRow(**row), encoder, reader) for row in table.to_pylist()]
    return pa.Table.from_pylist(records, ENCODED)


def encode_in_parts(table: pa.Table, encoder: Encoder, reader: RowReader) -> Iterator[pa.Table]:
    """A short row can name a large image by its URL, and the encoded row holds that image."""
    rows = _ROWS_WITH_URLS if reader.image_hosts else len(table) or 1
    for start in range(0, len(table), rows):
        yield encode_table(table.slice(start, rows), encoder, reader)


def encode_here(source: Source, encoder: Encoder) -> Iterator[pa.Table]:
    """Reads and encodes a dataset in this process, without Ray."""
    for table in read_tables(source):
        yield from encode_in_parts(table, encoder, source.reader)


def example_at(table: pa.Table, index: int, piece: int = 0, dataset: str = "") -> Example:
    images = ImageReader(table, index)
    groups = map(_read_group, table["examples"][index][piece].as_py())
    messages, *context = json.loads(table["context"][index].as_py() or "[[]]")
    example = Example(
        [_with_ids(group, images.ids) for group in groups],
        list(map(images.message, messages)),
        *context,
    )
    return replace(example, place=table["place"][index].as_py(), dataset=dataset)


def _read_group(record: dict[str, Any]) -> Group:
    completions = [Completion(**fields) for fields in record["completions"]]
    return Group(record["prompt"], completions, json.loads(record["columns"] or "{}"))


def _with_ids(group: Group, convert: Callable[[list[int]], list[int]]) -> Group:
    """The group with each of its lists of ids converted."""
    prompt, columns = convert(group.prompt), dict(group.columns)
    completions = [Completion(convert(each.ids), each.weights) for each in group.completions]
    if "teacher_prompt" in columns:
        columns["teacher_prompt"] = convert(columns["teacher_prompt"])
    return Group(prompt, completions, columns)


def _raw_table(rows: list[RawRow]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=RAW)


def _record(raw: RawRow, encoder: Encoder, reader: RowReader) -> dict[str, Any]:
    record: dict[str, Any] = {"place": raw.place}
    try:
        row = reader(raw)
        try:
            encoded = encoder(row)
        except BadRow:
            record["layout"] = json.dumps([row.shape, row.names, []])
            raise
        finally:
            if row.access.files:
                record["files"] = json.dumps([raw.folder, row.access.files])
    except BadRow as error:
        return record | {"dropped": error.reason, "detail": error.detail, "length": error.length}

    unused = [] if encoder.kind in PROMPTS else row.unread
    record["layout"] = json.dumps([row.shape, row.names, unused])
    record["notes"] = json.dumps(row.notes) if row.notes else None
    return record | _tokens(encoded)


def _tokens(encoded: Encoded) -> dict[str, Any]:
    first, images = encoded.examples[0], ImageWriter()
    context = [list(map(images.message, first.messages)), first.tools, first.columns]
    if first.template_kwargs:  # only then, so that other rows keep their stored checksums
        context.append(first.template_kwargs)
    examples = [[_with_ids(g, images.ids) for g in each.groups] for each in encoded.examples]
    groups = [group for example in examples for group in example]
    weights = [completion.weights for group in groups for completion in group.completions]
    fingerprint = _fingerprint(groups, images.tokens())
    return {
        "length": encoded.length,
        "cut": encoded.cut,
        "examples": [list(map(_group_record, example)) for example in examples],
        "sizes": [sum(group.size for group in example.groups) for example in encoded.examples],
        "trained": sum(len(each) - each.count(0.0) for each in weights),
        "desirable": groups[0].columns.get("desirable"),
        "fingerprint": fingerprint,
        "checksum": _checksum(fingerprint, weights, context),
        "context": json.dumps(context) if first.messages else None,
        **images.columns(),
        **(_image_counts(encoded.examples) if images.tokens() else {}),
    }


def _image_counts(examples: list[Example]) -> dict[str, int]:
    """A row's groups repeat its earlier images. Their tokens count each time, as others do."""
    shown = [
        [each for ids in (g.prompt, *(c.ids for c in g.completions)) for each in images_in(ids)]
        for example in examples
        for g in example.groups
    ]
    tokens = sum(len(each.token.ids) for placed in shown for each in placed)
    return {"image_count": max(map(len, shown)), "image_tokens": tokens}


def _group_record(group: Group) -> dict[str, Any]:
    columns = json.dumps(group.columns) if group.columns else None
    return {
        "prompt": group.prompt,
        "completions": list(map(vars, group.completions)),
        "columns": columns,
    }


def _fingerprint(groups: list[Group], images: list[dict[str, Any]]) -> int:
    digest = hashlib.blake2b(json.dumps(images).encode() if images else b"", digest_size=8)
    for group in groups:
        digest.update(repr(group.columns).encode() if group.columns else b"")
        for ids in (group.prompt, *(completion.ids for completion in group.completions)):
            digest.update(array("i", [len(ids), *ids]))
    return int.from_bytes(digest.digest(), signed=True)


def _checksum(fingerprint: int, weights: list[list[float]], context: list[Any]) -> int:
    """Hashes the weights and the other columns too, since they also change what is learnt."""
    text = json.dumps([fingerprint, context], sort_keys=True)
    digest = hashlib.blake2b(text.encode(), digest_size=8)
    for each in weights:
        digest.update(array("f", each))
    return int.from_bytes(digest.digest(), signed=True)
