"""Cutting groups into forward passes. Only sizes matter here, so it works on indices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.groups import Group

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


@dataclass(frozen=True)
class Batching:
    """What groups cost in a model's batch layout, in the tokens that it computes."""

    is_padded: bool
    rotates_alike: Callable[[Iterable[int]], bool]  # whether rows of these lengths share a RoPE

    def shares_prompt(self, group: Group) -> bool:
        lengths = (len(group.prompt) + len(each.ids) for each in group.completions)
        return not self.is_padded and self.rotates_alike(lengths)

    def unshared(self, groups: Sequence[Group]) -> list[Group]:
        """Where a prompt cannot be computed once, each of its completions becomes a group."""
        return [
            part
            for group in groups
            for part in ([group] if self.shares_prompt(group) else _in_parts(group, 1))
        ]

    def cost(self, groups: Sequence[Group]) -> int:
        """Of one micro-batch."""
        parts = self.unshared(groups)
        if self.is_padded:
            return len(parts) * max(part.length for part in parts)
        return sum(part.size for part in parts)

    def cut(self, group: Group, budget: int) -> list[Group]:
        """Groups within the budget, for a loss that does not couple the completions."""
        if self.shares_prompt(group):
            return group.cut_into(budget)
        return _in_parts(group, max(budget // group.length, 1))

    def deal(self, groups: Sequence[Group], budget: int, workers: int = 1) -> list[list[Pass]]:
        widths = [group.length for group in groups] if self.is_padded else None
        return deal([self.cost([group]) for group in groups], budget, workers, widths)


def deal(
    sizes: Sequence[int], budget: int, workers: int, widths: Sequence[int] | None = None
) -> list[list[Pass]]:
    """Each worker's passes, with about as many tokens on each.

    With `widths`, a group is rows of that length, which are padded to the widest in their pass.
    ZeRO-2 and ZeRO-3 communicate in every pass, so the shorter lists end in empty passes.
    """
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in _largest_first(sizes, range(len(sizes))):
        worker = loads.index(min(loads))
        shares[worker].append(index)
        loads[worker] += sizes[index]
    dealt = [_fill_passes(share, sizes, widths, budget) for share in shares]
    most = max(map(len, dealt))
    return [passes + [[] for _ in range(most - len(passes))] for passes in dealt]


def _fill_passes(
    indices: list[int], sizes: Sequence[int], widths: Sequence[int] | None, budget: int
) -> list[Pass]:
    """First fit, largest or widest first. A group larger than the budget has a pass to itself."""

    def cost(index: int, first: int) -> int:
        return sizes[index] // widths[index] * widths[first] if widths else sizes[index]

    passes: list[Pass] = []
    room: list[int] = []
    for index in _largest_first(widths or sizes, indices):
        fitting = (n for n, left in enumerate(room) if left >= cost(index, passes[n][0]))
        if (slot := next(fitting, len(room))) == len(room):
            passes.append([])
            room.append(budget)
        passes[slot].append(index)
        room[slot] -= cost(index, passes[slot][0])
    return passes


def _largest_first(sizes: Sequence[int], indices: Iterable[int]) -> list[int]:
    return sorted(indices, key=lambda index: -sizes[index])


def _in_parts(group: Group, completions: int) -> list[Group]:
    starts = range(0, len(group.completions), completions)
    return [replace(group, completions=group.completions[n : n + completions]) for n in starts]
