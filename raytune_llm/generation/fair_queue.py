"""Whose sequence starts next, and whose makes way, when several owners share the sampler.

An owner is one client's request, with all its completions. Its share is the larger of its parts of
the batch and of the KV cache (dominant resource fairness). The owner with the smallest share goes
first. Nothing is reserved, so a lone owner gets everything, in the order of its priorities.
"""

import math
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raytune_llm.generation.scheduler import Sequence


class FairQueue:
    """The waiting sequences."""

    def __init__(self, capacity: int, max_running: int) -> None:
        self._capacity, self._max_running = capacity, max_running
        self._queues: dict[int, deque[Sequence]] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._queues.values())))  # the metrics' thread calls it too

    def add(self, sequence: "Sequence") -> None:
        insort(self._queue_of(sequence), sequence, key=lambda each: each.priority)

    def add_preempted(self, sequence: "Sequence") -> None:
        sequence.priority = -1
        self._queue_of(sequence).appendleft(sequence)

    def remove(self, sequence: "Sequence") -> None:
        self._queues[sequence.owner].remove(sequence)
        if not self._queues[sequence.owner]:
            del self._queues[sequence.owner]

    @property
    def heads(self) -> list["Sequence"]:
        """Each owner's next sequence."""
        return [queue[0] for queue in self._queues.values()]

    def is_contended(self, running: list["Sequence"]) -> bool:
        return len({each.owner for each in running}.union(self._queues)) > 1

    def candidates(
        self, running: list["Sequence"], longest: float = math.inf
    ) -> Iterator["Sequence"]:
        """The sequences of up to `longest` tokens to try in turn, until one has room to start.

        One that has no room is overtaken only by an owner with nothing running, and only while an
        owner older than its own still runs. So it cannot starve.
        """
        heads = [each for each in self.heads if len(each.tokens) <= longest]
        if len(heads) < 2:
            yield from heads
            return
        held = _by_owner(running)
        heads.sort(key=lambda each: (self._share(held.get(each.owner, [])), each.priority))
        oldest = min(held, default=None)
        for place, head in enumerate(heads):
            if place and head.owner in held:
                return
            yield head
            if oldest is None or head.owner <= oldest:
                return

    def victim(
        self, running: list["Sequence"], claimant: "Sequence | None" = None
    ) -> "Sequence | None":
        """The newest sequence of the owner with the largest share. Each owner keeps its last one.

        An owner that already runs gets room for `claimant` only if its share stays the smaller.
        """
        held = _by_owner(running)
        own = held.pop(claimant.owner, []) if claimant else []
        largest = max((some for some in held.values() if some[1:]), key=self._share, default=None)
        if not largest:
            return None
        if claimant and own and self._share([*own, claimant]) > self._share(largest[:-1]):
            return None
        return largest[-1]

    def _share(self, sequences: list["Sequence"]) -> float:
        tokens = sum(len(each.tokens) - each.shared_tokens for each in sequences)
        return max(len(sequences) / self._max_running, tokens / self._capacity)

    def _queue_of(self, sequence: "Sequence") -> deque["Sequence"]:
        return self._queues.setdefault(sequence.owner, deque())


def _by_owner(sequences: list["Sequence"]) -> dict[int, list["Sequence"]]:
    found = defaultdict(list)
    for sequence in sequences:
        found[sequence.owner].append(sequence)
    return found
