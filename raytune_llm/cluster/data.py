"""Reading and encoding rows with Ray Data."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from raytune_llm.data.tables import encode_table, read_tables
from raytune_llm.training.job import Job

# Blocks of text this small let several tasks encode one large file.
_BLOCK_BYTES = 4 * 2**20


class _Files(ray.data.Datasource):
    def __init__(self, names: list[str], limit: int | None) -> None:
        super().__init__()
        self._names = names
        self._limit = limit

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        reads = (partial(read_tables, name, self._limit) for name in self._names)
        return [ray.data.ReadTask(read, unknown) for read in reads]


def encode_splits(job: Job) -> dict[str, ray.data.Dataset]:
    """Each split, encoded once into the object store, which spills to disk when it is full.

    This ends before any weights load. A bad file is then found early, and no worker waits in a
    collective for the tokenizer.
    """
    encode = partial(encode_table, encoder=job.encoder)
    splits = {}
    for split, names in job.files.items():
        files = _Files(names, job.config.data.max_samples)
        rows = ray.data.read_datasource(files, override_num_blocks=len(names))
        rows.context.execution_options.preserve_order = True
        rows.context.target_max_block_size = _BLOCK_BYTES
        rows.context.enable_progress_bars = False
        # A resource request that differs from the read's keeps Ray from fusing the two steps.
        encoded = rows.map_batches(encode, batch_format="pyarrow", batch_size=None, num_cpus=0.99)
        splits[split] = encoded.materialize()
    return splits


def tables_of(dataset: ray.data.Dataset | ray.data.DataIterator) -> Iterable[pa.Table]:
    return dataset.iter_batches(batch_size=None, batch_format="pyarrow")
