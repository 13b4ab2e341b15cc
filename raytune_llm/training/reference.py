"""The reference policy of DPO, KTO, PPO and GRPO, and a cache of its log-probs for offline rows."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytune_llm.data.groups import Group
from raytune_llm.models.inference import CompletionOutputs, Reference
from raytune_llm.training.learner import Learner

_MAX_CACHED = 2_000_000  # some 400 MB; a stream could go on for ever

Forward = Callable[[Sequence[Group]], list[list[CompletionOutputs]]]


class ReferencePolicy:
    """A model of its own, local or on Ray Serve, or else the learner with its initial weights.

    Make it before the first update and before any checkpoint is loaded.
    """

    def __init__(self, learner: Learner, model: Reference | None) -> None:
        self._learner, self.model = learner, model
        self._initial_weights = None if model else learner.engine.snapshot()

    def forward(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        """As `Learner.forward`: every worker calls it with all groups, and gets all outputs."""
        comm = self._learner.comm
        if self.model:
            return comm.unshard(self.model.read(comm.shard(list(groups))))
        assert self._initial_weights is not None
        with self._learner.engine.swapped(self._initial_weights):
            return self._learner.forward(groups)


@dataclass(frozen=True)
class ReferenceCache:
    """The reference's total log-prob of each completion, computed when a group is first seen."""

    reference: ReferencePolicy
    total: Callable[[Sequence[Tensor]], Tensor]  # from a group's per-token log-probs
    _cached: dict[bytes, list[float]] = field(default_factory=dict)

    def totals(self, groups: Sequence[Group]) -> list[list[float]]:
        keys = list(map(_key, groups))
        new = {key: g for key, g in zip(keys, groups, strict=True) if key not in self._cached}
        outputs = self.reference.forward(list(new.values())) if new else []
        totals = (self.total(log_probs_of([group])).flatten().tolist() for group in outputs)
        computed = dict(zip(new, totals, strict=True))
        if len(self._cached) < _MAX_CACHED:
            self._cached.update(computed)
        return [computed.get(key) or self._cached[key] for key in keys]


def log_probs_of(outputs: Sequence[Sequence[CompletionOutputs]]) -> list[Tensor]:
    return [torch.tensor(each.log_probs) for group in outputs for each in group]


def _key(group: Group) -> bytes:
    tokens = repr((group.prompt, [(each.ids, each.weights) for each in group.completions]))
    return hashlib.blake2b(tokens.encode(), digest_size=16).digest()
