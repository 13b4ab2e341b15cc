"""The peak memory of a worker and of a deployment, above that of an idle process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.config.sampling import Offloading, SamplerSettings
from raytune_llm.config.train_config import TrainConfig, zero_config
from raytune_llm.memory.need import PROCESS, Need
from raytune_llm.memory.shape import LayerShape, ModelShape
from raytune_llm.models.adapters import Network
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.budgets import KEYS_WITH_KEPT_SCORES, logit_rows, micro_batch_tokens
from raytune_llm.models.source import ModelSource
from raytune_llm.models.stored_formats import stored_settings

USABLE = 0.9  # of a device's memory; the rest goes to the process itself, and to fragmentation


class Device(NamedTuple):
    """What an estimate is for."""

    is_gpu: bool
    dtype: str
    workers: int
    capacity: float | None  # bytes for each worker; None if that is not known
    share: float = 1  # of its GPU; deployments may have the rest

    @property
    def itemsize(self) -> int:
        """Bytes per number in the compute dtype."""
        return 4 if self.dtype == "float32" else 2


_BYTES_PER_QUANTIZED = {4: 0.53, 8: 1.0}  # with the scales
# Measured on a CPU: the factor that heap fragmentation adds, and the kernels' own buffers.
_CPU_SLACK = 1.4
_CPU_BUFFERS = 150 * 2**20
_SCAN_CHUNK = {False: 32, True: 64}  # by `is_gpu`: a scan keeps its state after so many tokens
_BYTES_PER_LOGIT = {"training": 12, "scoring": 6, "sampling": 16}  # with its copies in fp32
USEFUL_TOKENS, _USEFUL_SEQUENCES = 8192, 8  # a sampler whose caches hold fewer hardly batches
_UNUSED_BY_VLLM = 0.1  # of its share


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


class Sampling(NamedTuple):
    """What one sampler is asked for."""

    settings: SamplerSettings
    longest: int  # the tokens of a sequence that it must be able to hold
    sequences: int  # at once
    tokens: int  # of all those


class Quantized(NamedTuple):
    bits: int
    has_experts: bool = False  # GPTQ and AWQ store each expert as linear layers


def quantized_of(source: ModelSource) -> Quantized | None:
    """None for a checkpoint that is dequantised as it loads."""
    if source.quantization:
        return Quantized(source.quantization.bits)
    if not source.stored_quantization:
        return None
    stored = stored_settings(source.load_config())
    bits = 8 if stored.get("bits") == 8 or stored.get("load_in_8bit") else 4
    return Quantized(bits, source.stored_quantization != "bitsandbytes")


def weight_bytes(shape: ModelShape, quantized: Quantized | None, device: Device) -> float:
    if not quantized:
        return shape.weights * device.itemsize
    narrow = shape.linear + shape.total("experts") * quantized.has_experts
    saved = narrow * (device.itemsize - _BYTES_PER_QUANTIZED[quantized.bits])
    return shape.weights * device.itemsize - saved


def cache_bytes(shape: ModelShape, device: Device, tokens: int, sequences: int) -> int:
    """The sampler's KV cache, and its pool of recurrent and convolutional states."""
    per_token = sum(map(shape.total, ("keys", "values", "indexer"))) * device.itemsize
    per_sequence = shape.total("conv_state") * device.itemsize + shape.total("recurrent_state") * 4
    return tokens * per_token + sequences * per_sequence


class ModelSize(NamedTuple):
    shape: ModelShape
    quantized: Quantized | None
    is_classifier: bool = False

    @classmethod
    def of(cls, source: ModelSource) -> "ModelSize":
        shape = ModelShape.of(load_meta_model(source, source.labels))
        return cls(shape, quantized_of(source), bool(source.labels))

    def need(self, device: Device, row: int, sampling: Sampling | None = None) -> Need:
        """To score rows of up to `row` tokens, a micro-batch at a time, or else to sample."""
        shape, is_gpu = self.shape, device.is_gpu
        weights = weight_bytes(shape, self.quantized, device)
        per_token = max((layer_bytes(each, device, row) for each in shape.layers), default=0)
        parts = (shape.vocabulary * shape.hidden, *(layer.weights for layer in shape.layers))
        need = Need(weights, largest_part=max(parts) * weights / shape.weights)
        if not sampling:
            logits = logit_rows(shape.vocabulary, is_gpu) * shape.vocabulary
            logits *= _BYTES_PER_LOGIT["scoring"] * (not self.is_classifier)
            return need._replace(work=max(micro_batch_tokens(is_gpu), row) * per_token + logits)

        settings, longest, sequences, tokens = sampling
        if not (is_gpu or self.quantized) and device.dtype == "bfloat16":  # a packed copy
            weights += (shape.weights - shape.total("experts")) * device.itemsize
        is_vllm = settings.infer_backend == "vllm"
        given = None if is_vllm else settings.kv_cache_tokens
        least = given or max(longest, min(tokens, USEFUL_TOKENS))
        running = settings.max_num_seqs or min(sequences, _USEFUL_SEQUENCES)
        rows = settings.sequences(is_gpu) if is_vllm else sequences  # it warms up with them all
        logits = rows * shape.vocabulary * _BYTES_PER_LOGIT["sampling"]
        if is_vllm and "tensor_parallel_size" not in settings.vllm_config:
            heads = ((layer.heads, layer.key_heads) for layer in shape.layers if layer.key_heads)
            need = need._replace(heads=frozenset(heads))
        if is_vllm:  # its engine is a second process
            weights += max(_UNUSED_BY_VLLM * weights, PROCESS)
        return need._replace(
            weights=weights,
            work=settings.chunk(is_gpu) * per_token + logits,
            cache=cache_bytes(shape, device, least, running),
            full_cache=cache_bytes(
                shape, device, given or max(least, tokens), max(running, sequences)
            ),
        )


