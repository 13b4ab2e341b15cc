"""Cutting groups into forward passes. Only sizes matter here, so it works on indices."""

from collections.abc import Iterable, Sequence

from raytune_llm.config.train_config import TrainConfig

Pass = list[int]


def tokens_per_pass(is_gpu: bool, config: TrainConfig | None = None) -> int:
    """Enough to keep the device busy. More would cost memory and gain no speed."""
    enough = 16384 if is_gpu else 1024
    if config is None:
        return enough
    padded = config.batch.per_device_train_batch_size * config.length.cutoff_len
    return config.batch.max_tokens_per_pass or min(enough, padded)


def logit_rows(vocabulary: int, is_gpu: bool) -> int:
    """The positions whose logits exist at once. Products with fewer than 64 rows are slow."""
    return max((2**28 if is_gpu else 2**23) // vocabulary, 64)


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
