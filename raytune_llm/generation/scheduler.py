"""Deciding which tokens of which sequences the next forward pass computes. It has no tensors.

Sequences are served in the order of their turns. If the cache runs out, the newest gives up its
slots and waits, and is later computed again from its tokens.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raytune_llm.generation.slot_manager import NO_SLOTS, SlotPool, Slots


@dataclass(eq=False)
class Sequence:
    key: int
    tokens: list[int]  # the prompt, then the answer so far
    scope: str  # only sequences of one scope have the same keys and values
    is_flat: bool = True  # otherwise the model keeps its state, which cannot be shared or cut
    reuses: bool = True
    turn: int = 0
    slots: Slots = field(default_factory=NO_SLOTS.copy)
    computed: int = 0
    cached_tokens: int = 0


class Piece(NamedTuple):
    sequence: Sequence
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, capacity: int, most_running: int, tokens_per_pass: int) -> None:
        self.pool = SlotPool(capacity)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._most_running = most_running
        self._tokens_per_pass = tokens_per_pass

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda each: each.turn)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def next_pass(self) -> list[Piece]:
        """The pieces count as computed from now on. If the pass fails, call `abandon`."""
        pieces: list[Piece] = []
        room = self._tokens_per_pass
        while len(pieces) < len(self.running) or (room > 0 and self._admit()):
            sequence = self.running[len(pieces)]
            if self._grow(sequence):
                pieces.append(self._piece(sequence, max(room, 1)))
                room -= pieces[-1].stop - pieces[-1].start
            else:
                self.waiting.appendleft(self.running.pop())
                self.waiting[0].turn = -1
                self._release(self.waiting[0])
                room = min(room, 0)  # nothing may enter while sequences are being pushed out
        return pieces

    def abandon(self) -> None:
        """The running sequences' slots hold nothing sound, so no one else may find them."""
        for sequence in self.running:
            sequence.computed = 0
        self.pool.forget()

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._most_running:
            return False
        sequence = self.waiting[0]
        if sequence.is_flat and sequence.reuses:  # its last token must run, to give logits
            sequence.slots = self.pool.take_prefix(sequence.scope, sequence.tokens[:-1])
        known = len(sequence.slots)
        if not self._grow(sequence):
            self._release(sequence)
            return False
        sequence.computed = sequence.cached_tokens = known
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        missing = len(sequence.tokens) - len(sequence.slots)
        if missing > self.pool.available:
            return False
        sequence.slots = np.concatenate([sequence.slots, self.pool.take(missing)])
        return True

    def _piece(self, sequence: Sequence, room: int) -> Piece:
        start, end = sequence.computed, len(sequence.tokens)
        sequence.computed = min(start + room, end) if sequence.is_flat else end
        if end - start > 1:
            # Each layer stores a pass's keys before it reads any. So another sample of this prompt
            # can use them in this very pass.
            self._keep(sequence, min(sequence.computed, end - 1))
        return Piece(sequence, start, sequence.computed)

    def _keep(self, sequence: Sequence, count: int) -> None:
        if sequence.is_flat:
            self.pool.keep(sequence.scope, sequence.tokens[:count], sequence.slots)

    def _release(self, sequence: Sequence) -> None:
        self._keep(sequence, sequence.computed)
        self.pool.release(sequence.slots)
        sequence.slots, sequence.computed = NO_SLOTS, 0
