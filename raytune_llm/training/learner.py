"""Running a step's groups through the model, on however many workers and passes there are.

Every worker calls each method with all of the groups, and gets the same answer.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raytune_llm.data.groups import Completion, Group
from raytune_llm.models.batch import Batch, make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import Reading, read_outputs
from raytune_llm.models.model import Model
from raytune_llm.models.passes import deal
from raytune_llm.objectives.terms import Objective, Sum, Terms, Unit, count_units
from raytune_llm.training.engine import WEIGHT, Engine
from raytune_llm.training.optimizers import set_rate, set_updates_taken
from raytune_llm.training.world import World

log = logging.getLogger(__name__)

Metrics = dict[str, float]

# A worker with no groups for a pass runs this, since ZeRO needs it to take part.
_FILLER = Group([0], [Completion.trained([0])])


@dataclass(frozen=True)
class Learner:
    model: Model
    engine: Engine
    objective: Objective
    world: World
    hardware: Hardware
    tokens_per_pass: int

    def prime(self, updates_done: int = 0) -> None:
        """An empty step at rate 0, which changes no weight.

        It makes the optimiser create its state, and hands the fp32 weights to the model.
        """
        self.update([], rate=0.0)
        set_updates_taken(self.engine.optimizers, updates_done)

    def update(self, groups: Sequence[Group], rate: float) -> Metrics:
        """One optimiser step. With no groups, the gradient is zero."""
        self.model.train()
        counts, tally = count_units(groups), _Tally()
        for indices, batch in self._passes(groups):
            outputs = self.engine.forward(batch)
            if indices:
                terms = self.objective(outputs, batch)
                tally.add(terms)
                loss = terms.loss.value / (counts[terms.loss.over] or 1)
                if outputs.penalty is not None:
                    penalty = Sum(outputs.penalty * len(batch.ids), "positions")
                    tally.add_metric("penalty", penalty)
                    loss = loss + penalty.value / counts["positions"]
            else:
                loss = 0 * torch.cat([o.flatten() for o in outputs if o is not None]).sum()
            self.engine.backward(loss)
        set_rate(self.engine.optimizers, rate)
        norm = self.engine.step()
        if not math.isfinite(norm):
            log.warning("A gradient was not finite, as is usual early in float16. ZeRO skips it.")
        return tally.means(counts, self.world) | {"grad_norm": norm}

    @torch.no_grad()
    def evaluate(self, chunks: Iterable[Sequence[Group]]) -> Metrics:
        self.model.eval()
        counts, tally = count_units([]), _Tally()
        for groups in chunks:
            counts = {unit: counts[unit] + more for unit, more in count_units(groups).items()}
            for indices, batch in self._passes(groups):
                outputs = self.engine.forward(batch)
                if indices:
                    tally.add(self.objective(outputs, batch))
        return tally.means(counts, self.world)

    @torch.no_grad()
    def read(self, groups: Sequence[Group]) -> list[list[Reading]]:
        """What the model makes of each group's completions now."""
        self.model.eval()
        mine: dict[int, list[Reading]] = {}
        for indices, batch in self._passes(groups):
            readings = read_outputs(self.engine.forward(batch), batch)
            mine.update(zip(indices, readings, strict=False))
        found = {index: read for part in self.world.gather(mine) for index, read in part.items()}
        return [found[index] for index in range(len(groups))]

    def collect(self, slot: str = WEIGHT, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """The trainable weights, or a slot of their state, on the first worker's CPU."""
        tensors = {}
        for name in self.model.trainable():
            if slot == WEIGHT or slot in self.engine.slots(name):
                whole = self.engine.read(name, slot)
                if self.world.is_first:
                    tensors[name] = whole.to("cpu", dtype)
        return tensors

    def _passes(self, groups: Sequence[Group]) -> Iterator[tuple[list[int], Batch]]:
        dealt = deal([group.size for group in groups], self.tokens_per_pass, self.world.size)
        for indices in dealt[self.world.rank] or [[]]:
            members = [groups[index] for index in indices] or [_FILLER]
            yield indices, make_batch(members, self.hardware.device)


class _Tally:
    """Sums over passes. They stay on the device until the end, so that no pass waits for it."""

    def __init__(self) -> None:
        self._sums: dict[str, Sum] = {}

    def add(self, terms: Terms) -> None:
        for name, more in {"loss": terms.loss, **terms.metrics}.items():
            self.add_metric(name, more)

    def add_metric(self, name: str, more: Sum) -> None:
        earlier = self._sums[name].value if name in self._sums else 0
        self._sums[name] = Sum(earlier + more.value.detach().double(), more.over)

    def means(self, counts: dict[Unit, float], world: World) -> Metrics:
        mine = {
            name: float(value) / (counts[over] or 1) for name, (value, over) in self._sums.items()
        }
        means: Metrics = {}
        for shares in world.gather(mine):
            for name, share in shares.items():
                means[name] = means.get(name, 0.0) + share
        return means
