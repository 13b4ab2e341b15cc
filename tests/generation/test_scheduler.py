"""The scheduler, with a cache in which each slot holds the whole prefix that made it."""

import random

import pytest

from raytune_llm.generation.scheduler import Scheduler, Sequence


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_sees_its_own_prefix_and_ends_whatever_comes_and_goes(seed):
    rng = random.Random(seed)
    capacity, most, budget = rng.randint(70, 300), rng.randint(1, 9), rng.randint(1, 60)
    scheduler, cache, ends = Scheduler(capacity, most, budget), {}, {}
    stems = [rng.choices(range(3), k=50) for _ in range(3)]

    for turn in range(10_000):
        if turn < 150 and rng.random() < 0.3:
            tokens = rng.choice(stems)[: rng.randint(1, 50)]
            scheduler.add(sequence := Sequence(turn, tokens, rng.choice("ab")))
            ends[sequence] = len(tokens) + rng.randint(1, 20)
        if ends and rng.random() < 0.03:
            scheduler.remove(gone := rng.choice(list(ends)))
            del ends[gone]
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(ends) and len(chunks) <= most
        assert sum(chunk.stop - chunk.start - 1 for chunk in chunks) <= budget
        for sequence, start, stop in chunks:
            for at in range(start, stop):
                cache[sequence.slots[at]] = sequence.scope, sequence.tokens[: at + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for at in range(chunk.stop):
                assert cache[sequence.slots[at]] == (sequence.scope, sequence.tokens[: at + 1])
            if chunk.is_last:
                sequence.tokens.append(rng.randrange(3))
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                del ends[sequence]
        if turn >= 150 and not ends:
            break

    assert not ends and max(cache) < capacity
    assert sorted(scheduler.slot_manager.allocate(capacity)) == list(range(capacity))
