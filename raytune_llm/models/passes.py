"""Cutting groups into forward passes. Only sizes matter here, so it works on indices."""

from collections.abc import Iterable, Sequence

Pass = list[int]


def fill_passes(
    sizes: Sequence[int], budget: int, among: Iterable[int] | None = None
) -> list[Pass]:
    """First fit, largest first. A group larger than the budget has a pass to itself."""
    passes: list[Pass] = []
    room: list[int] = []
    for index in _largest_first(sizes, range(len(sizes)) if among is None else among):
        slot = next((slot for slot, left in enumerate(room) if left >= sizes[index]), len(room))
        if slot == len(room):
            passes.append([])
            room.append(budget)
        passes[slot].append(index)
        room[slot] -= sizes[index]
    return passes


def deal(sizes: Sequence[int], budget: int, workers: int) -> list[list[Pass]]:
    """Each worker's passes, with about as many tokens on each.

    ZeRO-2 and ZeRO-3 communicate in every pass, so the shorter lists end in empty passes.
    """
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in _largest_first(sizes, range(len(sizes))):
        worker = loads.index(min(loads))
        shares[worker].append(index)
        loads[worker] += sizes[index]
    dealt = [fill_passes(sizes, budget, share) for share in shares]
    most = max(map(len, dealt))
    return [passes + [[] for _ in range(most - len(passes))] for passes in dealt]


def _largest_first(sizes: Sequence[int], indices: Iterable[int]) -> list[int]:
    return sorted(indices, key=lambda index: -sizes[index])
