"""Placing a training run on GPUs, or refusing it with the smallest change that would fit."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError
from raytune_llm.memory.checkpointing import Checkpointing, choose_checkpointing
from raytune_llm.memory.estimate import Device
from raytune_llm.memory.need import GIB, PROCESS, USEFUL_TOKENS
from raytune_llm.memory.sizes import Keys, RunSizes, changed, gpu_dtype, worker_bytes
from raytune_llm.memory.worker import WorkerEstimate
from raytune_llm.models.adapters import Network
from raytune_llm.models.source import ModelSource
from raytune_llm.placement.advice import ALTERS_RESULT, Change, as_flags, changes
from raytune_llm.placement.capacity import Capacity
from raytune_llm.placement.describe import describe_gpus, describe_layout, describe_spans
from raytune_llm.placement.layout import Placement
from raytune_llm.placement.planner import MOST_ADDED, most_gpus, most_shards, place

Models = Mapping[str, Sequence[ModelSource]]


class DoesNotFit(UserError):
    def __init__(self, message: str = "", suggestion: Keys | None = None) -> None:
        super().__init__(message)
        self.suggestion = suggestion  # keys with which the run fits on the same cluster


@dataclass(frozen=True)
class PlacedRun:
    placement: Placement
    sizes: RunSizes  # its config has the size of a micro-batch, if the default is too large
    device: Device  # of a worker
    choice: Checkpointing | None  # what the workers will choose, unless the user has
    is_shrunk: bool

    @property
    def config(self) -> TrainConfig:
        return self.sizes.config

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        return replace(config, batch=self.config.batch)

    @property
    def worker(self) -> float:
        """The bytes of each, with headroom."""
        if self.choice and not self.choice.is_on:
            return self.choice.needed + PROCESS
        return worker_bytes(self.sizes.on(self.device.workers))

    def describe(self, *, lists_idle: bool = True) -> list[str]:
        assert self.placement.layout
        reason = self._why_idle() if lists_idle else ""
        lines = describe_layout(self.placement.layout, self.worker, reason)
        return [*lines, *(f"  {note}" for note in self._notes())]

    def _why_idle(self) -> str:
        cluster = self.config.cluster
        if not self.device.is_gpu:
            return "`resources_per_worker` gives the workers no GPU"
        if cluster.num_workers:
            return f"`num_workers` is at most {cluster.most_workers}"
        if cluster.sequence_parallel_size > 1:
            return f"workers come in groups of {cluster.sequence_parallel_size}"
        return "`resources_per_worker` shares a GPU, which only a single worker can"

    def _notes(self) -> Iterator[str]:
        config, estimate = self.config, self.sizes.on(self.device.workers)
        if local := [role for role in estimate.roles if role not in config.deployed]:
            yield f"Each worker also holds the {' and the '.join(local)}."
        if self.is_shrunk:
            yield f"A micro-batch has up to {estimate.tokens:,} tokens, as more would not fit."
        if ram := estimate.offloaded:
            yield f"Offloading takes about {ram / GIB:,.0f} GiB of RAM for each worker."
        if isinstance(config, OnlineConfig) and (policy := self.placement.roles.get("policy")):
            most = config.sampler.sequences(bool(policy.num_gpus))
            if (rounds := math.ceil(estimate.sequences_per_step / most / policy.most)) > 1:
                yield (
                    f"The policy samples a step in {rounds} rounds of {most} sequences a replica. "
                    "A larger `deployments.policy.num_replicas` may be faster."
                )


def place_run(
    config: TrainConfig, models: Models, network: Network, capacity: Capacity, longest: int
) -> PlacedRun:
    """`network` is the tuned meta model, and `longest` the tokens of the data's longest group."""
    dtype = gpu_dtype(config.model.torch_dtype, capacity.card(None).has_bfloat16)
    device = Device(True, dtype, 1, None)
    sizes = RunSizes(WorkerEstimate.of(config, models, network, device, longest))
    if not (placement := place(config, capacity, sizes)):
        raise _refusal(sizes, capacity, can_quantize(models))
    if (ram := _offloaded(sizes, placement)) > capacity.ram:
        raise _refusal_for_ram(sizes, capacity, can_quantize(models), ram)
    assert placement.layout
    layout, share = placement.layout, placement.worker_share * ("GPU" in placement.per_worker)
    is_known = layout.card.is_known  # if not, the workers choose checkpointing by what they find
    device = Device(
        bool(share), dtype, placement.min_workers, layout.worker_size if is_known else None, share
    )
    tokens = _fitting_tokens(sizes, placement) if share else None
    if tokens:
        sizes = sizes.changed({"max_tokens_per_pass": tokens})
    choice = None
    if share and config.forward.gradient_checkpointing is None:
        choice = choose_checkpointing(sizes.config, models, network, device, longest)
    return PlacedRun(placement, sizes, device, choice, bool(tokens))


def held_to(placement: Placement, config: TrainConfig) -> TrainConfig:
    """The config of a run that must do with the GPUs of that placement, as a sweep's trial must."""
    keys = {f"deployments.{name}.num_gpus": role.num_gpus for name, role in placement.roles.items()}
    return changed(config, keys | {"resources_per_worker.GPU": placement.per_worker.get("GPU", 0)})


def can_quantize(models: Models) -> bool:
    (model,) = models["policy"]
    return not (model.stored_quantization or model.dequantized_format)


