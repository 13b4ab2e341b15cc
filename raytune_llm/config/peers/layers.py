"""Merging layers under our option names, so that a later one wins however either is spelled."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from raytune_llm.config.inputs import merge
from raytune_llm.config.option import options_of
from raytune_llm.config.peers import values
from raytune_llm.config.peers.ignored import IGNORED, IGNORED_OUTSIDE_TRAINING
from raytune_llm.config.peers.refused import REFUSED, by_key
from raytune_llm.config.peers.renames import (
    DTYPE_SWITCHES,
    RENAMES,
    RENAMES_OUTSIDE_TRAINING,
    SWITCHES,
    TRL_KEYS,
    Rename,
)
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import plain, switch
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import is_null
from raytune_llm.errors import UserError

TRAINING_KEYS = {key for config in STAGES.values() for key in options_of(config)}
_WITHOUT_A_SECTION = ("stage", "eval_strategy")
PEER_ONLY_KEYS = (
    {*RENAMES, *SWITCHES, *TRL_KEYS, *IGNORED, *by_key(REFUSED, None), "eval_strategy"}
    - TRAINING_KEYS
    - DTYPE_SWITCHES.keys()
)
_NAMES = re.compile(r"^\s*\{|:\s")
_SWIFT_ONLY_KEYS = ("rlhf_type", "tuner_type", "train_type")
# Where one layer has two of these for a key of ours, its peer takes the earlier in this list.
_PRECEDENCE = (
    *("response_length", "max_new_tokens", "max_completion_length"),
    *("warmup_steps", "warmup_ratio"),
)


class _Given(NamedTuple):
    key: str
    value: Any
    convert: values.Conversion = values.unchanged

    @property
    def converted(self) -> Any:
        return self.convert(self.key, self.value)


def merge_layers(state: Translation, layers: Iterable[Mapping[str, Any]]) -> None:
    """Only a value that wins is converted, so a flag can replace one that would be refused."""
    merged: dict[str, _Given] = {}
    for layer in map(merge, layers):
        is_from_peer = any(key in PEER_ONLY_KEYS and key not in state.own for key in layer)
        state.is_swift |= any(key in layer for key in _SWIFT_ONLY_KEYS)
        state.is_trl |= not TRL_KEYS.isdisjoint(layer)
        for ours, given in _under_our_names(state, layer, merged).items():
            if isinstance(given.value, Mapping) and ours in merged:
                both = merge({ours: merged[ours].value}, {ours: given.value})
                given = given._replace(value=both[ours])
            merged[ours] = given
            state.from_peer.discard(ours)
            if is_from_peer:
                state.from_peer.add(ours)

    # ms-swift takes many of TRL's keys too.
    state.is_trl &= not state.is_swift

    for ours, given in merged.items():
        if is_null(given.value) and (ours in state.from_peer or ours in _WITHOUT_A_SECTION):
            continue  # the peers write null for any key that is unset
        state.keys[ours], state.original_names[ours] = given.converted, given.key


def _under_our_names(
    state: Translation, layer: Mapping[str, Any], earlier: dict[str, _Given]
) -> dict[str, _Given]:
    found: dict[str, _Given] = {}
    for key, value in layer.items():
        if key in SWITCHES and key not in state.own and SWITCHES[key].ours in state.own:
            ours, meant = SWITCHES[key]
            if is_null(value) or not switch(key, value):
                if ours in earlier and plain(earlier[ours].value) == plain(meant):
                    del earlier[ours]
                continue
            given = _Given(key, meant)
        else:
            ours, convert = _rename(state, key, layer)
            given = _Given(key, value, convert)
        found[ours] = _resolve_duplicate(state, found[ours], given) if ours in found else given
    return found


def _rename(state: Translation, key: str, layer: Mapping[str, Any]) -> Rename:
    renames = RENAMES if state.stage else RENAMES | RENAMES_OUTSIDE_TRAINING
    is_own = key in state.own and not _lists_adapters(key, layer[key])
    if is_own or key not in renames or _limits_generation(key, layer):
        return Rename(key)
    ours = renames[key].ours
    if state.stage:
        # `beta` in ppo stays grpo's key, and `whiten_rewards` in dpo becomes ppo's.
        applies = ours in _WITHOUT_A_SECTION or key not in TRAINING_KEYS
    else:
        applies = ours in IGNORED_OUTSIDE_TRAINING
    return renames[key] if applies or ours in state.own else Rename(key)


def _lists_adapters(key: str, value: Any) -> bool:
    """`serve` has an `adapters` of its own, which gives each folder a name."""
    is_text = isinstance(value, str) and not is_null(value)
    return key == "adapters" and (isinstance(value, list) or (is_text and not _NAMES.search(value)))


def _limits_generation(key: str, layer: Mapping[str, Any]) -> bool:
    """`max_length` is `cutoff_len` in ms-swift, and something else in LLaMA-Factory."""
    is_llama_factory = "cutoff_len" in layer or "finetuning_type" in layer
    return key == "max_length" and is_llama_factory and "rlhf_type" not in layer


def _resolve_duplicate(state: Translation, first: _Given, second: _Given) -> _Given:
    """Chooses between two keys of one layer that set the same option of ours."""
    for one, other in ((first, second), (second, first)):
        if is_null(one.value) or (one.key.startswith("warmup_") and plain(one.value) == "0"):
            return other
    if plain(first.converted) == plain(second.converted):
        return first
    if first.key not in _PRECEDENCE:
        raise UserError(f"`{second.key}` contradicts `{first.key}`. Keep one of them.")
    winner, loser = sorted((first, second), key=lambda given: _PRECEDENCE.index(given.key))
    state.ignored[loser.key] = f"`{winner.key}` is set"
    return winner
