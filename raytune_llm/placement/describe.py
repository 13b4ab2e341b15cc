"""A placement as the user reads it: what is on each GPU, and the total."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby

from raytune_llm.config.cluster import Deployment
from raytune_llm.memory.need import GIB, Need
from raytune_llm.placement.cards import Card
from raytune_llm.placement.layout import Layout
from raytune_llm.placement.shares import WORKER


def describe_gpus(count: int, card: Card, size: float) -> str:
    name = f" ({card.name})" if card.name else ""
    return f"{count or 'the'} GPU{'s' * (count != 1)} of {size / GIB:.1f} GiB{name}"


def describe_spans(
    roles: Mapping[str, Deployment], needs: Mapping[str, Need], size: float, gpus_per_node: int
) -> Iterator[str]:
    """A line for each role whose heads rule out the GPUs that it was given, or a whole node's."""
    for name, role in roles.items():
        need, span = needs[name], math.ceil(role.num_gpus or gpus_per_node)
        is_spread = role.num_gpus or (role.num_gpus is None and need.on_each() > size)
        if is_spread and not need.can_span(span):
            *some, last = (str(n) for n in range(1, gpus_per_node + 1) if need.can_span(n))
            counts = f"{', '.join(some)} or {last} GPUs" if some else "only 1 GPU"
            yield f"vLLM divides the attention heads, so a replica of the {name} can have {counts}."


def contents(
    layout: Layout, worker: float = 0, *, is_sampling: bool = False
) -> list[list[tuple[str, float]]]:
    """The role and the bytes of each process on each GPU. A sampler's cache is as large as fits.

    `is_sampling` matters only where the worker and the policy take turns.
    """

    def size_of(role: str) -> float:
        if role == WORKER:
            return layout.turns.worker if layout.turns and is_sampling else worker
        if role == "policy" and layout.turns and not is_sampling:
            return layout.turns.policy
        share = layout.shares[role]
        full = layout.needs[role].on_each(math.ceil(share), is_roomy=True)
        return min(full, min(share, 1) * layout.size)

    return [[(role, size_of(role)) for role in gpu] for gpu in layout.gpus]


def describe_layout(layout: Layout, worker: float = 0, idle_because: str = "") -> Iterator[str]:
    """`worker` is the bytes of each. Idle GPUs are listed only with a reason."""
    gpus = [gpu for gpu in contents(layout, worker) if gpu or idle_because]
    cards = describe_gpus(len(gpus), layout.card, layout.size)
    yield f"Placement on {cards}, in GiB on each with headroom:"
    rows, first = [], 0
    for gpu, same in groupby(gpus):
        last = first + len(list(same)) - 1
        rows.append((f"GPU {first}" + f"-{last}" * (last > first), gpu))
        first = last + 1
    width = max((len(label) for label, _ in rows), default=0)
    for label, gpu in rows:
        held = _describe_gpu(gpu, layout) or f"idle: {idle_because}"
        if layout.turns and WORKER in dict(gpu):
            (other,) = (g for g in contents(layout, is_sampling=True) if WORKER in dict(g))
            held += f" while it trains, and\n  {'':<{width}}  "
            held += f"{_describe_gpu(other, layout)} while the policy samples"
        yield f"  {label:<{width}}  {held}"
    used = sum(size for gpu in gpus for _, size in gpu)
    sizes = (layout.worker_size if WORKER in dict(gpu) else layout.size for gpu in gpus)
    yield f"  {'Total':<{width}}  {used / GIB:,.1f} of {sum(sizes) / GIB:,.1f}"
    if layout.worker_size > layout.size:
        yield f"  The workers' own GPUs have {layout.worker_size / GIB:.1f} GiB."
    if not layout.card.is_known:
        yield (
            "  The GPUs' size is not known, so this is for the smallest likely one that holds it. "
            "Set `device_memory`."
        )


def _describe_gpu(gpu: list[tuple[str, float]], layout: Layout) -> str:
    parts = []
    for (role, size), count in Counter(gpu).items():
        share = layout.shares[role]
        spread = f" (a replica is spread over {share:g} GPUs)" * (share > 1)
        parts.append(f"{count} x " * (count > 1) + f"{role} {size / GIB:.1f}{spread}")
    return " + ".join(parts) + f" = {sum(size for _, size in gpu) / GIB:.1f}" * (len(gpu) > 1)
