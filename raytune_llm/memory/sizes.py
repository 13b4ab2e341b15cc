"""The sizes that the planner places: a run's, under its config or under a change of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from raytune_llm.config.cluster import DeploymentSettings
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.memory.estimate import Device, ModelSize, Quantized, Sampling
from raytune_llm.memory.need import USUAL_REQUEST, Need, Turns, with_headroom
from raytune_llm.memory.worker import Footprint, WorkerEstimate, Workload, longest_possible
from raytune_llm.models.budgets import LOCAL_GPU_SHARE
from raytune_llm.models.source import ModelSource

Keys = dict[str, Any]

# The options that quantise the models of a role.
BITS_OF_ROLES = {
    "reward": "reward_model_quantization_bit",
    "critic": "reward_model_quantization_bit",
    "reference": "ref_model_quantization_bit",
}
_MIN_TOKENS = 512  # in a micro-batch; fewer would save next to nothing
_MOST_LOCAL_SHARE = 0.99  # with 1, a sampler would take the GPU for its own, and never sleep


@dataclass(frozen=True)
class RunSizes:
    """They hold for the longest rows, however seldom those come."""

    estimate: WorkerEstimate
    _workers: dict[int, float] = field(default_factory=dict, init=False)

    @property
    def config(self) -> TrainConfig:
        return self.estimate.config

    def worker(self, workers: int) -> float:
        if workers not in self._workers:
            *_, smallest = self.micro_batches(workers)
            self._workers[workers] = worker_bytes(smallest)
        return self._workers[workers]

    def turns(self) -> Turns | None:
        off, estimate = self.estimate.offloading.sampler, self.on(1)
        if not (off.frees_cache and "policy" in self.config.deployed):
            return None
        kept = estimate.roles["policy"].weights * (not off.frees_weights)
        return Turns(_with_headroom(estimate.while_running("policy")), with_headroom(kept, 0))

    def replicas(self, workers: int) -> Mapping[str, Need]:
        """Reward functions have no model, and need only a process if they are given a GPU."""
        return {"functions": Need()} | self.on(workers).roles

    def on(self, workers: int) -> WorkerEstimate:
        """For a step of the longest rows, which fills the micro-batches if any does."""
        config = self.config
        estimate = replace(self.estimate, device=self.estimate.device._replace(workers=workers))
        longest = longest_possible(config, estimate.longest_row)
        groups = workers // config.cluster.sequence_parallel_size
        rows = math.ceil(estimate.sequences_per_step / max(groups, 1))
        row = max(longest, config.length.cutoff_len * config.order.packing)
        return replace(estimate, load=Workload(longest, rows * row))

    def micro_batches(self, workers: int) -> Iterator[WorkerEstimate]:
        """As configured, and then with ever smaller ones, unless the user has set their size."""
        yield (estimate := self.on(workers))
        config, tokens = self.config, estimate.tokens
        least = estimate.load.longest_group / config.cluster.sequence_parallel_size
        least = max(math.ceil(least), _MIN_TOKENS)
        while tokens > least and not config.batch.max_tokens_per_pass:
            tokens = max(2 ** ((tokens - 1).bit_length() - 1), least)
            yield replace(estimate, config=changed(config, {"max_tokens_per_pass": tokens}))

    def changed(self, keys: Keys) -> "RunSizes":
        estimate = replace(self.estimate, config=changed(self.config, keys))
        if "finetuning_type" in keys:
            rank = estimate.config.tuning.rank
            estimate = replace(estimate, shape=estimate.shape.with_lora(rank))
        if dtype := keys.get("torch_dtype"):
            estimate = replace(estimate, device=estimate.device._replace(dtype=dtype))
        if bits := keys.get("quantization_bit"):
            estimate = replace(estimate, quantized=Quantized(bits))
        others = dict(estimate.others)
        for role, key in BITS_OF_ROLES.items():
            if role in others and (bits := keys.get(key)):
                others[role] = [each._replace(quantized=Quantized(bits)) for each in others[role]]
        return RunSizes(replace(estimate, others=others))


def worker_bytes(estimate: WorkerEstimate) -> float:
    """With headroom."""
    return _with_headroom(estimate.footprint())


def local_samplers(config: TrainConfig) -> list[str]:
    samplers = config.samplers if isinstance(config, OnlineConfig) else []
    return [role for role in samplers if role not in config.deployed]


def local_shares(worker: WorkerEstimate) -> dict[str, float]:
    """By role, the part of a worker's GPU for each sampler inside it.

    It is at least what the placement counts, and beyond that only what the worker leaves.
    """
    total, roles, shares = worker.device.capacity, local_samplers(worker.config), {}
    assert total
    sleeps = worker.offloading.sampler.frees_cache
    for role in roles:
        need = worker.roles[role]
        peak = _with_headroom(worker.while_running(role)) if sleeps else worker_bytes(worker)
        spare = max(worker.device.share * total - peak, 0) / len(roles)
        wanted = max(LOCAL_GPU_SHARE * total, need.on_each(is_roomy=sleeps))
        shares[role] = min(wanted / total, (need.on_each() + spare) / total, _MOST_LOCAL_SHARE)
    return shares


def _with_headroom(parts: Footprint) -> float:
    return with_headroom(parts.weights, sum(parts) - parts.weights)


def changed(config: TrainConfig, keys: Keys) -> TrainConfig:
    """The keys are not checked. Nested ones have dots, as in flags, and None unsets one."""
    roles = config.deployments
    if "resources_per_worker.GPU" in keys:
        held = config.cluster.resources_per_worker | {"GPU": keys["resources_per_worker.GPU"]}
        keys = keys | {"resources_per_worker": {k: n for k, n in held.items() if n is not None}}
    for key, value in keys.items():
        if key.startswith("deployments."):
            _, role, name = key.split(".")
            roles = replace(roles, **{role: replace(getattr(roles, role), **{name: value})})
    sections = {
        name: DeploymentSettings(deployments=roles)
        if isinstance(section, DeploymentSettings)
        else replace(section, **{key: keys[key] for key in keys.keys() & vars(section)})
        for name, section in vars(config).items()
        if isinstance(section, DeploymentSettings) or keys.keys() & vars(section)
    }
    return replace(config, **sections)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ReplicaSizes:
    """The models in one process of `serve`, `eval` or `infer`."""

    models: tuple[tuple[ModelSize, Device], ...]  # one that is no classifier samples
    settings: SamplerSettings
    longest: int

    @classmethod
    def of(
        cls, sources: Sequence[ModelSource], settings: SamplerSettings, has_bfloat16: bool
    ) -> "ReplicaSizes":
        def device(source: ModelSource) -> Device:
            is_narrow = has_bfloat16 and not (source.holds_fine_update and not source.adapters)
            return Device(True, gpu_dtype(source.settings.torch_dtype, is_narrow), 1, None)

        longest = min(sources[0].positions or USUAL_REQUEST, USUAL_REQUEST)
        return cls(tuple((ModelSize.of(each), device(each)) for each in sources), settings, longest)

    def need(self, bits: int | None = None) -> Need:
        """With `bits`, if the first model were quantised."""
        sequences, needs = self.settings.sequences(is_gpu=True), list[Need]()
        sampling = Sampling(self.settings, self.longest, sequences, sequences * self.longest)
        for model, device in self.models:
            model = model._replace(quantized=Quantized(bits)) if bits and not needs else model
            needs.append(
                model.need(device, self.longest, None if model.is_classifier else sampling)
            )
        return reduce(Need.beside, needs)


def gpu_dtype(asked: str, has_bfloat16: bool) -> str:
    return asked if asked != "auto" else "bfloat16" if has_bfloat16 else "float32"
