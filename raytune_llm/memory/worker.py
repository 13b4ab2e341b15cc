"""The peak memory of a training worker, above that of an idle process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.config.sampling import Offloading
from raytune_llm.config.train_config import TrainConfig, zero_config
from raytune_llm.memory.estimate import (
    BYTES_PER_LOGIT,
    Device,
    ModelSize,
    Quantized,
    Sampling,
    layer_bytes,
    quantized_of,
    tower_work,
    weight_bytes,
)
from raytune_llm.memory.need import Need
from raytune_llm.memory.shape import LayerShape, ModelShape
from raytune_llm.models.adapters import Network
from raytune_llm.models.budgets import logit_rows, micro_batch_tokens
from raytune_llm.models.source import ModelSource

# Measured on a CPU: the factor that heap fragmentation adds, and the kernels' own buffers.
_MOST_GATHERED = 10**9  # weights that ZeRO-3 prefetches, by DeepSpeed's default
_CPU_SLACK = 1.4
_CPU_BUFFERS = 150 * 2**20


class Footprint(NamedTuple):
    """A worker's peak memory, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float


class Workload(NamedTuple):
    """The size of the data on one worker."""

    longest_group: int  # in tokens
    step: int  # in tokens


def longest_possible(config: TrainConfig, longest: int) -> int:
    """The most tokens that one micro-batch must hold. `longest` is the data's, with one turn."""
    limit = config.length.cutoff_len
    if not isinstance(config, OnlineConfig):
        return limit * (2 if "pair" in config.row_kind else 1) if config.data.streaming else longest
    is_unseen = config.data.streaming or config.turns.has_episodes
    prompt = limit if is_unseen else longest - config.completion_budget
    if not isinstance(config, GrpoConfig):
        return prompt + config.max_sampled_tokens
    sampled = config.groups.num_generations * config.max_sampled_tokens
    # See `Group.split_completions` for how far a group can be split.
    least = sampled if config.grpo.loss.couples_group else min(prompt, sampled)
    return prompt + max(least, config.max_sampled_tokens)


