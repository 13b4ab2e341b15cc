"""Reading and encoding rows with Ray Data.

shard 1 -> reader -> blocks -> encoders -> the driver, in the files' order -> the object store
shard 2 -> reader -> blocks -> ...
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raytune_llm.data.counts import Tables
from raytune_llm.data.encode import Encoder
from raytune_llm.data.shards import count_readers, raising_errors, read_shard, shards_of
from raytune_llm.data.sources.source import RowReader, Source
from raytune_llm.data.tables import encode_here, encode_in_parts
from raytune_llm.hub.repo import endpoint_variables
from raytune_llm.nodes import read_paths_from, this_node
from raytune_llm.training.job import Job

# Blocks this small let several tasks encode one large file.
_BLOCK_BYTES = 2**20
# How far a streamed dataset may be read ahead of the training.
_BYTES_AHEAD = 64 * 2**20
# A node pulls this many tables from the driver's at once.
_TABLES_AT_ONCE = 64


class _TableSource(ray.data.Datasource):
    def __init__(self, reads: Sequence[Tables]) -> None:
        super().__init__()
        self._reads = reads

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        # Ray needs a function with a `__name__`, which a partial lacks.
        return [ray.data.ReadTask(lambda read=read: read(), unknown) for read in self._reads]


class EncodedRows:
    """A job's encoded rows, as Arrow tables that any worker can read.

    Rows are encoded into the object store, which spills to disk when it is full, before any
    weights load. A bad file is then found early, and no worker waits in a collective for the
    tokenizer. Only under `streaming` are training rows encoded as they are needed.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._driver_node = job, this_node()
        self._tables: dict[tuple[str, int], list[ray.ObjectRef]] = defaultdict(list)

    def encode(self, source: Source, encoder: Encoder) -> Iterable[pa.Table]:
        return encode_on_ray(source, encoder, self.job.config.data.preprocessing_num_workers)

    def keep(self, split: str, number: int, table: pa.Table) -> None:
        """Store a table of the split's `number`th dataset."""
        self._tables[split, number].append(ray.put(table))

    def reuse(self, source: Source, encoder: Encoder) -> Iterable[pa.Table]:
        """Like `encode`, from the stored tables: for another run on the same rows and tokens."""
        split = next(split for split, found in self.job.sources.items() if source in found)
        return self.tables(split, self.job.sources[split].index(source))

    def tables(self, split: str, number: int) -> Iterable[pa.Table]:
        if split == "train" and self.job.config.data.streaming:
            return tables_of(
                streamed(self.job.sources[split][number], self.job.encoder, self._driver_node)
            )
        return _fetched(self._tables[split, number])


def _fetched(tables: list[ray.ObjectRef]) -> Iterator[pa.Table]:
    """Views of this node's object store, which all its workers share."""
    for start in range(0, len(tables), _TABLES_AT_ONCE):
        yield from ray.get(tables[start : start + _TABLES_AT_ONCE])


def encode_on_ray(source: Source, encoder: Encoder, workers: int | None) -> Iterable[pa.Table]:
    encode = partial(
        _encode, encoder=pickle.dumps(encoder), reader=source.reader, driver_node=this_node()
    )
    encoded = _read_shards(shards_of(source), workers).map_batches(
        encode,
        batch_format="pyarrow",
        batch_size=None,
        num_cpus=1,
        compute=ray.data.TaskPoolStrategy(size=workers),
    )
    return raising_errors(tables_of(encoded))


def _read_shards(shards: list[Source], encoders: int | None) -> ray.data.Dataset:
    if len(shards) == 1:
        return read_on_ray(partial(read_shard, shards[0]))
    cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    readers = count_readers(encoders or int(sum(cpus)), len(cpus))
    reads = [partial(_read_anywhere, shard, this_node()) for shard in shards]
    return _in_order(reads, compute=ray.data.TaskPoolStrategy(size=readers))


def _read_anywhere(shard: Source, driver_node: str | None) -> Iterator[pa.Table]:
    read_paths_from(driver_node)
    return read_shard(shard)


def streamed(source: Source, encoder: Encoder, driver_node: str | None = None) -> ray.data.Dataset:
    """One process reads and encodes, which outruns training by far."""
    rows = read_on_ray(partial(encode_here, source, encoder), driver_node)
    limits = ray.data.ExecutionResources.for_limits(object_store_memory=_BYTES_AHEAD)
    rows.context.execution_options.resource_limits = limits
    return rows


def tables_of(dataset: ray.data.Dataset) -> Iterable[pa.Table]:
    return dataset.iter_batches(batch_size=None, batch_format="pyarrow")


def _encode(
    table: pa.Table, encoder: bytes, reader: RowReader, driver_node: str | None
) -> Iterator[pa.Table]:
    read_paths_from(driver_node)  # of the images, and of the processor's files
    yield from encode_in_parts(table, _unpickled(encoder), reader)


@lru_cache(maxsize=1)
def _unpickled(encoder: bytes) -> Encoder:
    """Cached in each process, or Ray would parse the tokenizer again for every block."""
    return pickle.loads(encoder)


def read_on_ray(read: Tables, driver_node: str | None = None) -> ray.data.Dataset:
    """One reader, on the driver's node, which may be the only one that has the files.

    A worker that starts it has the driver's hub variables, from `model_runtime_env`.
    """
    variables = endpoint_variables()  # no tokens: Ray shows and logs a task's variables
    return _in_order(
        [read],
        label_selector={"ray.io/node-id": str(driver_node or this_node())},
        runtime_env={"env_vars": variables} if variables else None,
    )


def _in_order(reads: Sequence[Tables], **options: Any) -> ray.data.Dataset:
    # A reader that reserves no CPU cannot wait for one that a worker holds. Its request differs
    # from the encoders', which also keeps Ray from fusing the two into one task.
    rows = ray.data.read_datasource(
        _TableSource(reads), override_num_blocks=len(reads), num_cpus=0, **options
    )
    rows.context.execution_options.preserve_order = True
    rows.context.target_max_block_size = _BLOCK_BYTES
    rows.context.enable_progress_bars = False
    return rows
