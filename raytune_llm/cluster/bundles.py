"""Adding up what processes hold, and packing it onto nodes."""

import math
from collections import defaultdict
from collections.abc import Sequence

from raytune_llm.nodes import Resources

ROUNDING = 1e-6


def fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """First fit, largest first. A share of a GPU must come from one device."""
    free = [(dict(node), [1.0] * int(node.get("GPU", 0))) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (-b.get("GPU", 0), -b.get("CPU", 0))):
        gpu = bundle.get("GPU", 0)
        for node, devices in free:
            has_room = all(node.get(k, 0) + ROUNDING >= v for k, v in bundle.items())
            each = min(gpu, 1)
            roomy = [i for i, left in enumerate(devices) if left + ROUNDING >= each]
            if has_room and len(roomy) >= math.ceil(gpu):
                break
        else:
            return False
        for name, amount in bundle.items():
            node[name] -= amount
        for device in roomy[: math.ceil(gpu)]:
            devices[device] -= each
    return True


def total(holdings: Sequence[Resources]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for holding in holdings:
        for name, amount in holding.items():
            sums[name] += amount
    return dict(sums)


def amounts(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())