@dataclass(frozen=True)
class WorkerEstimate:
    config: TrainConfig
    shape: ModelShape
    quantized: Quantized | None
    device: Device
    load: Workload
    others: Mapping[str, Sequence[ModelSize]]  # by role, the models that are not the policy's own
    longest_row: int  # with a sampled completion
    positions: int | None  # the model's limit

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        models: Mapping[str, Sequence[ModelSource]],
        network: Network,
        device: Device,
        longest: int,
        step: int = 0,
    ) -> "WorkerEstimate":
        """`network` is the tuned meta model. `longest` group and `step` are in tokens."""
        (model,) = models["policy"]
        shape, load = ModelShape.of(network, model), Workload(longest, step // device.workers)
        others = {
            role: [ModelSize.of(source) for source in models[role] if source is not model]
            for role in (*config.roles, "critic")
            if role in models
        }
        return cls(
            config, shape, quantized_of(model), device, load, others, longest, model.positions
        )

    @cached_property
    def roles(self) -> dict[str, Need]:
        """What a replica of each role needs, or its models inside a worker."""
        config, found = self.config, {}
        for role in (role for role in config.roles if role in self.others):
            needs = []
            for model in self.others[role] or [self._own]:
                if role != "policy":
                    needs.append(model.need(self.device, self.longest_row))
                if isinstance(config, OnlineConfig) and role in config.samplers:
                    need = self._sampler_need(model, role)
                    needs.append(need._replace(weights=0) if needs else need)  # a teacher's are one
            found[role] = reduce(Need.beside, needs)
        return found

    @property
    def _own(self) -> ModelSize:
        return ModelSize(self.shape, self.quantized)

    @property
    def sequences_per_step(self) -> int:
        """Over all workers."""
        config, batch = self.config, self.config.batch
        default = batch.per_device_train_batch_size * batch.gradient_accumulation_steps
        size = batch.global_batch_size or default * self.device.workers
        if isinstance(config, GrpoConfig):
            return config.completions_per_step(size)
        return config.rows_per_step(size)

    def _sampler_need(self, model: ModelSize, role: str) -> Need:
        config, row = self.config, self.longest_row
        assert isinstance(config, OnlineConfig)
        samplers = config.deployed[role].fewest if role in config.deployed else self.device.workers
        sequences = math.ceil(self.sequences_per_step / samplers)
        sequences = min(sequences, config.sampler.sequences(self.device.is_gpu))
        group = config.groups.num_generations if isinstance(config, GrpoConfig) else 1
        prompts = math.ceil(sequences / group) * (row - config.completion_budget)
        limit = config.max_sequence_tokens
        tokens = prompts + sequences * config.max_sampled_tokens
        sampling = Sampling(config.sampler, min(limit, self.positions or limit), sequences, tokens)
        return model.need(self.device, row, sampling)

    @property
    def offloading(self) -> Offloading:
        """On a CPU there is nowhere to offload to."""
        config = self.config
        if isinstance(config, OnlineConfig) and self.device.is_gpu:
            return config.offloading
        return Offloading()

    @property
    def tokens(self) -> int:
        """The tokens in the largest micro-batch."""
        budget = micro_batch_tokens(self.device.is_gpu, self.config, self.load.longest_group)
        parallel = self.config.cluster.sequence_parallel_size
        return max(min(budget, self.load.step // parallel), self.load.longest_group // parallel)

    @property
    def uses_checkpointing(self) -> bool:
        asked = self.config.forward.gradient_checkpointing
        return self.device.is_gpu if asked is None else asked

    def footprint(self) -> Footprint:
        """At its peak: while it trains, or while one of the models inside it runs."""
        local = [role for role in self.roles if role not in self.config.deployed]
        return max(map(self.while_running, (None, *local)), key=sum)

    def while_running(self, role: str | None) -> Footprint:
        """While that role samples or scores, here or in a replica. None is for training."""
        config, off = self.config, self.offloading
        trained = [each._trained() for each in (self, *self._critics)]
        weights, gradients, state, activations = map(math.fsum, zip(*trained, strict=True))
        if role and not config.overlaps:
            activations = 0
        if role == "policy":
            weights, state = weights * (not off.model), state * (not off.optimizer)
        weights += self._teachers_head
        leaves = {"policy": off.sampler.frees_weights, "teacher": off.teacher}
        for name, need in self.roles.items():
            if name == role and name not in config.deployed:
                weights, activations = weights + need.weights + need.cache, activations + need.work
            elif name not in config.deployed:
                weights += need.weights * (not leaves.get(name))
                weights += need.cache * (not off.sampler.frees_cache)
        return Footprint(weights, gradients, state, activations)

    @property
    def _teachers_head(self) -> int:
        """In gkd, a worker has a copy of it, unless the teacher is inside it and stays there."""
        config = self.config
        if not (isinstance(config, GkdConfig) and "teacher" in self.roles):
            return 0
        shape = (self.others["teacher"] or [self._own])[0].shape
        is_copied = "teacher" in config.deployed or self.offloading.teacher
        return shape.vocabulary * shape.hidden * self.device.itemsize * is_copied

    @property
    def offloaded(self) -> float:
        """The bytes in RAM that would else be on GPUs: this worker's, and its part of replicas'."""
        off, roles, found = self.offloading, self.roles, 0.0
        for each in (self, *self._critics):
            here = each._trained()
            found += sum(each._trained(offloads=False)) - sum(here)
            found += here.weights * off.model + here.optimizer * off.optimizer
        for role, leaves in (("policy", off.sampler.frees_weights), ("teacher", off.teacher)):
            deployed = self.config.deployed.get(role)
            copies = deployed.fewest / self.device.workers if deployed else 1
            found += roles[role].weights * copies if leaves and role in roles else 0
        return found

    @property
    def _critics(self) -> list["WorkerEstimate"]:
        """PPO's separate critic has a LoRA, or is tuned fully if the policy has no adapter."""
        tuning, found = self.config.tuning, []
        for shape, quantized, _ in self.others.get("critic", ()):
            is_full = not (tuning.makes_adapter or quantized)
            tuned = shape if is_full else shape.with_lora(tuning.lora_rank or 8)
            found.append(replace(self, shape=replace(tuned, vocabulary=1), quantized=quantized))
        return found

    def _trained(self, offloads: bool = True) -> Footprint:
        config, device, shape = self.config, self.device, self.shape
        zero = zero_config(config)["zero_optimization"]
        shards = [device.workers if zero["stage"] >= stage else 1 for stage in range(4)]
        weights = weight_bytes(shape, self.quantized, device)
        if config.compares_log_probs and "reference" not in config.roles:
            weights += shape.trained * device.itemsize  # as they were at the start
        resting = self._resting_layers()
        trained = shape.trained - sum(layer.trained for layer in resting)
        matrices = shape.total("trained_matrices") - sum(each.trained_matrices for each in resting)
        # A micro-batch's gradients, and their sum over the step in fp32.
        gradients = trained * (device.itemsize / shards[2] + 4 / shards[1])
        state = self._state_bytes(trained, matrices) / shards[1]
        if device.is_gpu and offloads:  # on a CPU there is nowhere to offload to
            weights *= _stays_on_device(zero, "offload_param")
            gradients, state = (
                _stays_on_device(zero, "offload_optimizer") * n for n in (gradients, state)
            )
        elif not device.is_gpu and device.itemsize < 4:
            state += 4 * (shape.trained - trained)  # the masters of the layers at rest
        weights, activations = weights / shards[3], self._activations()
        if shards[3] > 1:  # a layer's experts are gathered whole, and are large
            weights += max((layer.experts for layer in shape.layers), default=0) * device.itemsize
        if device.is_gpu and zero["stage"] >= 2:
            activations += self._held_whole(zero) * device.itemsize
        return Footprint(weights, gradients, state, activations)

    def _held_whole(self, zero: dict[str, Any]) -> int:
        """The gradients of the head and a layer; under ZeRO-3 also the weights that it gathers."""
        layers, head = self.shape.layers, self.shape.vocabulary * self.shape.hidden
        largest_trained = max((layer.trained for layer in layers), default=0)
        gradients = head * self.shape.trains_embeddings + largest_trained
        if zero["stage"] < 3:
            return gradients
        in_use = head + 2 * max((layer.weights - layer.experts for layer in layers), default=0)
        ahead = min(self.shape.weights, int(zero.get("stage3_max_live_parameters", _MOST_GATHERED)))
        return gradients + max(in_use, ahead if self.device.workers > 1 else 0)

    def _resting_layers(self) -> list[LayerShape]:
        """Those that LISA does not train while it has drawn the largest."""
        drawn = self.config.tuning.lisa_activated_layers
        return sorted(self.shape.layers, key=lambda layer: layer.trained)[:-drawn] if drawn else []

    def _state_bytes(self, trained: int, matrices: int) -> float:
        """The fp32 masters, and AdamW's two moments or what replaces them for the matrices."""
        settings = self.config.optimizer
        moments = 2 if settings.optim == "adamw_8bit" else 8
        of_matrices = 4 if settings.use_muon else 0 if settings.use_galore else moments
        return 4 * trained + (trained - matrices) * moments + matrices * of_matrices

    @property
    def _has_fused_lora(self) -> bool:
        tuning = self.config.tuning
        is_plain = not (tuning.use_dora or tuning.lora_dropout or tuning.peft_config)
        is_whole = not self.quantized and zero_config(self.config)["zero_optimization"]["stage"] < 3
        return tuning.finetuning_type == "lora" and is_plain and is_whole

    def _activations(self) -> float:
        shape, device = self.shape, self.device
        # The backward pass ends at the first layer that is trained.
        first = next((n for n, layer in enumerate(shape.layers) if layer.trained), 0)
        trains_input = shape.trains_embeddings or (shape.vision and shape.vision.is_trained)
        reached = shape.layers[0 if trains_input else first :]
        row = self.load.longest_group
        sizes = [layer_bytes(layer, device, row, self._has_fused_lora) for layer in reached]
        inputs = len(reached) * shape.hidden * device.itemsize
        kept = inputs if self.uses_checkpointing else sum(sizes)
        rows = min(logit_rows(shape.vocabulary, device.is_gpu), self.tokens)
        logits = rows * shape.vocabulary * BYTES_PER_LOGIT["training"] * (self.config.stage != "rm")
        states = self.tokens * (kept + max(sizes, default=0))
        # The tower runs before the decoder, and its backward pass after the decoder's.
        states = self._kept_by_tower() + max(states, tower_work(shape, device, row))
        return logits + (states if device.is_gpu else _CPU_SLACK * states + _CPU_BUFFERS)

    def _kept_by_tower(self) -> float:
        """For the backward pass, if every token of a micro-batch is an image's."""
        vision, device = self.shape.vision, self.device
        if not (vision and any(layer.trained for layer in vision.layers)):
            return 0
        inputs = len(vision.layers) * vision.hidden * device.itemsize
        whole = sum(layer_bytes(layer, device, self.load.longest_group) for layer in vision.layers)
        # Every worker of a sequence-parallel group runs the tower on all of the images.
        tokens = self.tokens * self.config.cluster.sequence_parallel_size
        kept = vision.pixels * device.itemsize + (inputs if self.uses_checkpointing else whole)
        return tokens * vision.patches * kept


def _stays_on_device(zero: dict[str, dict[str, str]], key: str) -> bool:
    return zero.get(key, {}).get("device", "none") == "none"
