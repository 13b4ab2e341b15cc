"""A whole run in this process, without Ray or DeepSpeed, for tests and benchmarks of the core."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pyarrow as pa

from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.counts import Tables
from raytune_llm.data.tables import encode_here
from raytune_llm.models.hardware import Hardware
from raytune_llm.training.job import prepare_job
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record
from raytune_llm.training.services import Services, with_local_services
from raytune_llm.training.trackers import tracked
from raytune_llm.training.worker import Surroundings, run_worker


def train_locally(
    config: TrainConfig, adjust: Callable[[Surroundings], Surroundings] = lambda around: around
) -> None:
    """`adjust` may swap the engine, the services or the world. Then every worker calls this."""
    run = Run(prepare_job(config))
    job = run.job
    kept: dict[str, list[list[pa.Table]]] = {
        split: [[] for _ in sources] for split, sources in job.sources.items()
    }
    tables: dict[str, list[Tables]] = {
        s: [each.copy for each in found] for s, found in kept.items()
    }
    if config.data.streaming:
        tables["train"] = [partial(encode_here, each, job.encoder) for each in job.sources["train"]]
    hardware = Hardware.detect(config.model.torch_dtype)
    around = Surroundings(tables=tables, hardware=hardware)
    services = with_local_services(Services(), job, hardware)
    around = adjust(replace(around, services=services))

    plan = run.plan(encode_here, lambda split, n, t: kept[split][n].append(t), around.world.size)
    with tracked(job, plan.run_id) if around.world.is_first else nullcontext(around.show) as report:

        def show(record: Record) -> None:
            report(record)
            around.show(record)

        is_finished = run_worker(job, plan, replace(around, show=show))
    if is_finished and around.world.is_first:
        run.finish()
