"""One worker's part in a run: build the model, run the loop, save the result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from raytune_llm.config.train_config import ANSWERS
from raytune_llm.data.chat.load import as_trained
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.counts import CountedOnce, RowCounts, Tables
from raytune_llm.data.mixing import Selection
from raytune_llm.data.stream import ExampleStream
from raytune_llm.engines.base import Backend
from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.errors import UserError
from raytune_llm.models.base import BaseModelCache
from raytune_llm.models.budgets import micro_batch_tokens
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.saving import Saver
from raytune_llm.models.sequence_parallel import join_sequence_parallel_group
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.loop import Loop
from raytune_llm.training.plan import Plan, log_counts
from raytune_llm.training.run_folder import Record, RunFolder
from raytune_llm.training.services import Services, with_local_services
from raytune_llm.training.stages import Stage, stage_of
from raytune_llm.training.trainee import make_trainee
from raytune_llm.training.world import World


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a worker is handed. Ray supplies these in a job; the defaults make one plain process."""

    tables: Mapping[str, Sequence[Tables]]  # by split, for each dataset
    hardware: Hardware
    world: World = field(default_factory=World)
    backend: Backend = field(default_factory=Backend)
    services: Services = field(default_factory=Services)
    wait_for_services: Callable[[], object] = bool  # they may load while this model does
    show: Callable[[Record], None] = lambda record: None
    should_pause: Callable[[], bool] = bool  # asked after each step
    kept: BaseModelCache | None = None  # in a process that takes one run after another


def run_worker(job: Job, plan: Plan, around: Surroundings) -> bool:
    """Whether the run finished, and was not paused."""
    with closing(with_local_services(around.services, job, around.hardware)) as services:
        return _run_stage(job, stage_of(job, services), plan, around)


def _run_stage(job: Job, stage: Stage, plan: Plan, around: Surroundings) -> bool:
    learner = _make_learner(job, stage, plan, around)
    saver = Saver(
        learner.model.network,
        job.model,
        _saved_template(job, plan),
        job.config.stage,
        job.merged_adapters,
        saves_template=job.config.row_kind != "text",
    )
    tables, streamed = dict(around.tables), RowCounts()
    if job.config.data.streaming:
        tables["train"] = [CountedOnce(each, streamed) for each in tables["train"]]
    draws = [source.draw for source in job.sources["train"]]
    selection = Selection(job.config, tables, draws, plan.held_out_by)
    rows = ExampleStream(selection, plan.rows_per_step)
    folder = RunFolder(job.folder)
    loop = Loop(job.config, plan, stage, learner, rows, saver, folder, around.show)
    around.wait_for_services()
    if around.world.is_first:
        folder.start(job, plan)
    try:
        is_finished = loop.run(around.should_pause)
    finally:
        learner.engine.close()
        with suppress(UserError):  # a run that fails still shows how far it got
            folder.flush()
    if is_finished and around.world.is_first and job.config.data.streaming:
        log_counts({"train, as far as it was read": streamed})
        folder.record_streamed(streamed)
    return is_finished


def _saved_template(job: Job, plan: Plan) -> ChatTemplate:
    config = job.config
    has_answers = config.row_kind in ANSWERS
    if has_answers and config.evaluation.do_train and not config.chat.enable_thinking:
        return as_trained(job.template, plan.counts["train"])
    return job.template


def _make_learner(job: Job, stage: Stage, plan: Plan, around: Surroundings) -> Learner:
    config, hardware = job.config, around.hardware
    sharding = around.backend.sharding(hardware)
    model = make_trainee(job, stage, hardware, sharding, around.kept, plan.checkpoint)
    team = join_sequence_parallel_group(config.cluster.sequence_parallel_size)
    model.set_sequence_parallel(team)
    budget = micro_batch_tokens(hardware.is_gpu, config) * team.size
    updates = plan.total_steps * config.updates_per_step(plan.global_batch_size)
    recipe = OptimizerFactory(config.optimizer, updates)
    engine = around.backend.engine(model, recipe, hardware)
    return Learner(model, engine, stage.objective, around.world, hardware, budget, team)
