"""Arithmetic on bundles. As in Ray, one is what a process holds, such as {"CPU": 1, "GPU": 0.5}."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from raytune_llm.config.cluster import Deployment

Resources = Mapping[str, float]

ROUNDING = 1e-6


def fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """First fit, largest first. A share of a GPU must come from one device."""
    free = [(dict(node), [1.0] * int(node.get("GPU", 0))) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (-b.get("GPU", 0), -b.get("CPU", 0))):
        gpu = bundle.get("GPU", 0)
        for node, devices in free:
            each = min(gpu, 1)
            usable = [i for i, left in enumerate(devices) if left + ROUNDING >= each]
            if holds(node, bundle) and len(usable) >= math.ceil(gpu):
                break
        else:
            return False
        for name, amount in bundle.items():
            node[name] -= amount
        for device in usable[: math.ceil(gpu)]:
            devices[device] -= each
    return True


def holds(node: Resources, bundle: Resources) -> bool:
    return all(node.get(name, 0) + ROUNDING >= amount for name, amount in bundle.items())


def total(bundles: Sequence[Resources]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for bundle in bundles:
        for name, amount in bundle.items():
            sums[name] += amount
    return dict(sums)


def amounts(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())


def positive(resources: Resources) -> dict[str, float]:
    return {name: amount for name, amount in resources.items() if amount > 0}


def replica_bundle(role: Deployment) -> dict[str, float]:
    return positive({"CPU": role.num_cpus, "GPU": role.num_gpus or 0})


def largest_first(roles: Mapping[str, Deployment]) -> dict[str, Deployment]:
    """The order to start them in: a small share could take part of a GPU that a larger needs."""
    return dict(sorted(roles.items(), key=lambda each: -(each[1].num_gpus or 0)))


def replica_bundles(roles: Mapping[str, Deployment]) -> list[Resources]:
    ordered = largest_first(roles).values()
    replicas = [replica_bundle(role) for role in ordered for _ in range(role.fewest)]
    return [bundle for bundle in replicas if bundle]
