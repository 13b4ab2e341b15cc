"""A whole run in this process, without Ray or DeepSpeed, for tests and benchmarks of the core."""

from collections.abc import Callable
from dataclasses import replace

from raytune_llm.config.stages import TrainConfig
from raytune_llm.data.counts import count_rows
from raytune_llm.data.tables import encode_table, read_tables
from raytune_llm.models.hardware import Hardware
from raytune_llm.training.job import prepare_job
from raytune_llm.training.run import Run
from raytune_llm.training.services import Services, load_policy, load_reference, load_reward
from raytune_llm.training.worker import Surroundings, run_worker


def train_locally(
    config: TrainConfig, adjust: Callable[[Surroundings], Surroundings] = lambda around: around
) -> None:
    """`adjust` may swap the engine, the services or the world. Then every worker calls this."""
    run = Run(prepare_job(config))
    job, limit = run.job, config.data.max_samples
    tables = {
        split: [encode_table(t, job.encoder) for name in names for t in read_tables(name, limit)]
        for split, names in job.files.items()
    }
    hardware = Hardware.detect(config.model.torch_dtype)
    around = Surroundings(tables={s: found.copy for s, found in tables.items()}, hardware=hardware)
    if job.reward_model:
        services = Services(
            load_policy(job, hardware), load_reward(job, hardware), load_reference(job, hardware)
        )
        around = replace(around, services=services)
    around = adjust(around)

    counts = {split: count_rows(found) for split, found in tables.items()}
    run_worker(job, run.plan(counts, around.world.size), around)
    if around.world.is_first:
        run.finish()
