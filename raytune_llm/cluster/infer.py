"""`raytune-llm infer`: an answer for each row of a dataset, on Ray Data."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.data

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.data import read_on_ray, tables_of
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import replica_bundles, require_room_for, total
from raytune_llm.cluster.reserve import wait_until_free
from raytune_llm.config.serve import InferConfig
from raytune_llm.config.settings import ClusterSettings, Deployment
from raytune_llm.console import Counted
from raytune_llm.data.sources.source import Source
from raytune_llm.generation.backends import load_sampler
from raytune_llm.nodes import find_capacity
from raytune_llm.serving.batch import BatchJob
from raytune_llm.serving.deployments import Recipe
from raytune_llm.serving.process import MODEL_PROCESS_ENV

log = logging.getLogger(__name__)

_BATCHES_PER_TABLE = 4  # a batch empties at the end of each table, so fewer would waste more


def infer_on_ray(job: BatchJob) -> dict[str, int]:
    config, unfinished = job.config, Path(f"{job.output}.partial")
    counts: Counter[str] = Counter(rows=0, failed=0)
    with user_errors_unwrapped(), connected(dashboard=False):
        capacity = find_capacity()
        count = config.infer.num_workers or int(total(capacity.up).get("GPU", 1))
        workers = Deployment(num_replicas=count, num_gpus=capacity.may_have_gpus)
        require_room_for({"worker": workers}, capacity)
        wait_until_free(replica_bundles({"worker": workers}), ClusterSettings.resource_timeout)
        with unfinished.open("w", encoding="utf-8") as file, Counted("rows") as progress:
            for table in tables_of(_answers(job, workers)):
                for line, error in zip(*table.to_pydict().values(), strict=True):
                    file.write(line + "\n")
                    counts.update(rows=1, failed=bool(error))
                    if error and counts["failed"] <= 3:
                        log.warning("%s: %s", json.loads(line)["row"], error)
                file.flush()
                progress.add(len(table))
    unfinished.replace(job.output)
    log.info(
        "Wrote %(rows)d rows, of which %(failed)d have an `error`, to %(to)s.",
        counts | {"to": job.output},
    )
    return dict(counts)


def _answers(job: BatchJob, workers: Deployment) -> ray.data.Dataset:
    config: InferConfig = job.config
    load = partial(load_sampler, job.model, config.sampler)
    size = _BATCHES_PER_TABLE * config.sampler.sequences(bool(workers.num_gpus))
    return read_on_ray(partial(_numbered, job.sources, size)).map_batches(
        _Worker,
        fn_constructor_args=(job, Recipe(load, config.model.torch_dtype, workers)),
        batch_format="pyarrow",
        batch_size=size,
        compute=ray.data.ActorPoolStrategy(size=workers.fewest),
        num_cpus=0 if workers.num_gpus else 0.01,
        num_gpus=float(workers.num_gpus or 0),
        runtime_env={"env_vars": MODEL_PROCESS_ENV},
    )


def _numbered(sources: list[Source], size: int) -> Iterator[pa.Table]:
    rows = enumerate((n, row) for n, source in enumerate(sources) for row in source.rows())
    while some := list(islice(rows, size)):
        yield pa.table({"row": [json.dumps([index, *row]) for index, row in some]})


class _Worker:
    def __init__(self, job: BatchJob, recipe: Recipe) -> None:
        self._job, self._recipe = job, recipe
        self._sampler: Any = None

    def __call__(self, table: pa.Table) -> pa.Table:
        # Not in the constructor, whose errors Ray would retry and then report without their kind.
        if self._sampler is None:
            self._sampler = self._recipe.make()
        records = self._job.answer(list(map(json.loads, table["row"].to_pylist())), self._sampler)
        lines = [json.dumps(record, ensure_ascii=False) for record in records]
        return pa.table({"line": lines, "error": [record.get("error", "") for record in records]})
