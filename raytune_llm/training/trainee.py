"""The model that a worker trains, ready for its engine."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import BaseModelCache
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.kernels import use_liger
from raytune_llm.models.loading import Sharding, load_trainable
from raytune_llm.models.model import Critic, Model
from raytune_llm.models.sharding import shape_of
from raytune_llm.models.source import ModelSource
from raytune_llm.models.unsloth import load_with_unsloth
from raytune_llm.storage.location import Location
from raytune_llm.training.job import Job
from raytune_llm.training.stages import Stage
from raytune_llm.training.stop_token import load_able_to_stop, warn_if_unable_to_stop

log = logging.getLogger(__name__)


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
