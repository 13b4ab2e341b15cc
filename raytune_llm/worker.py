"""One worker's part in a run: pick the stage, build the model and the learner, run the loop.

Nothing here needs Ray. A Ray job calls `run_worker` on each of its workers, and `train_locally`
calls it in this process.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import pyarrow as pa
import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.stages import RmConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.chat.load import as_trained
from raytune_llm.data.counts import CountingTables, RowCounts, Tables
from raytune_llm.data.stream import DatasetMix, ExampleStream
from raytune_llm.data.tables import encode_here
from raytune_llm.engines.base import Backend
from raytune_llm.engines.optimizers import LisaSchedule, OptimizerFactory
from raytune_llm.losses.preference import rm_loss
from raytune_llm.losses.terms import sft_loss
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import BaseModelCache, WeightAccess
from raytune_llm.models.budgets import micro_batch_tokens
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.kernels import use_liger
from raytune_llm.models.loading import load_trainable
from raytune_llm.models.model import Critic, LanguageModel, Model, RewardModel
from raytune_llm.models.saving import Saver
from raytune_llm.models.sequence_parallel import join_sequence_parallel_group
from raytune_llm.models.source import ModelSource
from raytune_llm.models.unsloth import load_with_unsloth
from raytune_llm.models.vision import require_tower
from raytune_llm.rl.distill import distill_stage
from raytune_llm.rl.grpo import grpo_stage
from raytune_llm.rl.ppo import ppo_stage
from raytune_llm.storage.location import Location
from raytune_llm.storage.outages import best_effort
from raytune_llm.training.auto_checkpointing import asking_for_checkpointing, settle_checkpointing
from raytune_llm.training.callbacks import StopRequested
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.dry_run import critic_tuning
from raytune_llm.training.evaluation import predict_loss, predict_scores
from raytune_llm.training.images import refusing_images
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.local_shares import find_local_shares
from raytune_llm.training.loop import Loop, OfflineTrainer
from raytune_llm.training.plan import Plan, log_counts
from raytune_llm.training.preference import PREFERENCE_STAGES
from raytune_llm.training.run import Run
from raytune_llm.training.run_folder import Record, RunFolder
from raytune_llm.training.services import Services, with_local_services
from raytune_llm.training.stop_token import load_with_stop_token, warn_if_unable_to_stop
from raytune_llm.training.trackers import tracked
from raytune_llm.training.trainer import Stage

log = logging.getLogger(__name__)

_OTHER_STAGES: dict[str, Callable[[Any, Job, Services], Stage]] = {
    **PREFERENCE_STAGES,
    "ppo": ppo_stage,
    "grpo": grpo_stage,
    "gkd": distill_stage,
}


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    """What a worker gets from its launcher. The defaults are for one process without Ray."""

    tables: Mapping[str, Sequence[Tables]]  # the encoded rows: by split, for each dataset
    hardware: Hardware
    comm: Communicator = field(default_factory=Communicator)
    backend: Backend = field(default_factory=Backend)
    services: Services = field(default_factory=Services)
    wait_for_services: Callable[[], object] = bool  # they may load while this model does
    on_record: Callable[[Record], None] = lambda record: None  # after each step, on rank 0
    on_micro_batch_size: Callable[[int], None] = lambda tokens: None  # once it is chosen
    should_pause: Callable[[], bool] = bool  # asked after each step
    should_stop: Callable[[], bool] = bool  # whether a callback has ended the run
    base_cache: BaseModelCache | None = None  # in a process that takes run after run
    gpu_share: float = 1  # deployments may have the rest of its GPU


def run_worker(job: Job, plan: Plan, context: WorkerContext) -> bool:
    """Returns whether the run finished; if not, it was paused at a checkpoint."""
    hardware = context.hardware
    # run.json keeps the user's config, so that a resumed run chooses anew.
    config = settle_checkpointing(job, plan, hardware, context.comm, context.gpu_share)
    settled = replace(job, config=config)
    shares = find_local_shares(settled, plan, hardware, context.comm.size, context.gpu_share)
    with (
        asking_for_checkpointing(job.config, config),
        closing(_local_services(context.services, job, hardware, shares)) as services,
    ):
        if isinstance(config, OnlineConfig) and config.offloading.waits_for_replicas:
            context.wait_for_services()
            if services.policy:
                services.policy.sleep()  # the last workers may have been lost during a rollout
        stage = make_stage(job, services)
        learner = make_learner(settled, stage, plan, context)
        return _run_stage(job, stage, learner, plan, context)


def _local_services(
    given: Services, job: Job, hardware: Hardware, shares: Mapping[str, float]
) -> Services:
    config = job.config
    if isinstance(config, OnlineConfig) and config.overlaps and config.sampler.cuda_graphs is None:
        # A capture fails if the trainer's thread synchronises, or draws random numbers, meanwhile.
        config = replace(config, sampler=replace(config.sampler, cuda_graphs=False))
    return with_local_services(given, replace(job, config=config), hardware, shares)


def make_stage(job: Job, services: Services) -> Stage:
    config = job.config
    if config.stage == "sft":
        return Stage(LanguageModel, job.token_loss() or sft_loss, OfflineTrainer, predict_loss)
    if config.stage == "pt":
        return Stage(LanguageModel, sft_loss, OfflineTrainer, predict_loss, _perplexity)
    if isinstance(config, RmConfig):
        loss = partial(rm_loss, centering=config.rm.center_rewards_coefficient)
        return Stage(RewardModel, loss, OfflineTrainer, predict_scores)
    return _OTHER_STAGES[config.stage](config, job, services)


def _perplexity(means: Metrics) -> Metrics:
    return {"perplexity": float(torch.tensor(means["loss"], dtype=torch.float64).exp())}


def _run_stage(
    job: Job, stage: Stage, learner: Learner, plan: Plan, context: WorkerContext
) -> bool:
    saver = make_saver(job, plan, learner)
    tables, streamed = dict(context.tables), RowCounts()
    if job.config.data.streaming:
        if refusal := job.image_refusal:
            tables["train"] = [partial(refusing_images, each, refusal) for each in tables["train"]]
        tables["train"] = [CountingTables(each, streamed) for each in tables["train"]]
    draws = [source.draw for source in job.sources["train"]]
    mix = DatasetMix(job.config, tables, draws, plan.held_out_by)
    rows = ExampleStream(mix, plan.rows_per_step, plan.index)
    folder = RunFolder(job.folder)
    loop = Loop(job.config, plan, stage, learner, rows, saver, folder, context.on_record)
    context.wait_for_services()
    if context.comm.is_rank0:
        folder.start(job, plan)
    try:
        is_finished = loop.run(context.should_pause, context.should_stop)
    finally:
        learner.engine.close()
        with best_effort():  # a run that fails still shows how far it got
            folder.flush()
    if is_finished and context.comm.is_rank0 and job.config.data.streaming:
        log_counts({"train, as far as it was read": streamed})
        folder.record_streamed(streamed)
    return is_finished


def make_saver(job: Job, plan: Plan, learner: Learner) -> Saver:
    return Saver(
        learner.model.network,
        job.model,
        as_trained(job.template, None if job.has_uncounted_rows else plan.counts.values()),
        job.config.stage,
        job.merged_adapters,
        saves_template=job.config.row_kind != "text",
    )


def make_learner(job: Job, stage: Stage, plan: Plan, context: WorkerContext) -> Learner:
    config, hardware = job.config, context.hardware
    model = _make_model(job, stage, plan.checkpoint, context)
    if any(each.images for each in plan.counts.values()):
        require_tower(model.decoder.tower)  # now, since the first image may be many steps away
    model.set_sequence_parallel(join_sequence_parallel_group(config.cluster.sequence_parallel_size))
    total_updates = plan.total_steps * config.updates_per_step(plan.global_batch_size)
    layers, interval = config.tuning.lisa_activated_layers, config.tuning.lisa_step_interval
    lisa = LisaSchedule(layers, interval, config.run.seed) if layers else None
    tokens = micro_batch_tokens(hardware.is_gpu, config, plan.longest_group)
    context.on_micro_batch_size(tokens)
    return Learner(
        model,
        OptimizerFactory(config.optimizer, total_updates, lisa),
        hardware=hardware,
        backend=context.backend,
        comm=context.comm,
        micro_batch_tokens=tokens,
    )


def _make_model(
    job: Job, stage: Stage, checkpoint: Location | None, context: WorkerContext
) -> Model:
    """The model to train, ready for its engine. A checkpoint's weights are loaded later."""
    config, forward, hardware = job.config, job.config.forward, context.hardware
    access = context.backend.weight_access(hardware)

    def load(tuning: TuningSettings) -> Network:
        torch.manual_seed(config.run.seed)  # for each load: a second must start as the first did
        return load_trainable(
            job.model, tuning, hardware, labels=job.labels, access=access, cache=context.base_cache
        )

    unsloth = load_with_unsloth(job.model, config, hardware) if forward.use_unsloth else None
    network = unsloth or load_with_stop_token(job, checkpoint, load, access)
    if config.evaluation.do_train and (bias := vars(unwrap(network)).pop("score_bias", 0)):
        log.warning("The value head's bias cannot be saved, so all scores move by %.3g.", -bias)
    if not config.uses_dropout:
        forward = replace(forward, neftune_noise_alpha=0.0)
    with access.as_in_training(network, hardware):
        with access.usable(network):
            model = stage.model(network, forward)
            warn_if_unable_to_stop(job, network)
        if not unsloth:
            model.fuse(access)  # before Liger, whose kernels replace ours
    for source in job.models["critic"]:
        model.critic = _make_critic(job, source, hardware, access, fuses=not unsloth)
    model.uses_dropout = config.uses_dropout

    if forward.gradient_checkpointing and not unsloth:
        for part in model.modules():
            if isinstance(part, Model):
                part.enable_gradient_checkpointing()
    if forward.enable_liger_kernel and unsloth:
        log.warning("`enable_liger_kernel` has no effect, because Unsloth has its own kernels.")
    elif forward.enable_liger_kernel:
        use_liger(unwrap(network), config.model, hardware)
    _log_size(model, hardware, access)
    return model


