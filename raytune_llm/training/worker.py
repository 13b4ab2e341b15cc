"""One worker's part in a run: build the model, run the loop, save the result."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from raytune_llm.data.counts import CountedOnce, RowCounts, Tables
from raytune_llm.data.mixing import Selection
from raytune_llm.data.stream import ExampleStream
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_trainable
from raytune_llm.models.model import of_network
from raytune_llm.models.saving import save_network
from raytune_llm.training.engine import EngineFactory, PlainEngine
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.loop import Loop
from raytune_llm.training.plan import Plan, log_counts
from raytune_llm.training.run_folder import Record, RunFolder
from raytune_llm.training.services import Services
from raytune_llm.training.stages import Stage, stage_of
from raytune_llm.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a worker is handed. Ray supplies these in a job; the defaults make one plain process."""

    tables: Mapping[str, Sequence[Tables]]  # by split, for each dataset
    hardware: Hardware
    world: World = field(default_factory=World)
    engine: EngineFactory = PlainEngine
    services: Services | None = None
    show: Callable[[Record], None] = lambda record: None


def run_worker(job: Job, plan: Plan, around: Surroundings) -> None:
    stage = stage_of(job, around.services)
    learner = _make_learner(job, stage, around)
    tables, streamed = dict(around.tables), RowCounts()
    if job.config.data.streaming:
        tables["train"] = [CountedOnce(each, streamed) for each in tables["train"]]
    selection = Selection(job.config, tables, [source.draw for source in job.sources["train"]])
    rows = ExampleStream(selection, plan.rows_per_step)
    feed, folder = stage.feed(learner), RunFolder(job.folder)
    if around.world.is_first:
        folder.start(job, plan)
    Loop(job.config, plan, learner, feed, rows, folder, around.show).run()

    weights = of_network(learner.collect())
    if around.world.is_first:
        save_network(learner.model.network, weights, job.template, job.model.tokenizer, job.folder)
        if job.config.data.streaming:
            log_counts({"train, as far as it was read": streamed})
            folder.record_streamed(streamed)


def _make_learner(job: Job, stage: Stage, around: Surroundings) -> Learner:
    config, hardware = job.config, around.hardware
    torch.manual_seed(config.run.seed)
    network = load_trainable(
        job.model, config.tuning, hardware.dtype, reward_head=stage.reward_head
    )
    model = stage.model(network)
    model.uses_dropout = config.uses_dropout
    recomputes = config.forward.gradient_checkpointing
    if hardware.is_gpu if recomputes is None else recomputes:
        model.recompute_activations()

    log.info(
        "Training %s of %s weights, in %s.",
        f"{sum(weight.numel() for weight in model.trainable().values()):,}",
        f"{sum(weight.numel() for weight in model.parameters()):,}",
        str(hardware.dtype).removeprefix("torch."),
    )
    tokens_per_pass = config.batch.max_tokens_per_pass or min(
        hardware.tokens_per_pass,
        config.batch.per_device_train_batch_size * config.length.cutoff_len,
    )
    engine = around.engine(model, config.optimizer, hardware)
    return Learner(model, engine, stage.objective, around.world, hardware, tokens_per_pass)
