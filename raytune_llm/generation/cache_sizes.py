"""How much memory the sampler has for its KV cache and its state pool, and how they divide it."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import UserError
from raytune_llm.memory.need import GIB, PROCESS, USEFUL_TOKENS, USUAL_REQUEST

log = logging.getLogger(__name__)

CPU_BUDGET = 2 * GIB
_FILL = 0.8  # of the room; graphs, adapters, prompts' logits and copies of contexts need the rest
_FILL_IN_TURNS = 0.5  # of the free memory, since another sampler may wake on this GPU too
_USEFUL_SLOTS = 12  # of the state pool; fewer hardly make a batch
_USUAL_LENGTH = 2**15  # of a model that names no limit
_BYTES_WITHOUT_ATTENTION = 2**12  # the scheduler still lists every token, which must stay cheap
_USEFUL_STATES = 3  # for each sequence: its own, and snapshots of prompts and finished turns
_SPARE_STATES = 1 / 8  # for each sequence at least, so that a full batch still shares its prompts
_MOST_FOR_RUNNING_STATES = 3 / 4  # of the budget


class CacheSizes(NamedTuple):
    tokens: int  # slots of the KV cache
    states: int  # slots of the state pool; 0 if the model has no recurrent layers
    sequences: int  # that may run at once

    def describe_failure(self, cause: str) -> str:
        if not self.states:
            return (
                f"A KV cache of {self.tokens:,} tokens does not fit ({cause}). "
                "Lower `kv_cache_tokens`."
            )
        return (
            f"A KV cache of {self.tokens:,} tokens and the recurrent states of {self.sequences} "
            f"sequences do not fit ({cause}). Lower `kv_cache_tokens` or `max_num_seqs`."
        )


class GpuRoom(NamedTuple):
    """The memory of one of the sampler's GPUs, in bytes."""

    total: float
    free: float
    weights: float  # the sampler's own
    part: float = 1  # of the caches, which lie with their layers


class Allowance(NamedTuple):
    """What a sampler may take of a GPU."""

    gpus: float = 1  # its `num_gpus`
    work: float = GIB  # the bytes of a forward pass, beside the caches
    takes_turns: bool = False  # it sleeps while the others run, so what is free meanwhile is its


def size_on_gpus(
    settings: SamplerSettings,
    rooms: Sequence[GpuRoom],
    allowance: Allowance,
    token_bytes: int,
    state_bytes: int,
    positions: int | None,
    min_length: int,
) -> CacheSizes:
    """What fits in the share. Only for a single sequence does it take free memory beyond that.

    Raises UserError if the GPU has no room even for one.
    """
    gpus, work, takes_turns = allowance

    def room(for_work: float, within_share: bool) -> float:
        """The bytes of the largest caches whose parts fit on every GPU."""
        found = []
        for total, free, weights, part in rooms:
            in_share = min(gpus, 1) * total - PROCESS - weights if within_share else free
            found.append((min(free, in_share) - for_work) / part)
        return max(min(found), 0)

    # `work` is for a full batch of long prompts. Where the memory is short, batches are small.
    tight = room(work / 2, within_share=not takes_turns)
    useful = token_bytes * USEFUL_TOKENS + state_bytes * _USEFUL_SLOTS
    budget = max(_FILL * room(work, within_share=True), min(useful, tight))
    if takes_turns:
        budget = max(budget, _FILL_IN_TURNS * room(work, within_share=False))
    sizes = size_caches(settings, True, budget, token_bytes, state_bytes, positions, min_length)

    needed = sizes.tokens * token_bytes + sizes.states * state_bytes
    if needed > (most := room(work / 2, within_share=False)):
        cause = f"{needed / GIB:.1f} GiB, where the GPU has {most / GIB:.1f} left"
        if settings.kv_cache_tokens or (settings.max_num_seqs and state_bytes):
            raise UserError(sizes.describe_failure(cause))
        raise UserError(
            f"The sampler has no room for a KV cache of {sizes.tokens:,} tokens ({cause}). Raise "
            "its `num_gpus`, set `quantization_bit`, or "
            + ("lower `cutoff_len`." if min_length else "move other models off its GPU.")
        )
    if needed > tight and not settings.kv_cache_tokens:
        log.warning(
            "The sampler goes beyond its share of the GPU for a KV cache of only %s tokens. Give "
            "it a larger `num_gpus` under `deployments`.",
            f"{sizes.tokens:,}",
        )
    return sizes


def size_caches(
    settings: SamplerSettings,
    is_gpu: bool,
    budget: float,
    token_bytes: int,
    state_bytes: int,
    positions: int | None,
    min_length: int,
) -> CacheSizes:
    """What the settings ask for, even beyond the `budget` in bytes, and otherwise what fits in it.

    The running sequences' states come first, then the KV cache, and then snapshots, which may take
    up to a quarter of the budget from a KV cache that could use it all.
    """
    sequences, states = settings.sequences(is_gpu), 0
    length = min_length or positions or _USUAL_LENGTH
    if state_bytes:
        for_states = budget - token_bytes * (settings.kv_cache_tokens or min_length)
        fitting = min(for_states, budget * _MOST_FOR_RUNNING_STATES) / state_bytes
        if not settings.max_num_seqs and fitting < sequences * (1 + _SPARE_STATES):
            sequences = max(int(fitting / (1 + _SPARE_STATES)), 1)
            _log_fewer_sequences(sequences)
        left = budget - token_bytes * (settings.kv_cache_tokens or sequences * length)
        left = min(max(left, budget / 4), for_states)
        states = min(int(left / state_bytes), _USEFUL_STATES * sequences)
        states = max(states, sequences + math.ceil(sequences * _SPARE_STATES))
    affordable = int(
        (budget - states * state_bytes) / token_bytes
        if token_bytes
        else budget / _BYTES_WITHOUT_ATTENTION
    )
    if state_bytes and token_bytes:  # `max_num_seqs` may have taken the whole budget
        affordable = max(affordable, int(budget * (1 - _MOST_FOR_RUNNING_STATES) / token_bytes))
    tokens = max(min(affordable, sequences * length), min_length or min(length, USUAL_REQUEST))
    return CacheSizes(settings.kv_cache_tokens or tokens, states, sequences)


@cache  # a sampler that sleeps is sized in every step
def _log_fewer_sequences(sequences: int) -> None:
    log.info(
        "The sampler has memory for the recurrent states of %d sequences at once. "
        "Set `max_num_seqs` to give it more.",
        sequences,
    )