def _make_critic(
    job: Job, source: ModelSource, hardware: Hardware, access: WeightAccess, *, fuses: bool
) -> Critic:
    tuning = critic_tuning(job.config.tuning, source)
    network = load_trainable(source, tuning, hardware, labels=1, access=access)
    with access.as_in_training(network, hardware):
        with access.usable(network):
            critic = Critic(network)
        return critic.fuse(access) if fuses else critic


def _log_size(model: Model, hardware: Hardware, access: WeightAccess) -> None:
    def count(weights: Iterable[torch.Tensor]) -> int:
        # Each byte of a 4-bit layer holds two weights.
        return sum(access.shape(w).numel() * (1 + hasattr(w, "quant_state")) for w in weights)

    trained, total = count(model.trainable().values()), count(model.parameters())
    share, dtype = 100 * trained / total, str(hardware.dtype).removeprefix("torch.")
    log.info(
        "Training %s of %s weights (%.3g%%), in %s.", f"{trained:,}", f"{total:,}", share, dtype
    )


def train_locally(
    config: TrainConfig, adjust: Callable[[WorkerContext], WorkerContext] = lambda context: context
) -> None:
    """A whole run in this process, without Ray or DeepSpeed, for tests and benchmarks.

    `adjust` may swap the backend, the services or the communicator. With several workers, each
    calls this.
    """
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

    @cache
    def start() -> WorkerContext:
        """The services load once the rows have shown whether they need their vision towers."""
        services = _local_services(Services(), run.job, hardware, shares={})
        return adjust(WorkerContext(tables=tables, hardware=hardware, services=services))

    plan = run.plan(
        encode_here, lambda split, n, t: kept[split][n].append(t), lambda _: start().comm.size
    )
    job, context = run.job, start()
    tracking = (
        tracked(job, plan.run_id) if context.comm.is_rank0 else nullcontext(context.on_record)
    )
    with tracking as report:

        def on_record(record: Record) -> None:
            report(record)
            context.on_record(record)
            with suppress(StopRequested):
                run.callbacks(record)

        own = replace(context, on_record=on_record, should_stop=lambda: run.callbacks.wants_stop)
        is_finished = run_worker(job, plan, own)
    if is_finished and context.comm.is_rank0:
        run.finish()
