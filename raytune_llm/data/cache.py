"""The `tokenized_path` cache: a Parquet file for each dataset, named by a hash of its inputs."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from raytune_llm.data.encode import Encoder
from raytune_llm.data.images.access import current_digest
from raytune_llm.data.sources.source import Source
from raytune_llm.data.tables import ENCODED, ROWS_PER_TABLE
from raytune_llm.errors import UserError, first_line
from raytune_llm.storage.location import open_filesystem

log = logging.getLogger(__name__)

Encode = Callable[[Source, Encoder], Iterable[pa.Table]]


@dataclass(frozen=True)
class TokenCache:
    """Wraps an `Encode`: reads its tables from the cache, or else writes them there."""

    encode: Encode
    folder: str
    overwrites: bool

    def __call__(self, source: Source, encoder: Encoder) -> Iterator[pa.Table]:
        filesystem, folder = open_filesystem(self.folder)
        path = f"{folder}/{_key(source, encoder)}.parquet"
        try:
            is_there = filesystem.get_file_info(path).type == FileType.File
            if self.overwrites or not is_there or _has_other_images(source, filesystem, path):
                filesystem.create_dir(folder)
                yield from _written(self.encode(source, encoder), filesystem, path)
            else:
                log.info("Reusing the tokens of %s in %s.", source.name, path)
                yield from _read(filesystem, path)
        except (OSError, pa.ArrowException) as error:
            raise UserError(
                f"Cannot use {path}: {first_line(error)}\nCheck `tokenized_path`, or set "
                "`overwrite_cache` to rebuild the file."
            ) from None


def _written(
    tables: Iterable[pa.Table], filesystem: pa.fs.FileSystem, path: str
) -> Iterator[pa.Table]:
    """Passes the tables on and saves them. The file appears atomically, even if runs race."""
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    try:
        with pq.ParquetWriter(partial, ENCODED, filesystem, write_page_checksum=True) as writer:
            for table in tables:
                writer.write_table(table)
                yield table
        filesystem.move(partial, path)
    finally:
        with suppress(OSError):
            filesystem.delete_file(partial)


def _read(filesystem: pa.fs.FileSystem, path: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, filesystem=filesystem, page_checksum_verification=True) as file:
        yield from map(file.read_row_group, range(file.num_row_groups))


def _has_other_images(source: Source, filesystem: pa.fs.FileSystem, path: str) -> bool:
    """Whether a file that the cached rows name has changed, moved, come or gone."""
    with pq.ParquetFile(path, filesystem=filesystem, page_checksum_verification=True) as file:
        if all(batch["files"].null_count == len(batch) for batch in _files(file)):
            return False
        cells = (cell for batch in _files(file) for cell in batch["files"].to_pylist())
        for row, cell in zip(source.rows(), cells, strict=False):
            folder, digests = json.loads(cell) if cell else (row.folder, {})
            if folder != row.folder or any(current_digest(f) != d for f, d in digests.items()):
                return True
    return False


def _files(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    return file.iter_batches(ROWS_PER_TABLE, columns=["files"])


def _key(source: Source, encoder: Encoder) -> str:
    """The rows themselves are hashed: a file's size and date can stay while its text changes."""
    template = encoder.template
    settings = (
        source.reader,
        encoder.kind,
        encoder.length,
        encoder.scale,
        encoder.reads_teacher_prompt,
        encoder.toolset,
        template.complete_jinja,
        template.kwargs,
        template.special_tokens,
        template.stop_ids,
        template.capabilities,
        template.markers,
        template.printed_dates,
        template.processor,
    )
    digest = hashlib.sha256(ascii(settings).encode())
    digest.update(template.tokenizer.to_str().encode())
    for module in sorted(Path(__file__).parent.rglob("*.py")):  # an upgrade may correct the tokens
        digest.update(module.read_bytes())
    for row in source.rows():
        digest.update(f"{row.place}\0{row.text}\0{row.fault}\0".encode())
    return digest.hexdigest()[:32]
