"""Deciding which tokens of which sequences the next forward pass computes. It has no tensors.

Sequences start in order of priority. A prompt is prefilled in chunks, within a token budget that it
shares with the decoding sequences. If the KV cache runs out, the newest sequence is preempted: it
frees its slots, waits, and is later recomputed from its tokens.

Where sequences have several owners, `fair_queue.py` says whose starts next, and whose is preempted
to make room for it. A long prefill then also leaves part of the budget to a much shorter one.

In a model with recurrent layers a sequence also holds a slot of the state pool. A snapshot of its
state is kept where another sequence is likely to start: before its prompt's last token, where its
prompt leaves a cached one, and at its end.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raytune_llm.data.images.tokens import PlacedImage
from raytune_llm.generation.fair_queue import FairQueue
from raytune_llm.generation.slot_manager import NO_SLOTS, SlotManager, Slots
from raytune_llm.generation.state_manager import StateManager, StateUpdate

_MIN_SNAPSHOT_GAIN = 32  # tokens that a snapshot inside a prompt must save to be worth its slot


@dataclass(eq=False)
class Sequence:
    key: int
    tokens: list[int]  # the prompt, then the completion so far
    scope: str  # the adapter's id; prefixes are shared only within one scope
    is_packed: bool = True  # else it uses the model's own cache: no sharing, no chunked prefill
    max_cached: int | None = None  # how many tokens may come from the prefix cache, if not all
    priority: int = 0  # the lowest starts first
    owner: int = 0  # owners get equal shares; a later one has a higher number
    slots: Slots = field(default_factory=NO_SLOTS.copy)
    computed: int = 0  # tokens whose keys and values are in the cache
    cached_tokens: int = 0  # of those, how many came from the prefix cache
    shared_tokens: int = 0  # of those, how many a running sequence held already
    state: int | None = None  # its own slot in the state pool
    source: int | None = None  # the slot with its state after `computed` tokens
    snapshot_lengths: tuple[int, ...] = ()  # where its prefill keeps a snapshot, ascending
    is_later_turn: bool = False  # it took over the state at which another sequence ended
    images: list[PlacedImage] = field(default_factory=list)
    splits_images: bool = True  # over chunks; not if an image's tokens attend to later ones
    position_shift: int = 0  # under M-RoPE, by the images before its next chunk


class Chunk(NamedTuple):
    """The tokens of a sequence that one step computes: part of a prefill, or one decode token."""

    sequence: Sequence
    start: int
    stop: int
    updates: tuple[StateUpdate, ...] = ()  # in order; none if the model has no recurrent layers

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.tokens)

    @property
    def ids(self) -> list[int]:
        return self.sequence.tokens[self.start : self.stop]

    @property
    def positions(self) -> range:
        """Unless the chunk has images."""
        shift = self.sequence.position_shift
        return range(self.start + shift, self.stop + shift)

    @property
    def has_images(self) -> bool:
        return any(image.overlaps(self.start, self.stop) for image in self.sequence.images)


class Scheduler:
    def __init__(
        self, capacity: int, max_running: int, token_budget: int, states: StateManager | None = None
    ) -> None:
        self.slot_manager = SlotManager(capacity)
        self.state_manager = states
        self.waiting = FairQueue(capacity, max_running)
        self.running: list[Sequence] = []
        self._max_running = max_running
        self._token_budget = token_budget
        self._resumes_prefill = states is None or states.carries_states

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._free(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step's chunks. They count as computed; if the step fails, call `invalidate`."""
        chunks: list[Chunk] = []
        budget, longest = self._token_budget, math.inf  # of the prompts that may start
        if self.state_manager:
            self.state_manager.start_step()
        if is_contended := self.waiting.is_contended(self.running):
            self._make_room()
        while len(chunks) < len(self.running) or (budget > 0 and self._admit(longest)):
            sequence = self.running[len(chunks)]
            if self._allocate(sequence):
                spared = self._spared_budget(len(chunks), budget) if is_contended else 0
                chunks.append(self._next_chunk(sequence, max(budget - spared, 1)))
                budget -= chunks[-1].stop - chunks[-1].start
                if spared and not chunks[-1].is_last:
                    longest = min(longest, (len(sequence.tokens) - chunks[-1].start) / 2)
            else:
                self._preempt(self.running[-1])
                budget = min(budget, 0)  # admit nothing in a step that preempts
        return chunks

    def invalidate(self) -> None:
        """After a failed step the running sequences' slots hold garbage, which no one may reuse."""
        for sequence in self.running:
            sequence.computed, sequence.source = 0, None
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        self.slot_manager.reset_prefix_cache()
        if self.state_manager:
            self.state_manager.reset_prefix_cache()

    def _make_room(self) -> None:
        """Preempts the largest shares, until the rest can grow and the next in turn can start."""
        while self._spare_slots() < 0 and (victim := self.waiting.victim(self.running)):
            self._preempt(victim)
        if claimant := next(self.waiting.candidates(self.running), None):
            while victim := self.waiting.victim(self.running, claimant):
                if self._has_room(claimant):
                    break
                self._preempt(victim)

    def _spare_slots(self) -> int:
        """What is left of the KV cache once each running sequence has a slot for its new token."""
        missing = sum(len(each.tokens) - len(each.slots) for each in self.running)
        return self.slot_manager.available - missing

    def _has_room(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._max_running:
            return False
        cached = NO_SLOTS if self.state_manager else self._match_prefix(sequence)
        has_room = len(sequence.tokens) - len(cached) <= self._spare_slots()
        self.slot_manager.free(cached)
        return has_room

    def _spared_budget(self, place: int, budget: int) -> int:
        """What a running prefill leaves to another owner's that is at most half as long."""
        sequence = self.running[place]
        if (left := len(sequence.tokens) - sequence.computed) == 1:
            return 0
        later = self.running[place + 1 :]
        if len(self.running) < self._max_running:
            later += self.waiting.heads
        others = (
            len(each.tokens) - each.computed for each in later if each.owner != sequence.owner
        )
        return min(sum(each for each in others if 2 * each <= left), max(budget, 0) // 2)

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.add_preempted(sequence)
        self._free(sequence)

    def _match_prefix(self, sequence: Sequence) -> Slots:
        if not sequence.is_packed or sequence.max_cached == 0:
            return NO_SLOTS
        # Without the last token, which must run to give logits.
        prefix = sequence.tokens[:-1][: sequence.max_cached]
        return self.slot_manager.match_prefix(sequence.scope, prefix)

    def _admit(self, longest: float) -> bool:
        if len(self.running) >= self._max_running:
            return False
        candidates = self.waiting.candidates(self.running, longest)
        return any(map(self._start, candidates))

    def _start(self, sequence: Sequence) -> bool:
        available = self.slot_manager.available
        sequence.slots = self._match_prefix(sequence)
        has_state = self._start_state(sequence)
        cached = len(sequence.slots)
        if not (has_state and self._allocate(sequence)):
            self._free(sequence)
            return False
        sequence.computed = sequence.cached_tokens = cached
        sequence.shared_tokens = len(sequence.tokens) - (available - self.slot_manager.available)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _start_state(self, sequence: Sequence) -> bool:
        """Cuts its cached prefix back to a snapshot. False if it needs a slot and none is left."""
        if not (states := self.state_manager) or not sequence.is_packed:
            return True
        matched, last = len(sequence.slots), len(sequence.tokens) - 1
        shortest = 1 if self._resumes_prefill else last
        snapshot = states.match_prefix(sequence.scope, sequence.tokens[:matched], shortest)
        cached, sequence.source = (snapshot.length, snapshot.slot) if snapshot else (0, None)
        self.slot_manager.free(sequence.slots[cached:])
        sequence.slots = sequence.slots[:cached]
        is_fork = self._resumes_prefill and cached + _MIN_SNAPSHOT_GAIN <= matched < last
        sequence.snapshot_lengths = (matched, last) if is_fork else (last,)
        sequence.is_later_turn = bool(snapshot and snapshot.is_final)
        if len(sequence.tokens) - cached <= self.slot_manager.available:  # else evict nothing
            sequence.state = states.allocate(snapshot)
        return sequence.state is not None

    def _allocate(self, sequence: Sequence) -> bool:
        missing = len(sequence.tokens) - len(sequence.slots)
        if missing > self.slot_manager.available:
            return False
        if missing:
            new = self.slot_manager.allocate(missing, behind=sequence.slots)
            sequence.slots = np.concatenate([sequence.slots, new])
        return True

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start, end = sequence.computed, len(sequence.tokens)
        is_chunked = sequence.is_packed and self._resumes_prefill
        sequence.computed = min(start + budget, end) if is_chunked else end
        for image in () if sequence.splits_images else sequence.images:
            if image.start < sequence.computed < image.stop:
                sequence.computed = image.stop
        if end - start > 1:
            # Each layer writes all of a step's keys before it reads any. So another sample of this
            # prompt can share them within the same step.
            self._cache_prefix(sequence, min(sequence.computed, end - 1))
        return Chunk(sequence, start, sequence.computed, self._state_updates(sequence, start))

    def _state_updates(self, sequence: Sequence, start: int) -> tuple[StateUpdate, ...]:
        """The chunk that begins at `start`, split wherever a snapshot is kept."""
        if not self.state_manager or sequence.state is None:
            return ()
        cuts = (each for each in sequence.snapshot_lengths if start < each < sequence.computed)
        updates = []
        for first, stop in pairwise([start, *cuts, sequence.computed]):
            if first in sequence.snapshot_lengths and sequence.source == sequence.state:
                sequence.state = self.state_manager.branch(
                    sequence.scope, sequence.tokens[:first], sequence.state, sequence.is_later_turn
                )
            updates.append(StateUpdate(first, stop, sequence.source, sequence.state))
            sequence.source = sequence.state
        return tuple(updates)

    def _cache_prefix(self, sequence: Sequence, count: int) -> None:
        if sequence.is_packed:
            self.slot_manager.cache_prefix(sequence.scope, sequence.tokens[:count], sequence.slots)

    def _free(self, sequence: Sequence) -> None:
        self._cache_prefix(sequence, sequence.computed)
        self.slot_manager.free(sequence.slots)
        if self.state_manager and sequence.state is not None:
            prefix = sequence.tokens[: sequence.computed]
            self.state_manager.retire(sequence.scope, prefix, sequence.state)
        sequence.slots, sequence.computed = NO_SLOTS, 0
        sequence.state = sequence.source = None