def _fitting_tokens(sizes: RunSizes, placement: Placement) -> int | None:
    """The size of the largest micro-batch that fits, or None if that is the configured one."""
    assert placement.layout
    room = placement.worker_share * placement.layout.worker_size
    first, *smaller = sizes.micro_batches(placement.min_workers)
    if worker_bytes(first) <= room or not smaller:
        return None
    return next((each for each in smaller if worker_bytes(each) <= room), smaller[-1]).tokens


def _refusal(sizes: RunSizes, capacity: Capacity, can_quantize: bool) -> DoesNotFit:
    cluster, gpus = sizes.config.cluster, most_gpus(capacity)
    card = capacity.card(cluster.device_memory)
    where, workers = describe_gpus(gpus, card, card.sizes[-1]), most_shards(sizes.config, capacity)
    worker, config = sizes.worker(workers), sizes.config
    is_sharded = sizes.worker(cluster.sequence_parallel_size) > worker + GIB
    count = f"{workers} x " * (workers > 1 and bool(is_sharded or cluster.num_workers))
    parts = [f"{count}worker {worker / GIB:.1f}"]
    roles = {name: role for name, role in config.deployed.items() if role.num_gpus != 0}
    needs = sizes.replicas(workers)
    for name, role in roles.items():
        size = needs[name].on_each()
        parts.append(f"{role.fewest} x " * (role.fewest > 1) + f"{name} {size / GIB:.1f}")
    listed = ", ".join(parts)
    needed = f"With headroom it needs at least, in GiB: {listed}."
    lines = [f"The run does not fit on {where}. {needed}"]
    lines += describe_spans(roles, needs, card.sizes[-1], capacity.gpus_per_node)

    here = next(_fits(sizes, capacity, changes(sizes, can_quantize)), None)
    if here:
        lines.append(f"It would fit with: {as_flags(here.keys)}{here.note}")
    if there := _on_more_gpus(sizes, capacity, here.cost if here else math.inf):
        change = f", with: {as_flags(there.keys)}{there.note}" if there.keys else " as it is."
        lines.append(f"{'Or' if here else 'It would fit'} on {there.gpus} such GPUs{change}")
    if not (here or there):
        lines.append("Use larger GPUs, a lower `cutoff_len`, or a plain LoRA on a smaller model.")
    lines.append("If the GPUs are larger than that, set `device_memory`.")
    return DoesNotFit("\n".join(lines), here.keys if here else None)


def _refusal_for_ram(
    sizes: RunSizes, capacity: Capacity, can_quantize: bool, ram: float
) -> DoesNotFit:
    here = next(_fits(sizes, capacity, changes(sizes, can_quantize)), None)
    advice = f"It would fit with: {as_flags(here.keys)}{here.note}\nOr use" if here else "Use"
    return DoesNotFit(
        f"Offloading takes about {ram / GIB:,.0f} GiB of RAM, and the nodes with GPUs have "
        f"{capacity.ram / GIB:,.0f}.\n{advice} nodes with more RAM, or more GPUs instead.",
        here.keys if here else None,
    )


def _offloaded(sizes: RunSizes, placement: Placement) -> float:
    """The bytes of RAM, on all nodes together."""
    return sizes.on(placement.min_workers).offloaded * placement.min_workers


@dataclass(frozen=True)
class _Fit:
    cost: int
    keys: Keys
    gpus: int
    workers: int
    note: str


def _on_more_gpus(sizes: RunSizes, capacity: Capacity, below: float) -> _Fit | None:
    """With no change if that will do, or with a small one that trains the same model."""
    small = takewhile(lambda each: each[0].cost < min(below, ALTERS_RESULT), changes(sizes, False))
    copies = {f"deployments.{role}.local" for role in ("policy", "reward", "teacher")}
    apart = (each for each in small if not copies & each[0].keys.keys())
    found = _fits(sizes, capacity.unlimited(), apart, MOST_ADDED)
    if not (best := next(found, None)):
        return None
    if best.keys:
        best = min((best, *found), key=lambda fit: fit.gpus * (1 + fit.cost / 4))
    if capacity.at_most is None:  # such a cluster adds workers only if the job asks for them
        return replace(best, keys=best.keys | {"num_workers": best.workers})
    return best


def _fits(
    sizes: RunSizes,
    capacity: Capacity,
    tried: Iterable[tuple[Change, RunSizes]],
    shards: int | None = None,
) -> Iterator[_Fit]:
    """Each change with which the run fits. It is planned again as the user would give it."""
    for change, other in tried:
        with suppress(UserError):  # such as keys that contradict each other
            if not (placement := place(other.config, capacity, other, shards)):
                continue
            assert placement.layout
            keys = {
                key: _chosen(key, other, placement) if value is None else value
                for key, value in change.keys.items()
            }
            other = sizes.changed(keys)
            other.config.check()
            ram = _offloaded(other, placement)
            if ram <= capacity.ram and place(other.config, capacity, other, shards):
                note = f" (with about {ram / GIB:,.0f} GiB of RAM in all)" * bool(ram)
                yield _Fit(change.cost, keys, len(placement.layout.gpus), placement.workers, note)


def _chosen(key: str, sizes: RunSizes, placement: Placement) -> Any:
    """The planner's value for a key, which the user can give in place of theirs."""
    if key == "num_workers":
        return placement.workers
    if key == "resources_per_worker.GPU":
        return placement.per_worker["GPU"]
    if key == "max_tokens_per_pass":
        return _fitting_tokens(sizes, placement) or sizes.on(placement.min_workers).tokens
    if key == "kv_cache_tokens":
        assert isinstance(sizes.config, OnlineConfig)
        return max(sizes.config.max_sequence_tokens, USEFUL_TOKENS)
    return placement.roles[key.split(".")[1]].num_gpus
