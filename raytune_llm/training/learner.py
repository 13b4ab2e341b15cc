"""Running a step's groups through the model, on however many workers and passes there are.

Every worker calls each method with all of the groups, and gets the same answer.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from raytune_llm.data.groups import Completion, Group
from raytune_llm.engines.base import WEIGHT, Engine
from raytune_llm.engines.optimizers import set_learning_rate, set_updates_taken
from raytune_llm.errors import MicroBatchTooLarge, UserError, first_line, is_out_of_memory
from raytune_llm.losses.terms import Objective, Sum, Terms, Unit, count_units
from raytune_llm.models.batch import Batch, make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import CompletionOutputs, regroup, split_outputs
from raytune_llm.models.model import Model, Outputs, network_weights
from raytune_llm.models.sequence_parallel import NO_SEQUENCE_PARALLEL, SequenceParallelGroup
from raytune_llm.training.distributed import Communicator

Metrics = dict[str, float]
Counts = dict[Unit, float]

_BUCKET_BYTES = 2**28

# A worker with no groups for a pass runs this, since ZeRO needs it to take part.
_FILLER = Group([0], [Completion.trained([0])])


@dataclass(frozen=True)
class Learner:
    model: Model
    engine: Engine
    objective: Objective
    comm: Communicator
    hardware: Hardware
    micro_batch_tokens: int
    team: SequenceParallelGroup = NO_SEQUENCE_PARALLEL  # its members run the same passes

    def prime(self, updates_done: int = 0) -> None:
        """An empty step at rate 0, which changes no weight.

        It makes the optimiser create its state, and hands the fp32 weights to the model.
        """
        self.update([], rate=0.0)
        set_updates_taken(self.engine.optimizers, updates_done)

    def update(self, groups: Sequence[Group], rate: float) -> Metrics:
        """One optimiser step. With no groups, the gradient is zero.

        No pass waits for the device, so the host prepares the next one while a GPU computes.
        """
        self.model.train()
        counts, tally = count_units(groups), _Tally()
        for indices, batch in self._passes(groups):
            with self._minding_memory(batch):
                outputs = self.engine.forward(batch)
                every = torch.cat([each.flatten() for each in outputs if each is not None]).sum()
                loss = self._loss(outputs, batch, counts, tally) if indices else every.new_zeros(())
                # This adds nothing to a finite loss. Any other it turns into a gradient that is
                # not finite either, even past a clamp, and every worker's engine skips the step.
                self.engine.backward(loss / self.team.size + 0 * loss.detach() * every)
        set_learning_rate(self.engine.optimizers, rate)
        norm = self.engine.step()
        return tally.means(counts, self.comm, self.team.size) | {"grad_norm": norm}

    @torch.no_grad()
    def evaluate(self, chunks: Iterable[Sequence[Group]]) -> Metrics:
        self.model.eval()
        counts, tally = count_units([]), _Tally()
        for groups in chunks:
            counts = {unit: counts[unit] + more for unit, more in count_units(groups).items()}
            for indices, batch in self._passes(groups):
                outputs = self._forward(batch)
                if indices:
                    tally.add(self.objective(outputs, batch))
        return tally.means(counts, self.comm, self.team.size)

    @torch.no_grad()
    def forward(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        """What the model makes of each group's completions now."""
        self.model.eval()
        mine: dict[int, list[CompletionOutputs]] = {}
        for indices, batch in self._passes(self.model.micro_batcher.split_unshared(groups)):
            readings = split_outputs(self._forward(batch), batch)
            mine.update(zip(indices, readings, strict=False))
        found = {index: read for part in self.comm.all_gather(mine) for index, read in part.items()}
        return regroup(found, groups)

    def is_sound(self) -> bool:
        """Whether the model still gives numbers."""
        ((reading,),) = self.forward([_FILLER])
        return all(map(math.isfinite, [*reading.log_probs, reading.score or 0.0]))

    def held(self) -> list[Tensor]:
        """The trainable weights that the model computes with; under ZeRO-3, our shards of them."""
        self.engine.release()
        own = [getattr(weight, "ds_tensor", weight) for weight in self.model.trainable().values()]
        return [*own, *self.engine.fp32_copies.values()]

    def collect(self, slot: str = WEIGHT) -> dict[str, Tensor]:
        """The trainable weights, or a slot of their state, on the first worker's CPU."""
        tensors = {}
        for name in self.model.trainable():
            if slot == WEIGHT or slot in self.engine.slots(name):
                whole = self.engine.read(name, slot)
                if self.comm.is_rank0:
                    tensors[name] = whole.cpu()
        return tensors

    def buckets(self, is_wanted: bool) -> Iterator[dict[str, Tensor]]:
        """The network's trainable weights as it computes with them, whole, a few at a time.

        Under ZeRO-3 they are gathered as they are drawn, so a worker that wants none must draw too.
        """
        bucket, size = {}, 0
        for name, weight in self.model.trainable().items():
            if not network_weights({name: weight}):
                continue
            used = self.engine.fp32_copies.get(name, weight)
            whole = self.engine.read(name, WEIGHT) if hasattr(used, "ds_id") else used.detach()
            if is_wanted:
                bucket[name] = whole.to("cpu", used.dtype, copy=True).contiguous()
                size += bucket[name].nbytes
            if size >= _BUCKET_BYTES:
                yield network_weights(bucket)
                bucket, size = {}, 0
        if bucket:
            yield network_weights(bucket)

    def split(self, group: Group) -> list[Group]:
        """Parts that fit a micro-batch, for a loss that does not couple the completions."""
        return self.model.micro_batcher.split(group, self.micro_batch_tokens)

    def local_indices(self, groups: Sequence[Group]) -> list[int]:
        """Which of the groups this worker would train on. Only they need their columns."""
        return [index for indices in self._dealt(groups) for index in indices]

    def _loss(self, outputs: Outputs, batch: Batch, counts: Counts, tally: "_Tally") -> Tensor:
        """A pass's share of the step's loss."""
        terms = self.objective(outputs, batch)
        tally.add(terms)
        parts = [terms.loss, *terms.more_losses]
        if outputs.penalty is not None:
            parts.append(Sum(outputs.penalty * len(batch.ids), "positions"))
            tally.add_metric("penalty", parts[-1])
        return torch.stack([value / (counts[over] or 1) for value, over in parts]).sum().float()

    def _passes(self, groups: Sequence[Group]) -> Iterator[tuple[list[int], Batch]]:
        for indices in self._dealt(groups) or [[]]:
            members = [groups[index] for index in indices] or [_FILLER]
            yield indices, make_batch(members, self.hardware.device)

    def _dealt(self, groups: Sequence[Group]) -> list[list[int]]:
        workers = self.comm.size // self.team.size
        dealt = self.model.micro_batcher.assign(groups, self.micro_batch_tokens, workers)
        return dealt[self.comm.rank // self.team.size]

    def _forward(self, batch: Batch) -> Outputs:
        with self._minding_memory(batch):
            return self.engine.forward(batch)

    @contextmanager
    def _minding_memory(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            tokens, (first, *others) = self.model.micro_batcher.cost(batch.groups), batch.groups
            if others or (len(first.completions) > 2 and tokens <= self.micro_batch_tokens):
                raise MicroBatchTooLarge(tokens // self.team.size) from None
            raise UserError(
                f"Out of memory in a pass of {tokens:,} tokens that cannot be divided. Lower "
                "`cutoff_len`, or try `gradient_checkpointing`, `sequence_parallel_size` or "
                f"`deepspeed: zero3`; `raytune-llm check` estimates each.\n  {first_line(error)}"
            ) from None


class _Tally:
    """Sums over passes. They stay on the device until the end, so that no pass waits for it."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, Unit], Tensor] = {}

    def add(self, terms: Terms) -> None:
        for part in (terms.loss, *terms.more_losses):
            self.add_metric("loss", part)
        for name, more in terms.metrics.items():
            self.add_metric(name, more)

    def add_metric(self, name: str, more: Sum) -> None:
        self._sums[name, more.over] = (
            self._sums.get((name, more.over), 0) + more.value.detach().double()
        )

    def means(self, counts: Counts, comm: Communicator, copies: int) -> Metrics:
        means: Metrics = {}
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        for sums in comm.all_gather(dict(zip(self._sums, values, strict=True))):
            for (name, over), value in sums.items():
                if counts[over] or name == "loss":
                    means[name] = means.get(name, 0.0) + value / (counts[over] or 1) / copies
        return means
