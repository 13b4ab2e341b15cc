"""Placing models that run without workers: those of `serve`, `eval` and `infer`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product

from raytune_llm.config.cluster import Deployment
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import ReplicaSettings
from raytune_llm.errors import UserError
from raytune_llm.memory.need import GIB
from raytune_llm.memory.sizes import BITS_OF_ROLES, ReplicaSizes
from raytune_llm.models.source import ModelSource
from raytune_llm.placement.advice import as_flags, lean_sampler
from raytune_llm.placement.capacity import Capacity
from raytune_llm.placement.describe import describe_gpus, describe_spans
from raytune_llm.placement.layout import Placement
from raytune_llm.placement.planner import most_gpus, place_replicas, replicas_without_memory

MODEL = "model"  # the one role of a batch job


def place_models(
    roles: Mapping[str, Deployment],
    sources: Mapping[str, Sequence[ModelSource]],
    settings: SamplerSettings,
    capacity: Capacity,
    device_memory: float | None,
) -> Placement:
    """`sources` are the models in a replica of each role."""
    least = replicas_without_memory(roles, capacity)
    if not capacity.may_have_gpus:
        return least
    has_bfloat16 = capacity.card(None).has_bfloat16
    sizes = {name: ReplicaSizes.of(sources[name], settings, has_bfloat16) for name in roles}
    needs = {name: each.need() for name, each in sizes.items()}
    if placement := place_replicas(roles, needs, capacity, device_memory):
        return placement
    raise UserError(_refusal(roles, sizes, capacity, device_memory))


def place_batch_job(
    sources: Sequence[ModelSource],
    settings: SamplerSettings,
    capacity: Capacity,
    replicas: ReplicaSettings,
    batches: int,
) -> Placement:
    """By default, as many replicas as the GPUs that are up hold, and at most one for a batch."""
    asked, device_memory = replicas.num_workers, replicas.device_memory
    roles = {MODEL: Deployment(num_replicas=asked or 1)}
    placement = place_models(roles, {MODEL: sources}, settings, capacity, device_memory)
    if asked or not (layout := placement.layout):
        return placement
    span = max(int(layout.shares[MODEL]), 1)
    count = min(sum(int(node.get("GPU", 0)) // span for node in capacity.up), batches)
    role = Deployment(num_replicas=max(count, 1), num_gpus=span)
    return place_replicas({MODEL: role}, layout.needs, capacity, device_memory) or placement


def _refusal(
    roles: Mapping[str, Deployment],
    sizes: Mapping[str, ReplicaSizes],
    capacity: Capacity,
    device_memory: float | None,
) -> str:
    card, needs = capacity.card(device_memory), {name: each.need() for name, each in sizes.items()}
    where = describe_gpus(most_gpus(capacity), card, card.sizes[-1])
    listed = ", ".join(
        f"{role.fewest} x " * (role.fewest > 1) + f"{name} {needs[name].on_each() / GIB:.1f}"
        for name, role in roles.items()
    )
    lines = [f"The models do not fit on {where}. With headroom they need, in GiB: {listed}."]
    lines += describe_spans(roles, needs, card.sizes[-1], capacity.gpus_per_node)
    if keys := _smallest_change(roles, sizes, capacity, device_memory):
        lines.append(f"They would fit with: {as_flags(keys)}")
    larger = capacity.unlimited()
    if (placement := place_replicas(roles, needs, larger, device_memory)) and placement.layout:
        span = max(placement.layout.shares.values())
        on_a_node = f", with {span:g} on one node" * (span > 1)
        start = "Or" if keys else "They would fit"
        lines.append(f"{start} on {len(placement.layout.gpus)} such GPUs{on_a_node}.")
    return "\n".join([*lines, "If the GPUs are larger than that, set `device_memory`."])


def _smallest_change(
    roles: Mapping[str, Deployment],
    sizes: Mapping[str, ReplicaSizes],
    capacity: Capacity,
    device_memory: float | None,
) -> dict[str, float] | None:
    """Other shares, fewer replicas or leaner samplers, and then as few quantised models as do."""
    unset = {name: replace(role, num_gpus=role.num_gpus and None) for name, role in roles.items()}
    single = {name: replace(role, num_replicas=1) for name, role in unset.items()}
    first = next(iter(sizes.values()))
    names = [name for name in reversed(list(roles)) if not sizes[name].models[0][0].quantized]
    quantized = (each for count in range(len(names) + 1) for each in combinations(names, count))
    for shrunk, lean in product(quantized, ({}, lean_sampler(first.settings, first.longest))):
        settings = replace(first.settings, **lean)
        smaller = {
            name: replace(each, settings=settings).need(4 if name in shrunk else None)
            for name, each in sizes.items()
        }
        for other in (roles, unset, single):
            if not (placement := place_replicas(other, smaller, capacity, device_memory)):
                continue
            keys: dict[str, float] = {BITS_OF_ROLES.get(n, "quantization_bit"): 4 for n in shrunk}
            for name, role in roles.items():
                placed, key = placement.roles[name], f"deployments.{name}"
                if role.num_gpus and placed.num_gpus != role.num_gpus:
                    keys[f"{key}.num_gpus"] = placed.num_gpus or 0
                if placed.fewest != role.fewest:
                    keys["num_workers" if name == MODEL else f"{key}.num_replicas"] = placed.fewest
            return keys | lean
    return None