def longest_possible(config: TrainConfig, longest: int) -> int:
    """The most tokens that one micro-batch must hold. `longest` is the data's, with one turn."""
    limit = config.length.cutoff_len
    if not isinstance(config, OnlineConfig):
        return limit * (2 if "pair" in config.row_kind else 1) if config.data.streaming else longest
    is_unseen = config.data.streaming or config.turns.multi_turn_scheduler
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
        shape, load = ModelShape.of(network), Workload(longest, step // device.workers)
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
        limit = config.length.cutoff_len + config.max_sampled_tokens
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
            activations += self._held_whole(zero["stage"]) * device.itemsize
        return Footprint(weights, gradients, state, activations)

    def _held_whole(self, stage: int) -> int:
        """The gradients of the head and a layer; under ZeRO-3 also the head and two layers."""
        layers, head = self.shape.layers, self.shape.vocabulary * self.shape.hidden
        gathers = stage == 3
        each = (2 * gathers * (layer.weights - layer.experts) + layer.trained for layer in layers)
        return head * (gathers + self.shape.trains_embeddings) + max(each, default=0)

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
        reached = shape.layers[0 if shape.trains_embeddings else first :]
        row = self.load.longest_group
        sizes = [layer_bytes(layer, device, row, self._has_fused_lora) for layer in reached]
        inputs = len(reached) * shape.hidden * device.itemsize
        kept = inputs if self.uses_checkpointing else sum(sizes)
        rows = min(logit_rows(shape.vocabulary, device.is_gpu), self.tokens)
        logits = (
            rows * shape.vocabulary * _BYTES_PER_LOGIT["training"] * (self.config.stage != "rm")
        )
        states = self.tokens * (kept + max(sizes, default=0))
        return logits + (states if device.is_gpu else _CPU_SLACK * states + _CPU_BUFFERS)


def layer_bytes(layer: LayerShape, device: Device, row: int, fused_lora: bool = False) -> float:
    """The bytes that a token in a `row` of tokens leaves in a layer for the backward pass.

    `fused_lora` is for a plain LoRA without dropout, on a base that is whole and not quantised.
    """
    itemsize = device.itemsize
    norms = 2 * layer.norms * itemsize  # their inputs and outputs
    if device.is_gpu:  # its kernel takes a key and a value for each query
        attention = 2.0 * (layer.queries + layer.outputs) * itemsize
    else:  # in fp32
        attention = (layer.queries + layer.keys + layer.values + layer.outputs) * 4
        attention += layer.outputs * itemsize
    # On a CPU, blocks of queries skip most of the scores that the mask would hide.
    keys = min(row, KEYS_WITH_KEPT_SCORES)
    attention += layer.scores * keys * (4 + itemsize) * (1 if device.is_gpu else 0.6)
    # A gated MLP has three projections. It keeps the outputs of two, and their product unless a
    # fused LoRA computes that again. Experts are not fused, and also keep the activation's output.
    kept = 4 if layer.routed else 2 if fused_lora else 3
    feed_forward = (layer.other * kept / 3 + 2 * layer.routed) * itemsize
    # Measured: the numbers that a scan, or a convolution alone, keeps for each projected one.
    mixer = layer.mixer * (4.5 if layer.recurrent_state else 2.3) * itemsize
    mixer += layer.recurrent_state / _SCAN_CHUNK[device.is_gpu] * itemsize
    return norms + attention + feed_forward + mixer


def _stays_on_device(zero: dict[str, dict[str, str]], key: str) -> bool:
    return zero.get(key, {}).get("device", "none") == "none"
