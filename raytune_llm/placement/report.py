"""The memory estimate and the placement as `check` prints them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError
from raytune_llm.memory.estimate import USABLE, Device
from raytune_llm.memory.need import GIB
from raytune_llm.memory.sizes import Keys, RunSizes
from raytune_llm.memory.worker import WorkerEstimate, Workload
from raytune_llm.placement.advice import as_flags, changes
from raytune_llm.placement.bundles import total
from raytune_llm.placement.capacity import Capacity, ram_here, read_capacity, this_machine
from raytune_llm.placement.describe import contents
from raytune_llm.placement.planner import place_without_memory, uses_gpus
from raytune_llm.placement.runs import PlacedRun


class Target(NamedTuple):
    """The cluster that `check` plans for."""

    capacity: Capacity | None  # None for a run on CPUs
    remark: str = ""


def find_target(config: TrainConfig, described: str | None) -> Target:
    """This machine by default. If the config names more GPUs than it has, any cluster of them."""
    if described:
        place_without_memory(config, capacity := read_capacity(described))
        return Target(capacity if uses_gpus(config, capacity) else None)
    if not uses_gpus(config, capacity := this_machine()):
        return Target(None)
    try:
        place_without_memory(config, capacity)
    except UserError:
        place_without_memory(config, larger := capacity.unlimited())
        remark = (
            f"This machine has {total(capacity.up)['GPU']:g} GPU(s), so `train` needs a cluster "
            "with more. --cluster describes one."
        )
        return Target(larger, remark)
    return Target(capacity)


def cpu_device(config: TrainConfig) -> Device:
    cluster, dtype = config.cluster, str(config.model.torch_dtype)
    workers = (cluster.worker_range or [cluster.sequence_parallel_size])[0]
    if dtype == "auto":
        flags = re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text())
        dtype = "bfloat16" if flags else "float32"
    capacity = cluster.device_memory * GIB if cluster.device_memory else ram_here() / workers
    return Device(False, dtype, workers, capacity)


def report_on_gpus(placed: PlacedRun, step: int) -> tuple[dict[str, Any], list[str]]:
    """The figures in GiB, and the lines to show. `step` is the tokens of a typical one."""
    worker, choice, layout = placed.sizes.estimate, placed.choice, placed.placement.layout
    assert layout
    config = choice.applied_to(placed.config) if choice else placed.config
    load = Workload(worker.longest_row, step // placed.device.workers)
    found, lines = _report(replace(worker, config=config, device=placed.device, load=load))
    found["gpus"] = [
        {role: sum(size for each, size in gpu if each == role) / GIB for role, _ in gpu}
        for gpu in contents(layout, placed.worker)
    ]
    return found, [*([choice.describe()] if choice else []), *lines, *placed.describe()]


def report_on_cpus(worker: WorkerEstimate, can_quantize: bool) -> tuple[dict[str, Any], list[str]]:
    """It is only advice: `train` refuses nothing for its size there, since RAM can be swapped."""
    found, lines = _report(worker)
    if deployed := found.get("deployments"):
        sizes = ", ".join(f"{role} {size:.1f}" for role, size in deployed.items())
        lines.append(f"  and for each replica, in GiB: {sizes}")
    if not _fits(worker):
        found["suggestion"] = keys = _smallest_change(worker, can_quantize)
        advice = (
            f"It would with: {as_flags(keys)}"
            if keys
            else "Lower `cutoff_len`, add workers, or use a plain LoRA in 4 bits."
        )
        gib = (worker.device.capacity or 0) / GIB
        lines.append(f"  That will not fit in {gib:.1f} GiB. {advice}")
    return found, lines


def _report(worker: WorkerEstimate) -> tuple[dict[str, Any], list[str]]:
    device, deployed = worker.device, worker.config.deployed
    parts = {name: size / GIB for name, size in worker.footprint()._asdict().items()}
    found: dict[str, Any] = {"worker": sum(parts.values())} | parts
    found["gradient_checkpointing"] = worker.uses_checkpointing
    if roles := {role: need for role, need in worker.roles.items() if role in deployed}:
        found["deployments"] = {
            role: (need.weights + need.work + need.full_cache) / GIB for role, need in roles.items()
        }
    return found, [
        f"Memory for each {'GPU' if device.is_gpu else 'CPU'} worker, in {device.dtype} with "
        f"{worker.tokens:,} tokens a micro-batch: about {found['worker']:.1f} GiB",
        "  " + ", ".join(f"{name} {size:.2f}" for name, size in parts.items()),
    ]


def _fits(worker: WorkerEstimate) -> bool:
    return sum(worker.footprint()) <= USABLE * (worker.device.capacity or 0)


def _smallest_change(worker: WorkerEstimate, can_quantize: bool) -> Keys | None:
    for change, sizes in changes(RunSizes(worker), can_quantize):
        for number, each in enumerate(sizes.micro_batches(worker.device.workers)):
            if _fits(each) and (number or change.keys):
                is_chosen = number or "max_tokens_per_pass" in change.keys
                return change.keys | ({"max_tokens_per_pass": each.tokens} if is_chosen else {})
    return None
