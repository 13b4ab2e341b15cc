"""Turning needs of memory into the `num_gpus` that Ray is asked for.

Ray knows nothing of memory. It only keeps the shares on a GPU from adding up to more than 1, so a
share here is a fraction of the card's memory, and no card can then be over.

Ray also picks the GPUs: Serve spreads replicas over the nodes, and a node takes its fullest GPU
that has room. So we start the largest shares first, and accept only shares that leave room for
the last of them wherever the others went.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raytune_llm.memory.need import Need
from raytune_llm.placement.bundles import ROUNDING

WORKER = "worker"
_UNITS = 10_000  # in one GPU, as Ray counts


class Claim(NamedTuple):
    """What each of a role's processes asks of the GPUs."""

    processes: int
    share: float  # at least; above 1, whole GPUs on one node
    is_fixed: bool = False  # by the user
    can_use: float = 0  # a larger share, if there is room: for a KV cache, or for activations


class Packing(NamedTuple):
    shares: dict[str, float]  # by role
    gpus: list[list[str]]  # the roles of the processes on each GPU


def share_for(size: float, card: float) -> float:
    return math.ceil(100 * size / card - ROUNDING) / 100


def least_share(need: Need, card: float, gpus_per_node: int) -> float | None:
    """A fraction, or the GPUs to spread the model over. None if a node's are too few.

    Powers of two come first, since they fill nodes without gaps.
    """
    if need.on_each() <= card:
        return share_for(need.on_each(), card)
    spans = [2**power for power in range(1, gpus_per_node.bit_length())]
    spans += range(gpus_per_node, 1, -1)
    return next((n for n in spans if need.can_span(n) and need.on_each(n) <= card), None)


def pack(claims: Mapping[str, Claim]) -> Packing:
    """Puts the processes on as few GPUs as is safe, and gives what is left to those that use it."""
    shares = {name: claim.share for name, claim in claims.items()}
    while not _is_safe(claims, shares):
        movable = [name for name in claims if shares[name] < 1 and not claims[name].is_fixed]
        if not movable:
            break
        shares[max(movable, key=shares.__getitem__)] = 1
    gpus = _first_fit(claims, shares)
    growing = [name for name, each in claims.items() if each.can_use and not each.is_fixed]
    for name in sorted(growing, key=lambda name: name == WORKER):
        own = [gpu for gpu in gpus if name in gpu]
        spare = min(
            (1 - sum(shares[each] for each in gpu)) / sum(each in growing for each in gpu)
            for gpu in own
        )
        grown = math.floor(100 * (shares[name] + spare) + ROUNDING) / 100
        if any(WORKER in gpu for gpu in own):
            grown = min(grown, claims[name].can_use)
        if grown > shares[name] and _is_safe(claims, shares | {name: grown}, len(gpus)):
            shares[name] = grown
        growing.remove(name)
    return Packing(shares, gpus)


def _processes(claims: Mapping[str, Claim], shares: Mapping[str, float]) -> list[str]:
    """The role of each, the largest share first."""
    roles = sorted(claims, key=lambda name: -shares[name])
    return [name for name in roles for _ in range(claims[name].processes)]


def _first_fit(claims: Mapping[str, Claim], shares: Mapping[str, float]) -> list[list[str]]:
    gpus: list[list[str]] = []
    for name in _processes(claims, shares):
        room = 1 + ROUNDING - shares[name]
        if gpu := next((gpu for gpu in gpus if sum(shares[each] for each in gpu) <= room), None):
            gpu.append(name)
        else:
            gpus += [[name] for _ in range(math.ceil(shares[name]))]
    return gpus


def _is_safe(claims: Mapping[str, Claim], shares: Mapping[str, float], gpus: int = 0) -> bool:
    """A worker's share is reserved after the replicas', and is held while they start."""
    processes = _processes(claims, shares)
    left = (gpus or len(_first_fit(claims, shares))) - sum(int(shares[each]) for each in processes)
    worker = [shares[each] for each in processes if shares[each] < 1 and each == WORKER]
    replicas = [shares[each] for each in processes if shares[each] < 1 and each != WORKER]
    return always_fits(worker + replicas, left) and always_fits(replicas + worker, left)


def always_fits(shares: Sequence[float], gpus: int) -> bool:
    """Whether each share in turn is sure to find room, whichever GPUs those before it took."""
    sums, taken = 1, 0  # a bit is set for each load that the shares so far can add up to
    for before, share in enumerate(round(each * _UNITS) for each in shares):
        # To keep it out, every GPU needs at least the smallest load that leaves it no room.
        blocking = sums >> (_UNITS - share + 1)
        least = _UNITS - share + (blocking & -blocking).bit_length()
        if not gpus or (blocking and before >= gpus and taken >= gpus * least):
            return False
        sums, taken = (sums | sums << share) & ((2 << _UNITS) - 1), taken + share
    return True
