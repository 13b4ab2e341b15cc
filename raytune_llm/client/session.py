"""A worker's side of a `TrainingClient`: the learner of a run, with no loop around it.

Every worker gets the same calls. A `Refusal` is raised by all of them, and they go on. After any
other error a worker's state is unknown, and the driver replaces them all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from raytune_llm.client.groups import column_shapes
from raytune_llm.client.losses import Loss, PolicyLoss, StageLoss, UserLoss
from raytune_llm.config.client import ClientConfig
from raytune_llm.config.stages import DpoConfig, KtoConfig
from raytune_llm.data.groups import Group
from raytune_llm.errors import Refusal, UserError
from raytune_llm.generation.protocol import Request, Sample, Sampler
from raytune_llm.losses.grpo import GrpoLoss
from raytune_llm.losses.own import OwnLoss
from raytune_llm.losses.preference import PreferenceLoss, completion_sums
from raytune_llm.losses.terms import LossFn, Sum, Terms, sft_loss
from raytune_llm.models.batch import Batch
from raytune_llm.models.lineage import trained_token_ids
from raytune_llm.models.model import LanguageModel, Outputs
from raytune_llm.rl.offloading import GpuSharing
from raytune_llm.rl.weight_sync import publish_weights
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import require_shared
from raytune_llm.training.auto_checkpointing import asking_for_checkpointing, settle_checkpointing
from raytune_llm.training.checkpoints import Checkpointer, State
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.local_shares import find_local_shares
from raytune_llm.training.loop import OfflineTrainer, seed_step
from raytune_llm.training.plan import Plan
from raytune_llm.training.preference import PREFERENCE_STAGES, dpo_columns, kto_columns
from raytune_llm.training.reference import ReferenceCache, ReferencePolicy
from raytune_llm.training.run_folder import RunFolder
from raytune_llm.training.services import Services, load_reference, with_local_services
from raytune_llm.training.stop_token import with_tokens
from raytune_llm.training.trainer import Stage
from raytune_llm.worker import WorkerContext, make_learner, make_saver

T = TypeVar("T")

_STAGE = Stage(LanguageModel, sft_loss, OfflineTrainer)  # only its model is used


@contextmanager
def open_session(job: Job, plan: Plan, context: WorkerContext) -> Iterator["Session"]:
    config = settle_checkpointing(job, plan, context.hardware, context.comm, context.gpu_share)
    with (
        asking_for_checkpointing(job.config, config),
        closing(Session(replace(job, config=config), plan, context)) as session,
    ):
        yield session


@dataclass
class _Step:
    """What the calls since the last `optim_step` have been."""

    calls: int = 0
    coupled_by: str | None = None  # the loss, if it needs the whole step in one call


@dataclass
class _GuardedLoss:
    """A worker whose loss raises must still run its micro-batches, or the others would hang."""

    loss: LossFn
    errors: list[str] = field(default_factory=list)

    def __call__(self, outputs: Outputs, batch: Batch) -> Terms:
        if not self.errors:
            try:
                return self.loss(outputs, batch)
            except UserError as error:
                self.errors.append(str(error))
        assert outputs.log_probs is not None
        return Terms(Sum(0 * outputs.log_probs.sum(), "tokens"), {})


class Session:
    def __init__(self, job: Job, plan: Plan, context: WorkerContext) -> None:
        assert isinstance(job.config, ClientConfig)
        self._job, self._config, self._plan, self._context = job, job.config, plan, context
        self._comm, self._services = context.comm, context.services
        if self._services.policy and job.config.offloading.waits_for_replicas:
            self._services.policy.sleep()  # the last workers may have been lost while sampling
        if job.config.reference.is_own_model and not self._services.reference:
            reference = load_reference(job, context.hardware)
            self._services = replace(self._services, reference=reference)
        self._learner: Learner = make_learner(job, _STAGE, plan, context)
        self._saver = make_saver(job, plan, self._learner)
        self._reference = ReferencePolicy(self._learner, self._services.reference)
        self._learner.init_optimizer_state()
        self._caches: dict[float | None, ReferenceCache] = {}
        self._step = _Step()
        self._sharing: GpuSharing | None = None  # from the first `sample` on
        self._version: int | None = None  # of the sampler's weights, if they are the current ones

    def vocabulary(self) -> int:
        return self._learner.engine.whole_shape(self._model.head.weight)[0]

    def forward(
        self, groups: list[Group], temperature: float, of_reference: bool = False
    ) -> list[list[list[float]]]:
        self._model.head.temperature = temperature
        if of_reference:
            self._require_reference_at(temperature)
        forward = self._reference.forward if of_reference else self._learner.forward
        parts = [part for group in groups for part in self._learner.split(group)]
        found = (each.log_probs for part in forward(parts) for each in part)
        return [[next(found) for _ in group.completions] for group in groups]

    def forward_backward(
        self, groups: list[Group], loss: Loss, temperature: float | None, step: int
    ) -> None:
        """A loss with a `temperature` compares log-probs, and so runs without dropout."""
        loss_fn = _GuardedLoss(self._on_all(partial(self._build, loss, groups[0])))
        coupled_by = loss.name if _couples_step(loss, loss_fn.loss) else None
        if self._step.calls and (name := coupled_by or self._step.coupled_by):
            raise Refusal(
                f"The loss {name} compares the groups of a step with each other. Pass them all in "
                "one call, and then call `optim_step`."
            )
        if not self._step.calls:
            seed_step(self._config.run.seed, step, self._comm.rank)
        self._model.head.temperature = temperature or 1.0
        self._model.uses_dropout = temperature is None
        groups = self._prepared(groups, loss, loss_fn.loss, temperature or 1.0)
        refusal = None
        try:
            self._learner.forward_backward(groups, loss_fn)
        except Refusal as error:
            refusal = error
        if errors := [each for own in self._comm.all_gather(loss_fn.errors) for each in own]:
            self._learner.discard_gradient()
            self._step = _Step()
            raise Refusal(
                f"{errors[0]}\nThe gradient of all calls since the last `optim_step` is discarded. "
                "The weights and the optimiser are as they were."
            )
        if refusal:
            raise refusal
        self._step = _Step(self._step.calls + 1, coupled_by)

    def optim_step(self, learning_rate: float) -> Metrics:
        metrics = self._learner.optim_step(learning_rate)
        self._step, self._version = _Step(), None
        return metrics

    def sample(self, requests: list[list[Request]]) -> list[list[Sample]]:
        """For each prompt's requests. Each worker samples its share of the prompts."""
        sampler = self._services.policy or self._on_all(self._load_sampler)
        self._sharing = self._sharing or GpuSharing(
            self._config if self._config.samples else self._config.with_local_sampler(),
            self._learner,
            sampler,
        )
        if self._version is None:
            self._version = publish_weights(self._learner, sampler)
        own = self._comm.shard(requests)
        flat = [request for each in own for request in each]
        with self._sharing.sampling():
            samples = iter(self._on_all(partial(sampler.sample, flat, self._version)))
        if self._config.offloading.sampler.frees_weights:
            self._version = None
        return self._comm.unshard([[next(samples) for _ in each] for each in own])

    def require_saveable(self, folder: Location, token: str) -> None:
        self._on_all(partial(require_shared, folder, token))
        if not self._learner.is_finite():
            raise Refusal(
                "The model's output is no longer finite, so it is not saved. `load` an earlier "
                "save, and lower the learning rate."
            )

    def save(self, folder: Location, state: State) -> None:
        """A checkpoint, and then the model at the top of the folder."""
        checkpoints = Checkpointer(self._learner, self._saver, RunFolder(folder))
        try:
            with closing(checkpoints.uploads) as uploads:
                checkpoints.save(state)
                checkpoints.save_model()
                uploads.finish()
        except (UserError, OSError) as error:
            if self._comm.size > 1:  # the others may be waiting in a collective
                raise
            raise Refusal(str(error)) from None

    def load(self, checkpoint: Location, weights_only: bool) -> None:
        self._learner.load(checkpoint, weights_only=weights_only)
        self._version = None

    def close(self) -> None:
        self._services.close()
        self._learner.engine.close()

    @property
    def _model(self) -> LanguageModel:
        assert isinstance(self._learner.model, LanguageModel)
        return self._learner.model

    def _build(self, loss: Loss, first: Group) -> LossFn:
        match loss:
            case PolicyLoss():
                return GrpoLoss(loss.settings, self._config.rollout.max_completion_length)
            case StageLoss(config=config, functions=functions):
                job = replace(self._job, functions=functions)
                return PREFERENCE_STAGES[config.stage](config, job, Services()).loss
            case UserLoss():
                return OwnLoss.tried(loss.function, column_shapes(first, first.completions[0]))
        return sft_loss

    def _prepared(
        self, groups: list[Group], loss: Loss, loss_fn: LossFn, temperature: float
    ) -> list[Group]:
        """With the reference's columns, and in parts that fit a micro-batch if the loss allows."""
        if isinstance(loss, StageLoss):
            if loss.config.compares_log_probs:
                self._require_reference_at(temperature)
            if isinstance(loss.config, KtoConfig):
                cache = self._cache(None, completion_sums)
                return kto_columns(loss.config, self._learner, cache, groups)
            if isinstance(loss.config, DpoConfig):
                assert isinstance(loss_fn, PreferenceLoss)
                cache = self._cache(loss_fn.excess_weight, loss_fn.totals)
                return dpo_columns(loss_fn, self._learner, cache, groups)
            return groups
        if isinstance(loss, PolicyLoss):
            if loss.settings.beta and "reference_log_probs" not in groups[0].completions[0].columns:
                found = zip(groups, self.forward(groups, temperature, True), strict=True)
                groups = [g.with_token_column("reference_log_probs", each) for g, each in found]
            if loss.settings.loss.couples_group:
                return groups
        return [part for group in groups for part in self._learner.split(group)]

    def _cache(self, key: float | None, total: Callable[[Sequence[Any]], Any]) -> ReferenceCache:
        return self._caches.setdefault(key, ReferenceCache(self._reference, total))

    def _require_reference_at(self, temperature: float) -> None:
        if self._reference.model and temperature != self._config.rollout.temperature:
            raise Refusal(
                f"`ref_model` scores at the client's `temperature`, and this call needs "
                f"{temperature:g}. Give the client that one."
            )

    def _load_sampler(self) -> Sampler:
        """Its network must be the trainer's, which may also train the stop token."""
        job, context = self._job, self._context
        job = replace(job, config=self._config.with_local_sampler())
        size = self._comm.size
        shares = find_local_shares(job, self._plan, context.hardware, size, context.gpu_share)
        adapter = getattr(self._model.network, "active_peft_config", None)
        if adapter and not job.model.continues_adapter(job.config.tuning):
            tuning = with_tokens(job, sorted(trained_token_ids(vars(adapter))))
            job = replace(job, config=replace(job.config, tuning=tuning))
        with torch.random.fork_rng([context.hardware.device] * context.hardware.is_gpu):
            self._services = with_local_services(self._services, job, context.hardware, shares)
        assert self._services.policy
        return self._services.policy

    def _on_all(self, work: Callable[[], T]) -> T:
        """Do something that makes no collective. A mistake on any worker is refused by all."""
        result: Any = None
        mistake = None
        try:
            result = work()
        except UserError as error:
            mistake = str(error)
        if found := next(filter(None, self._comm.all_gather(mistake)), None):
            raise Refusal(found)
        return result


def _couples_step(loss: Loss, loss_fn: LossFn) -> bool:
    if isinstance(loss, StageLoss) and isinstance(loss.config, KtoConfig):
        return loss.config.kto.pref_loss == "kto"  # by its baseline
    return isinstance(loss_fn, PreferenceLoss) and loss_fn.sorts
