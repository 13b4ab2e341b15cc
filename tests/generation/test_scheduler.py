"""The scheduler, with caches in which each slot holds the whole prefix that made it."""

import random
from collections import Counter

import pytest

from raytune_llm.generation.scheduler import Scheduler, Sequence
from raytune_llm.generation.state_manager import StateManager


def update_states(pool, chunks, carries_states):
    """The pool's layout runs a step's updates in any order in which no reader precedes its writer.
    So nothing may be written twice, or be overwritten while another sequence has yet to read it."""
    updates = [(chunk.sequence, update) for chunk in chunks for update in chunk.updates]
    writers = {}
    for sequence, update in updates:
        assert writers.setdefault(update.target, sequence) is sequence
    for chunk in chunks:
        bounds = [chunk.start, *(update.stop for update in chunk.updates)]
        assert [update.start for update in chunk.updates] == bounds[:-1]
        assert bounds[-1] == chunk.stop
    for sequence, (start, stop, source, target) in updates:
        if source is None:
            assert start == 0
        else:
            assert pool[source] == (sequence.scope, sequence.tokens[:start])
            assert carries_states or stop - start == 1
        pool[target] = sequence.scope, sequence.tokens[:stop]
    for sequence, (start, _, source, _) in updates:
        if source is not None and writers.get(source) is not sequence:
            assert pool[source] == (sequence.scope, sequence.tokens[:start])


