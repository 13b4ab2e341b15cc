"""One worker's part in a run: build the model, run the loop, save the result."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.train_config import ANSWERS, TrainConfig
from raytune_llm.data.chat.load import as_trained
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.counts import CountingTables, RowCounts, Tables
from raytune_llm.data.stream import DatasetMix, ExampleStream
from raytune_llm.data.tables import encode_here
from raytune_llm.engines.base import Backend
from raytune_llm.engines.optimizers import OptimizerFactory
from raytune_llm.errors import UserError
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import BaseModelCache
from raytune_llm.models.budgets import micro_batch_tokens
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.kernels import use_liger
from raytune_llm.models.loading import Sharding, load_trainable
from raytune_llm.models.model import Critic, Model
from raytune_llm.models.saving import Saver
from raytune_llm.models.sequence_parallel import join_sequence_parallel_group
from raytune_llm.models.sharding import shape_of
from raytune_llm.models.source import ModelSource
from raytune_llm.models.unsloth import load_with_unsloth
from raytune_llm.storage.location import Location
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.learner import Learner
from raytune_llm.training.loop import Loop
from raytune_llm.training.plan import Plan, log_counts
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record, RunFolder
from raytune_llm.training.services import Services, with_local_services
from raytune_llm.training.stages import Stage, stage_of
from raytune_llm.training.stop_token import load_able_to_stop, warn_if_unable_to_stop
from raytune_llm.training.trackers import tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    """What a worker is handed. Ray supplies these in a job; the defaults make one plain process."""

    tables: Mapping[str, Sequence[Tables]]  # by split, for each dataset
    hardware: Hardware
    comm: Communicator = field(default_factory=Communicator)
    backend: Backend = field(default_factory=Backend)
    services: Services = field(default_factory=Services)
    wait_for_services: Callable[[], object] = bool  # they may load while this model does
    show: Callable[[Record], None] = lambda record: None
    should_pause: Callable[[], bool] = bool  # asked after each step
    kept: BaseModelCache | None = None  # in a process that takes one run after another


def run_worker(job: Job, plan: Plan, context: WorkerContext) -> bool:
    """Whether the run finished, and was not paused."""
    with closing(with_local_services(context.services, job, context.hardware)) as services:
        return _run_stage(job, stage_of(job, services), plan, context)


def _run_stage(job: Job, stage: Stage, plan: Plan, context: WorkerContext) -> bool:
    learner = _make_learner(job, stage, plan, context)
    saver = Saver(
        learner.model.network,
        job.model,
        _saved_template(job, plan),
        job.config.stage,
        job.merged_adapters,
        saves_template=job.config.row_kind != "text",
    )
    tables, streamed = dict(context.tables), RowCounts()
    if job.config.data.streaming:
        tables["train"] = [CountingTables(each, streamed) for each in tables["train"]]
    draws = [source.draw for source in job.sources["train"]]
    selection = DatasetMix(job.config, tables, draws, plan.held_out_by)
    rows = ExampleStream(selection, plan.rows_per_step)
    folder = RunFolder(job.folder)
    loop = Loop(job.config, plan, stage, learner, rows, saver, folder, context.show)
    context.wait_for_services()
    if context.comm.is_rank0:
        folder.start(job, plan)
    try:
        is_finished = loop.run(context.should_pause)
    finally:
        learner.engine.close()
        with suppress(UserError):  # a run that fails still shows how far it got
            folder.flush()
    if is_finished and context.comm.is_rank0 and job.config.data.streaming:
        log_counts({"train, as far as it was read": streamed})
        folder.record_streamed(streamed)
    return is_finished


def _saved_template(job: Job, plan: Plan) -> ChatTemplate:
    config = job.config
    has_answers = config.row_kind in ANSWERS
    if has_answers and config.evaluation.do_train and not config.chat.enable_thinking:
        return as_trained(job.template, plan.counts["train"])
    return job.template


def _make_learner(job: Job, stage: Stage, plan: Plan, context: WorkerContext) -> Learner:
    config, hardware = job.config, context.hardware
    sharding = context.backend.sharding(hardware)
    model = make_trainee(job, stage, hardware, sharding, context.kept, plan.checkpoint)
    team = join_sequence_parallel_group(config.cluster.sequence_parallel_size)
    model.set_sequence_parallel(team)
    budget = micro_batch_tokens(hardware.is_gpu, config) * team.size
    updates = plan.total_steps * config.updates_per_step(plan.global_batch_size)
    recipe = OptimizerFactory(config.optimizer, updates)
    engine = context.backend.engine(model, recipe, hardware)
    return Learner(model, engine, stage.objective, context.comm, hardware, budget, team)


def make_trainee(
    job: Job,
    stage: Stage,
    hardware: Hardware,
    sharding: Sharding | None,
    kept: BaseModelCache | None,
    checkpoint: Location | None,
) -> Model:
    config, forward = job.config, job.config.forward

    def load(tuning: TuningSettings) -> Network:
        torch.manual_seed(config.run.seed)
        return load_trainable(
            job.model, tuning, hardware, labels=job.labels, sharding=sharding, kept=kept
        )

    torch.manual_seed(config.run.seed)
    theirs = load_with_unsloth(job.model, config, hardware) if forward.use_unsloth else None
    network = theirs or load_able_to_stop(job, checkpoint, load)
    if config.evaluation.do_train and (bias := vars(unwrap(network)).pop("score_bias", 0)):
        log.warning("The value head's bias cannot be saved, so all scores move by %.3g.", -bias)
    if not config.uses_dropout:
        forward = replace(forward, neftune_noise_alpha=0.0)
    model = stage.model(network, forward)
    for source in job.models["critic"]:
        model.critic = _make_critic(job, source, hardware, sharding)
    model.uses_dropout = config.uses_dropout
    recomputes = forward.gradient_checkpointing
    if not theirs and (hardware.is_gpu if recomputes is None else recomputes):
        for part in model.modules():
            if isinstance(part, Model):
                part.enable_gradient_checkpointing()
    if forward.enable_liger_kernel and theirs:
        log.warning("`enable_liger_kernel` has no effect, because Unsloth has its own kernels.")
    elif forward.enable_liger_kernel:
        use_liger(unwrap(network), config.model, hardware)

    trained, total = _count(model.trainable().values()), _count(model.parameters())
    dtype = str(hardware.dtype).removeprefix("torch.")
    log.info(
        "Training %s of %s weights (%.3g%%), in %s.",
        f"{trained:,}",
        f"{total:,}",
        100 * trained / total,
        dtype,
    )
    warn_if_unable_to_stop(job, network)
    return model


def _make_critic(
    job: Job, source: ModelSource, hardware: Hardware, sharding: Sharding | None
) -> Critic:
    """It is tuned by a LoRA, or fully if the policy has no adapter."""
    given = job.config.tuning
    tuning = TuningSettings(lora_rank=given.lora_rank, lora_alpha=given.lora_alpha)
    if not (given.makes_adapter or source.is_quantized):
        tuning = TuningSettings(finetuning_type="full")
    if source.labels != 1:
        raise UserError(f"A critic has one output, and {source.name} has {source.labels}.")
    return Critic(load_trainable(source, tuning, hardware, labels=1, sharding=sharding))


def _count(weights: Iterable[torch.Tensor]) -> int:
    """A byte of a 4-bit layer holds two."""
    return sum(shape_of(w).numel() * (2 if hasattr(w, "quant_state") else 1) for w in weights)


def train_locally(
    config: TrainConfig, adjust: Callable[[WorkerContext], WorkerContext] = lambda context: context
) -> None:
    """`adjust` may swap the engine, the services or the comm. Then every worker calls this."""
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
    context = WorkerContext(tables=tables, hardware=hardware)
    services = with_local_services(Services(), job, hardware)
    context = adjust(replace(context, services=services))

    plan = run.plan(encode_here, lambda split, n, t: kept[split][n].append(t), context.comm.size)
    with (
        tracked(job, plan.run_id) if context.comm.is_rank0 else nullcontext(context.show) as report
    ):

        def show(record: Record) -> None:
            report(record)
            context.show(record)

        is_finished = run_worker(job, plan, replace(context, show=show))
    if is_finished and context.comm.is_rank0:
        run.finish()
