"""The workers of a run, and the little that they say to each other beside gradients.

Every worker knows the whole of every step, and takes its own share. Counts and statistics over a
step then need no protocol of their own. Token ids are tiny beside the work that they stand for.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Communicator:
    rank: int = 0
    size: int = 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T | None) -> T:
        """The first worker's value."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def shard(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.size]

    def unshard(self, mine: list[T]) -> list[T]:
        """The inverse of `shard`: everyone's results, in the order of the items."""
        shares = self.all_gather(mine)
        total = sum(map(len, shares))
        return [shares[index % self.size][index // self.size] for index in range(total)]

    def broadcast_stream(self, items: Iterator[T]) -> Iterator[T]:
        """The first worker's stream, on every worker. The others never read their own."""
        while (item := self.broadcast(next(items, None) if self.is_rank0 else None)) is not None:
            yield item
