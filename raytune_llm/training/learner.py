"""The learner: a model and its optimiser, behind five verbs.

    learner = Learner(model, OptimizerFactory(settings))
    learner.forward(groups)                     # log-probs, without gradient
    learner.forward_backward(groups, sft_loss)  # calls add up...
    learner.optim_step(learning_rate=1e-4)      # ...until this one
    learner.save(folder)
    learner.load(folder)

With several workers, each calls every method with all of the groups and gets the same result. The
learner splits the groups into micro-batches, and each worker runs its share of those.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from raytune_llm.data.groups import Completion, Group
from raytune_llm.engines.base import WEIGHT, Backend
from raytune_llm.engines.optimizers import (
    OptimizerFactory,
    set_learning_rate,
    updates_taken,
)
from raytune_llm.errors import (
    MicroBatchTooLarge,
    Refusal,
    UserError,
    first_line,
    is_out_of_memory,
    some_of,
)
from raytune_llm.losses.terms import LossFn, Sum, Terms, Unit, count_units, sft_loss
from raytune_llm.models.batch import Batch, make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.image_inputs import count_images
from raytune_llm.models.inference import CompletionOutputs, regroup, split_outputs
from raytune_llm.models.model import Model, Outputs
from raytune_llm.models.origin import STATE_FILE
from raytune_llm.storage.location import Location
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.state_files import StoredState, write_state

Metrics = dict[str, float]
Counts = dict[Unit, float]

# A worker with no groups in a micro-batch runs this, since ZeRO needs every worker to take part.
_DUMMY = Group([0], [Completion.trained([0])])


class Learner:
    def __init__(
        self,
        model: Model,
        optimizer: OptimizerFactory,
        *,
        hardware: Hardware | None = None,
        backend: Backend | None = None,
        comm: Communicator | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        """By default it trains in this process alone, with plain torch."""
        self.model = model
        self.hardware = hardware or Hardware.detect()
        self.comm = comm or Communicator()
        self.engine = (backend or Backend()).engine(model, optimizer, self.hardware)
        # The members of a sequence-parallel group run the same micro-batches, a part of each.
        self._sp_size = model.sequence_parallel.size
        self._replica = self.comm.rank // self._sp_size
        per_worker = micro_batch_tokens or self.hardware.micro_batch_tokens
        self.micro_batch_tokens = per_worker * self._sp_size
        self._pending: _PendingStep | None = None
        self._has_optimizer_state = False
        self._last_total: tuple[Unit, float] | None = None  # of the last step of several calls

    @torch.no_grad()
    def forward(self, groups: Sequence[Group]) -> list[list[CompletionOutputs]]:
        """The model's log-probs, values or score for each completion of each group."""
        self.model.eval()
        local: dict[int, list[CompletionOutputs]] = {}
        for indices, batch in self._micro_batches(self.model.micro_batcher.split_unshared(groups)):
            with self._explaining_oom(batch):
                outputs = self.engine.forward(batch)
            local.update(zip(indices, split_outputs(outputs, batch), strict=False))
        found = {
            index: each for part in self.comm.all_gather(local) for index, each in part.items()
        }
        return regroup(found, groups)

    def forward_backward(
        self, groups: Sequence[Group], loss: LossFn, *, skipped: Sequence[Group] = ()
    ) -> None:
        """Add the gradient of `loss` on these groups to that of the next `optim_step`.

        A loss returns sums, which are divided by a count, such as of tokens, over all the calls of
        a step. A loss whose terms have different denominators takes the whole step in one call.
        `skipped` groups count in the denominators and are not run: their terms must all be 0.

        The first call never waits for the device, so the host prepares the next micro-batch while
        a GPU computes.
        """
        if not self._has_optimizer_state:
            self.init_optimizer_state()
        self.model.train()
        counts = count_units([*groups, *skipped])
        step = self._pending = self._pending or _PendingStep()
        if must_check := bool(groups) and step.has_groups:
            self._common_unit(step.units)  # the earlier calls' terms; this one's are checked below
        elif not step.has_groups:
            step.expect(counts, self._last_total if self.hardware.dtype == torch.float16 else None)
        for indices, batch in self._micro_batches(groups):
            with self._explaining_oom(batch):
                outputs = self.engine.forward(batch)
                anchor = _anchor(outputs)
                terms, parts = _loss_terms(loss, outputs, batch) if indices else (None, [])
                if must_check:  # before the gradient changes, so that the step can still be taken
                    self._common_unit(step.units | {part.over for part in parts})
                    must_check = False
                value = step.add(terms, parts) if terms else anchor.new_zeros(())
                # This adds nothing to a finite loss. Any other it turns into a gradient that is
                # not finite either, even past a clamp, and every worker's engine skips the step.
                self.engine.backward(value / self._sp_size + 0 * value.detach() * anchor)
        step.counts = _add_counts(step.counts, counts)

    def optim_step(self, learning_rate: float) -> Metrics:
        """Divide the accumulated gradient by the step's count, clip it, and update the weights.

        Returns the step's mean `loss`, the loss's own metrics, and `grad_norm` before clipping.
        If that is not finite, the weights and the optimiser state stay as they were.
        """
        if not (step := self._pending):
            raise Refusal("There is no gradient to apply. Call `forward_backward` first.")
        scale = step.headroom
        if step.counts != step.first:  # there were several calls
            unit = self._common_unit(step.units)
            scale *= (step.first[unit] or 1) / (step.counts[unit] or 1)
            self._last_total = unit, step.counts[unit]
        self._pending = None
        set_learning_rate(self.engine.optimizers, learning_rate)
        norm = self.engine.step(scale)
        return step.sums.means(step.counts, self.comm, self._sp_size) | {"grad_norm": norm}

    def discard_gradient(self) -> None:
        """Forget the calls since the last `optim_step`.

        Each ZeRO stage keeps the gradient in private buffers, and clears them in a skipped step.
        """
        if not self._pending:
            return
        self._pending, scaling = None, self.engine.loss_scale()
        for _, batch in self._micro_batches([_DUMMY]):
            self.engine.backward(math.nan * _anchor(self.engine.forward(batch)))
        self.engine.step()
        self.engine.restore_loss_scale(scaling)

    def save(self, folder: Path) -> None:
        """Write this worker's part of the fp32 weights and of the optimiser state.

        Any worker count and ZeRO stage can load a folder that has all the workers' files.
        """
        if not self._has_optimizer_state:
            self.init_optimizer_state()
        state = write_state(self.engine, folder, self.comm)
        state |= {"updates": updates_taken(self.engine.optimizers)}
        state |= {"loss_scale": self.engine.loss_scale()}
        if self.comm.is_rank0:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state))

    def load(self, folder: Path | Location, *, weights_only: bool = False) -> None:
        """Restore what `save` wrote. With `weights_only`, the optimiser starts anew."""
        if self._pending:
            raise Refusal("A gradient is waiting to be applied. Call `optim_step` before `load`.")
        self.comm.barrier()  # rank 0 may still be writing it
        stored = StoredState(Location.of(folder) if isinstance(folder, Path) else folder, self.comm)
        names = self._stored_names(stored.shapes(), str(folder))
        if not self.is_finite():  # the step that hands over the loaded weights would be skipped
            self.engine.zero_weights()
        stored.load(self.engine, [WEIGHT], names)
        if weights_only and self._has_optimizer_state:
            self.engine.clear_optimizer_state()
        self.init_optimizer_state(0 if weights_only else stored.about["updates"])
        if not weights_only:
            self.engine.restore_loss_scale(stored.about["loss_scale"])
            stored.load(self.engine, self.engine.slots(), names)
        self.comm.barrier()  # any worker may now replace it

    def init_optimizer_state(self, updates_done: int = 0) -> None:
        """Take an empty step at learning rate 0, which changes no weight.

        It makes the optimiser create its state, and copies the fp32 master weights to the model.
        The verbs do this when they need to. It draws random numbers, so seed after it.
        """
        self._has_optimizer_state = True
        self.forward_backward([], sft_loss)  # with no groups, no loss is computed
        self.optim_step(0.0)
        self.engine.set_updates_taken(updates_done)

    @torch.no_grad()
    def evaluate(self, chunks: Iterable[Sequence[Group]], loss: LossFn) -> Metrics:
        """The mean of the loss and of its metrics over all the chunks, without gradient."""
        self.model.eval()
        counts, sums = count_units([]), _MetricSums()
        for groups in chunks:
            counts = _add_counts(counts, count_units(groups))
            for indices, batch in self._micro_batches(groups):
                with self._explaining_oom(batch):
                    outputs = self.engine.forward(batch)
                if indices:
                    sums.add(loss(outputs, batch))
        return sums.means(counts, self.comm, self._sp_size)

    def is_finite(self) -> bool:
        """Whether the model's outputs are still finite."""
        ((outputs,),) = self.forward([_DUMMY])
        return all(map(math.isfinite, [*outputs.log_probs, outputs.score or 0.0]))

    def split(self, group: Group) -> list[Group]:
        """Parts that each fit a micro-batch, for a loss that does not couple the completions."""
        return self.model.micro_batcher.split(group, self.micro_batch_tokens)

    def local_indices(self, groups: Sequence[Group]) -> list[int]:
        """Which of the groups this worker would train on. Only those need their columns here."""
        return [index for indices in self._assign(groups)[self._replica] for index in indices]

    def _micro_batches(self, groups: Sequence[Group]) -> Iterator[tuple[list[int], Batch]]:
        """This worker's, each with the indices of its groups. Every worker has equally many."""
        by_replica = [batches or [[]] for batches in self._assign(groups)]
        for at_once in zip(*by_replica, strict=True):
            members = [[groups[index] for index in indices] for indices in at_once]
            passes = max(map(count_images, members)) if self.model.has_tower else 0
            batch = make_batch(members[self._replica] or [_DUMMY], self.hardware.device, passes)
            yield at_once[self._replica], batch

    def _assign(self, groups: Sequence[Group]) -> list[list[list[int]]]:
        """The micro-batches of each replica: a worker, or a sequence-parallel group of them."""
        replicas = self.comm.size // self._sp_size
        return self.model.micro_batcher.assign(groups, self.micro_batch_tokens, replicas)

    def _common_unit(self, local: set[Unit]) -> Unit:
        """The one denominator of a step of several calls. Some workers may have seen no loss."""
        unit, *others = sorted({unit for each in self.comm.all_gather(local) for unit in each})
        if others:
            raise Refusal(
                f"The terms of this step's loss have different denominators ({unit}, "
                f"{', '.join(others)}), so calls of `forward_backward` cannot be added up. Pass "
                "all of the step's groups in one call, and then call `optim_step`."
            )
        return unit

    def _stored_names(self, shapes: dict[str, tuple[int, ...]], name: str) -> dict[str, str]:
        """This model's name for each stored weight. They must be those that it trains."""
        names = self.model.current_names(shapes)
        stored = {(now, shapes[old]) for old, now in names.items()}
        trained = {(n, tuple(shape)) for n, shape in self.engine.shapes().items()}
        if different := {n for n, _ in stored ^ trained}:
            raise Refusal(
                f"{name} does not hold the weights that this run trains; see "
                f"{some_of(different, most=1)}. Tune as it did, or give it as `model_name_or_path`."
            )
        return names

    @contextmanager
    def _explaining_oom(self, batch: Batch) -> Iterator[None]:
        """Tell a micro-batch that could be smaller from one that cannot be split."""
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            tokens, (first, *others) = self.model.micro_batcher.cost(batch.groups), batch.groups
            if others or (len(first.completions) > 2 and tokens <= self.micro_batch_tokens):
                raise MicroBatchTooLarge(tokens // self._sp_size) from None
            raise UserError(
                f"Out of memory in a micro-batch of {tokens:,} tokens that cannot be divided. "
                "Lower `cutoff_len`, or try `gradient_checkpointing`, `sequence_parallel_size` or "
                f"`deepspeed: zero3`; `raytune-llm check` estimates each.\n  {first_line(error)}"
            ) from None


class _MetricSums:
    """Sums over micro-batches. They stay on the device until `means`, so nothing waits for it."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, Unit], Tensor] = {}

    def add(self, terms: Terms) -> None:
        losses = [("loss", part) for part in (terms.loss, *terms.more_losses)]
        for name, (value, unit) in [*losses, *terms.metrics.items()]:
            self._sums[name, unit] = self._sums.get((name, unit), 0) + value.detach().double()

    def means(self, counts: Counts, comm: Communicator, copies: int) -> Metrics:
        """Over all workers, `copies` of which have computed each sum."""
        means: Metrics = {}
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        for sums in comm.all_gather(dict(zip(self._sums, values, strict=True))):
            for (name, unit), value in sums.items():
                if counts[unit] or name == "loss":
                    means[name] = means.get(name, 0.0) + value / (counts[unit] or 1) / copies
        return means


@dataclass
class _PendingStep:
    """What the calls of `forward_backward` have accumulated since the last `optim_step`.

    The step's count is not known until its last call, and an undivided sum would overflow fp16.
    So every call divides by the first one's counts, and `optim_step` corrects the gradient. In
    fp16, a small first call is no guide to the others, and the last step's total is.
    """

    counts: Counts = field(default_factory=lambda: count_units([]))  # over all the calls
    first: Counts = field(default_factory=lambda: count_units([]))  # of the first with groups
    headroom: float = 1.0  # a further divisor of every term
    units: set[Unit] = field(default_factory=set)  # the denominators that this worker has seen
    sums: _MetricSums = field(default_factory=_MetricSums)

    @property
    def has_groups(self) -> bool:
        return bool(self.counts["groups"])

    def expect(self, first: Counts, last_total: tuple[Unit, float] | None) -> None:
        self.first = first
        if last_total and first["groups"]:
            unit, total = last_total
            self.headroom = max(total / (first[unit] or 1), 1.0)

    def add(self, terms: Terms, parts: Sequence[Sum]) -> Tensor:
        """Record a micro-batch's metrics, and return its share of the step's loss."""
        self.units |= {part.over for part in parts}
        self.sums.add(terms)
        shares = [value / ((self.first[unit] or 1) * self.headroom) for value, unit in parts]
        return torch.stack(shares).sum().float()


def _anchor(outputs: Outputs) -> Tensor:
    """A number that depends on all of the outputs."""
    return torch.cat([each.flatten() for each in outputs if each is not None]).sum()


def _loss_terms(loss: LossFn, outputs: Outputs, batch: Batch) -> tuple[Terms, list[Sum]]:
    """What is logged, and what is minimised: that includes the model's own penalty, as of a MoE."""
    terms = loss(outputs, batch)
    parts = [terms.loss, *terms.more_losses]
    if outputs.penalty is not None:
        parts.append(Sum(outputs.penalty * len(batch.ids), "positions"))
        terms = terms._replace(metrics=terms.metrics | {"penalty": parts[-1]})
    return terms, parts


def _add_counts(counts: Counts, more: Counts) -> Counts:
    return {unit: count + more[unit] for unit, count in counts.items()}
