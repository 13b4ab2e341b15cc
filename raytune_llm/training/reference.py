"""Reading groups with the reference model, and remembering its totals in offline stages."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.inference import CompletionOutputs, Reference
from raytune_llm.training.learner import Learner

_MOST_REMEMBERED = 2_000_000  # some 400 MB; a stream could go on for ever

Read = Callable[[Sequence[Group]], list[list[CompletionOutputs]]]  # a collective


def reference_reader(learner: Learner, own_model: Reference | None) -> Read:
    """Made before the first update and before any checkpoint is loaded."""
    if own_model is None:
        return _AsFound(learner).read
    comm = learner.comm
    return lambda groups: comm.unshard(own_model.read(comm.shard(list(groups))))


class _AsFound:
    """The policy, with the weights that it trains put back to where they started."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._start = learner, learner.engine.snapshot()

    def read(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        with self._learner.engine.swapped(self._start):
            return self._learner.forward(groups)


@dataclass(frozen=True)
class Remembered:
    """The reference's total for each completion of a group, computed the first time it is seen."""

    read: Read
    total: Callable[[Sequence[Tensor]], Tensor]  # from a group's per-token log-probs
    _known: dict[bytes, list[float]] = field(default_factory=dict)

    def __call__(self, groups: Sequence[Group]) -> list[list[float]]:
        keys = list(map(_key, groups))
        new = {
            key: group for key, group in zip(keys, groups, strict=True) if key not in self._known
        }
        readings = self.read(list(new.values())) if new else []
        totals = (self.total(log_probs_of([group])).flatten().tolist() for group in readings)
        found = dict(zip(new, totals, strict=True))
        if len(self._known) < _MOST_REMEMBERED:
            self._known.update(found)
        return [found.get(key) or self._known[key] for key in keys]


def log_probs_of(readings: Sequence[Sequence[CompletionOutputs]]) -> list[Tensor]:
    return [torch.tensor(reading.log_probs) for group in readings for reading in group]


def _key(group: Group) -> bytes:
    tokens = repr((group.prompt, [(each.ids, each.weights) for each in group.completions]))
    return hashlib.blake2b(tokens.encode(), digest_size=16).digest()
