"""Who holds each token's place in the KV cache, and which prefixes are worth keeping there.

A slot holds one token, so sequences that start alike simply list the same slots. A prefix is kept
as a chain of blocks, each named by a hash of all that comes before its end.
"""

import hashlib
from array import array
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]

NO_SLOTS: Slots = np.empty(0, np.int64)

_BLOCK = 16


class SlotPool:
    def __init__(self, capacity: int) -> None:
        self.available = capacity  # those that no sequence holds; some of them keep a prefix
        self._free = list(reversed(range(capacity)))
        self._users = np.zeros(capacity, np.int32)
        self._keepers = np.zeros(capacity, np.int32)
        self._kept: OrderedDict[bytes, Slots] = OrderedDict()  # the least recently used first

    def take(self, count: int) -> Slots:
        assert count <= self.available
        while len(self._free) < count:
            self._forget_oldest()
        return self._hold(np.array([self._free.pop() for _ in range(count)], np.int64))

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1
        self.available += int((self._users[slots] == 0).sum())
        self._free_unused(slots)

    def take_prefix(self, scope: str, tokens: list[int]) -> Slots:
        """The slots of the longest kept start of `tokens`."""
        found, key = [NO_SLOTS], _key(scope.encode(), [])
        for start in range(0, len(tokens), _BLOCK):
            block, parent = tokens[start : start + _BLOCK], key
            while block and (key := _key(parent, block)) not in self._kept:
                block.pop()
            if block:
                found.append(self._kept[key])
            if len(block) < _BLOCK:
                break
        return self._hold(np.concatenate(found))

    def keep(self, scope: str, tokens: list[int], slots: Slots) -> None:
        key, chain = _key(scope.encode(), []), []
        for start in range(0, len(tokens), _BLOCK):
            block = tokens[start : start + _BLOCK]
            chain.append(key := _key(key, block))
            if key not in self._kept:
                self._kept[key] = slots[start : start + len(block)].copy()
                self._keepers[self._kept[key]] += 1
        for key in reversed(chain):  # a block is of no use without those before it
            self._kept.move_to_end(key)

    def forget(self) -> None:
        while self._kept:
            self._forget_oldest()

    def _hold(self, slots: Slots) -> Slots:
        self.available -= int((self._users[slots] == 0).sum())
        self._users[slots] += 1
        return slots

    def _forget_oldest(self) -> None:
        _, slots = self._kept.popitem(last=False)
        self._keepers[slots] -= 1
        self._free_unused(slots)

    def _free_unused(self, slots: Slots) -> None:
        self._free += slots[(self._users[slots] == 0) & (self._keepers[slots] == 0)].tolist()


def _key(parent: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()
