"""Whether a run on a GPU uses gradient checkpointing, where the user has not said.

It costs about a third of the speed, and a smaller micro-batch costs little. So it is off if the
estimate fits without it, in the default micro-batch or in a smaller one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import peft

from raytune_llm.config.online_stages import OnlineConfig, PpoConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.memory.estimate import USABLE, Device
from raytune_llm.memory.need import GIB, PROCESS
from raytune_llm.memory.worker import WorkerEstimate, longest_possible
from raytune_llm.models.adapters import Network
from raytune_llm.models.budgets import LOCAL_GPU_SHARE, micro_batch_tokens
from raytune_llm.models.source import ModelSource

_MIN_TOKENS = 4096  # in a micro-batch; with fewer, a large GPU waits for the host
_MARGIN = 1.4  # on the activations, whose estimate is within about 30%
# The estimate leaves out what other tuners keep, such as DoRA's outputs or dropout's masks.
_MARGIN_OF_OTHER_TUNERS = 3.0


class Checkpointing(NamedTuple):
    is_on: bool
    reason: str
    tokens: int | None = None  # in a micro-batch, if it is off
    needed: float = 0  # bytes, if it is off

    def describe(self) -> str:
        if self.is_on:
            return f"Gradient checkpointing is on: {self.reason}."
        return (
            f"Gradient checkpointing is off, with up to {self.tokens:,} tokens a micro-batch: "
            f"{self.reason}."
        )

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        tokens = self.tokens or config.batch.max_tokens_per_pass
        return replace(
            config,
            forward=replace(config.forward, gradient_checkpointing=self.is_on),
            batch=replace(config.batch, max_tokens_per_pass=tokens),
        )


def choose_checkpointing(
    config: TrainConfig,
    models: Mapping[str, Sequence[ModelSource]],
    network: Network,
    device: Device,
    longest: int,
) -> Checkpointing:
    """`network` is the tuned meta model, and `longest` the tokens of the data's longest group."""
    worker = WorkerEstimate.of(config, models, network, device, longest)
    if not device.capacity:
        return Checkpointing(True, "the GPU's size is not known (see `device_memory`)")
    if uncounted := _uncounted_part(worker):
        return Checkpointing(True, f"the memory estimate does not cover {uncounted}")
    longest, room = longest_possible(config, longest), _room(worker)
    margin = _MARGIN if _is_plain(network, config) else _MARGIN_OF_OTHER_TUNERS
    for tokens in _micro_batch_sizes(config, longest):
        # A step of long rows fills its micro-batches, however small a typical one is.
        full = tokens * config.cluster.sequence_parallel_size
        load = worker.load._replace(longest_group=longest, step=full)
        off = Checkpointing(False, "", tokens)
        parts = replace(worker, config=off.applied_to(config), load=load).footprint()
        needed = sum(parts) + (margin - 1) * parts.activations
        figures = f"up to {needed / GIB:.1f} GiB, and has {room / GIB:.1f}"
        if needed <= room:
            return off._replace(reason=f"a worker needs {figures}", needed=needed)
    return Checkpointing(True, f"without it a worker would need {figures}")


def _uncounted_part(worker: WorkerEstimate) -> str | None:
    config = worker.config
    if config.forward.use_unsloth:
        return "Unsloth"
    if config.model.flash_attn == "disabled" or worker.shape.has_own_attention:
        return "this model's attention"
    if isinstance(config, PpoConfig) and config.ppo.critic == "reward_model":
        return "the training of a separate critic"
    if worker.shape.vision and any(layer.trained for layer in worker.shape.vision.layers):
        return "the training of a vision tower closely"
    return None


def _micro_batch_sizes(config: TrainConfig, longest: int) -> Iterator[int]:
    """From the largest down."""
    yield (tokens := micro_batch_tokens(True, config))
    least = max(_MIN_TOKENS, math.ceil(longest / config.cluster.sequence_parallel_size))
    while tokens > least and not config.batch.max_tokens_per_pass:
        yield (tokens := max(tokens // 2, least))


def _room(worker: WorkerEstimate) -> float:
    """The bytes for the worker's footprint. A sampler that stays awake fills its share."""
    config, total, share = worker.config, worker.device.capacity or 0, worker.device.share
    room = min(USABLE * share * total, share * total - PROCESS)
    for role in config.samplers if isinstance(config, OnlineConfig) else ():
        if role not in config.deployed and not worker.offloading.sampler.frees_cache:
            need = worker.roles[role]  # the footprint has its weights, and its smallest cache
            room -= max(LOCAL_GPU_SHARE * total - need.weights - need.cache, 0)
    return max(room, 0)


def _is_plain(network: Network, config: TrainConfig) -> bool:
    """Whether it has no adapter but a LoRA without DoRA or dropout."""
    return all(
        type(each) is peft.LoraConfig
        and not (each.use_dora or (each.lora_dropout and config.uses_dropout))
        for each in getattr(network, "peft_config", {}).values()
    )