@pytest.mark.parametrize("clients", [False, True])
@pytest.mark.parametrize("kind", ["attention", "hybrid", "mamba"])
@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_sees_its_own_prefix_and_ends_whatever_comes_and_goes(seed, kind, clients):
    rng = random.Random(seed)
    capacity, most, budget = rng.randint(70, 300), rng.randint(1, 9), rng.randint(1, 60)
    states = None if kind == "attention" else StateManager(rng.randint(2, 20), kind == "hybrid")
    scheduler, cache, pool, ends = Scheduler(capacity, most, budget, states), {}, {}, {}
    stems = [rng.choices(range(3), k=50) for _ in range(3)]

    for turn in range(10_000):
        if turn < 150 and rng.random() < 0.3:
            tokens = rng.choice(stems)[: rng.randint(1, 50)]
            owner = turn // 20 + rng.randrange(2) if clients else 0
            scheduler.add(sequence := Sequence(turn, tokens, rng.choice("ab"), owner=owner))
            ends[sequence] = len(tokens) + rng.randint(1, 20)
        if ends and rng.random() < 0.03:
            scheduler.remove(gone := rng.choice(list(ends)))
            del ends[gone]
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(ends) and len(chunks) <= most
        assert kind == "mamba" or sum(c.stop - c.start - 1 for c in chunks) <= budget
        if rng.random() < 0.01:  # the step fails halfway, and its requests end
            scheduler.invalidate()
            for chunk in chunks:
                cache |= dict.fromkeys(chunk.sequence.slots[chunk.start : chunk.stop])
                pool |= dict.fromkeys(update.target for update in chunk.updates)
                scheduler.remove(chunk.sequence)
                del ends[chunk.sequence]
            continue
        if states:
            update_states(pool, chunks, states.carries_states)
        for sequence, start, stop, _ in chunks:
            for at in range(start, stop):
                cache[sequence.slots[at]] = sequence.scope, sequence.tokens[: at + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for at in range(chunk.stop):
                assert cache[sequence.slots[at]] == (sequence.scope, sequence.tokens[: at + 1])
            if chunk.is_last:
                sequence.tokens.append(rng.randrange(3))
            if len(sequence.tokens) == ends[sequence]:
                if len(sequence.tokens) < 45:  # a later prompt may continue it
                    stems[rng.randrange(3)] = sequence.tokens + rng.choices(range(3), k=5)
                scheduler.remove(sequence)
                del ends[sequence]
        if turn >= 150 and not ends:
            break

    assert not ends and max(cache) < capacity
    assert sorted(scheduler.slot_manager.allocate(capacity)) == list(range(capacity))
    if states:
        scheduler.schedule()
        taken = [states.allocate() for _ in range(states.capacity)]
        assert sorted(taken) == list(range(states.capacity)) and states.allocate() is None


def complete(scheduler, prompts, count=3):
    """Each prompt's sequence, after `count` more tokens."""
    sequences = [Sequence(key, list(prompt), "") for key, prompt in enumerate(prompts)]
    for sequence in sequences:
        scheduler.add(sequence)
    while chunks := scheduler.schedule():
        for sequence in [chunk.sequence for chunk in chunks if chunk.is_last]:
            sequence.tokens.append(sequence.key)
            if len(sequence.tokens) == len(prompts[sequence.key]) + count:
                scheduler.remove(sequence)
    return sequences


def test_a_hybrid_reuses_a_system_prompt_once_two_prompts_have_parted_behind_it():
    scheduler = Scheduler(999, 4, 999, StateManager(12))
    prompts = [[7] * 50 + [question] * 20 for question in range(4)]
    assert [each.cached_tokens for each in complete(scheduler, prompts)] == [0, 0, 48, 48]


def test_every_turn_of_a_hybrids_rollout_resumes_the_last_one():
    scheduler = Scheduler(9999, 16, 99, StateManager(16 + 4))
    sequences = complete(scheduler, [[100 + key // 4] * 30 for key in range(16)])
    assert [each.cached_tokens for each in sequences] == [0, 29, 29, 29] * 4
    for length in (32, 45, 58):
        sequences = complete(scheduler, [each.tokens + [9] * 10 for each in sequences])
        assert [each.cached_tokens for each in sequences] == [length] * 16


def ask(scheduler, owner, count, length):
    """One client's request, whose prompts share no prefix."""
    keys = range(1000 * owner, 1000 * owner + count)
    sequences = [Sequence(key, [key] * length, "", priority=key, owner=owner) for key in keys]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler):
    """How many tokens each owner sampled."""
    ready = [chunk.sequence for chunk in scheduler.schedule() if chunk.is_last]
    for sequence in ready:
        sequence.tokens.append(0)
    return Counter(sequence.owner for sequence in ready)


def test_a_lone_request_has_the_whole_batch_and_others_get_their_share_at_once():
    scheduler = Scheduler(99_999, 12, 999)
    ask(scheduler, 1, 128, 5)
    assert step(scheduler) == {1: 12}
    (short,) = ask(scheduler, 2, 1, 5)
    assert step(scheduler) == {1: 11, 2: 1}
    scheduler.remove(short)
    assert step(scheduler) == {1: 12}
    ask(scheduler, 3, 128, 5), ask(scheduler, 4, 128, 5)
    shares = [step(scheduler) for _ in range(20)]
    assert shares[1].keys() == {1, 3, 4} and shares[8:] == [{1: 4, 3: 4, 4: 4}] * 12
    running = list(scheduler.running)
    step(scheduler)
    assert scheduler.running == running  # equal shares are left in peace


def test_a_request_that_fills_the_kv_cache_makes_way_and_is_the_one_preempted():
    scheduler = Scheduler(1010, 64, 9999)
    ask(scheduler, 1, 30, 100)
    assert step(scheduler) == {1: 10}
    (short,) = ask(scheduler, 2, 1, 20)
    shares = [step(scheduler) for _ in range(100)]
    assert [each[2] for each in shares] == [1] * 100 and short.cached_tokens == 0
    assert shares[-1][1] == (1010 - 119) // 200


def test_a_short_prompt_does_not_wait_for_a_long_prefill():
    scheduler = Scheduler(99_999, 8, 100)
    (long,) = ask(scheduler, 1, 1, 5000)
    step(scheduler)
    ask(scheduler, 2, 1, 4000), ask(scheduler, 3, 1, 30)
    assert step(scheduler) == {3: 1} and long.computed == 100 + 70


def test_a_prompt_without_room_is_overtaken_only_while_older_requests_run():
    scheduler = Scheduler(1000, 8, 9999)
    (first,) = ask(scheduler, 1, 1, 600)
    step(scheduler)
    ask(scheduler, 2, 1, 990)
    (third,) = ask(scheduler, 3, 1, 20)
    assert step(scheduler) == {1: 1, 3: 1}
    scheduler.remove(first)
    ask(scheduler, 4, 1, 5)
    assert step(scheduler) == {3: 1}
    scheduler.remove(third)
    assert step(scheduler) == {2: 1, 4: 1}
