"""Allocation of the KV cache's slots, and the prefix cache. It is vLLM's block manager, by token.

A slot holds one token, so sequences with a common prefix simply list the same slots. A prefix is
cached as a chain of blocks, each keyed by a hash of all tokens up to its end.
"""

import hashlib
from array import array
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]

NO_SLOTS: Slots = np.empty(0, np.int64)

_BLOCK_SIZE = 16


class SlotManager:
    def __init__(self, capacity: int) -> None:
        self.available = capacity  # slots that no sequence holds, free or evictable
        self._free = list(reversed(range(capacity)))
        self._ref_counts = np.zeros(capacity, np.int32)  # sequences that hold each slot
        self._cache_counts = np.zeros(capacity, np.int32)  # cached blocks that list each slot
        self._blocks: OrderedDict[bytes, Slots] = OrderedDict()  # the least recently used first

    def allocate(self, count: int) -> Slots:
        assert count <= self.available
        while len(self._free) < count:
            self._evict_oldest()
        return self._acquire(np.array([self._free.pop() for _ in range(count)], np.int64))

    def free(self, slots: Slots) -> None:
        self._ref_counts[slots] -= 1
        self.available += int((self._ref_counts[slots] == 0).sum())
        self._free_unused(slots)

    def match_prefix(self, scope: str, tokens: list[int]) -> Slots:
        """Acquires the slots of the longest cached prefix of `tokens`."""
        found, key = [NO_SLOTS], _block_hash(scope.encode(), [])
        for start in range(0, len(tokens), _BLOCK_SIZE):
            block, parent = tokens[start : start + _BLOCK_SIZE], key
            while block and (key := _block_hash(parent, block)) not in self._blocks:
                block.pop()
            if block:
                found.append(self._blocks[key])
            if len(block) < _BLOCK_SIZE:
                break
        return self._acquire(np.concatenate(found))

    def cache_prefix(self, scope: str, tokens: list[int], slots: Slots) -> None:
        key, chain = _block_hash(scope.encode(), []), []
        for start in range(0, len(tokens), _BLOCK_SIZE):
            block = tokens[start : start + _BLOCK_SIZE]
            chain.append(key := _block_hash(key, block))
            if key not in self._blocks:
                self._blocks[key] = slots[start : start + len(block)].copy()
                self._cache_counts[self._blocks[key]] += 1
        for key in reversed(chain):  # a block is of no use without those before it
            self._blocks.move_to_end(key)

    def reset_prefix_cache(self) -> None:
        while self._blocks:
            self._evict_oldest()

    def _acquire(self, slots: Slots) -> Slots:
        self.available -= int((self._ref_counts[slots] == 0).sum())
        self._ref_counts[slots] += 1
        return slots

    def _evict_oldest(self) -> None:
        _, slots = self._blocks.popitem(last=False)
        self._cache_counts[slots] -= 1
        self._free_unused(slots)

    def _free_unused(self, slots: Slots) -> None:
        self._free += slots[
            (self._ref_counts[slots] == 0) & (self._cache_counts[slots] == 0)
        ].tolist()


def _block_hash(parent: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()
