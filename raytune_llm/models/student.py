"""A model that is compared with a teacher over the vocabulary, a chunk of positions at a time.

A teacher sends its last hidden states, and the student holds a copy of its output layer. So no
logits travel, and full logits never exist. A server can only send its likeliest tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytune_llm.config.model import ForwardSettings
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.batch import Batch
from raytune_llm.models.budgets import logit_rows
from raytune_llm.models.decoder import Decoder
from raytune_llm.models.head import OutputHead
from raytune_llm.models.model import Model, Outputs

ABSENT = -1e9  # the logit of a token that is not compared; -inf would make NaNs of products

Chunk = tuple[Tensor, ...]


class DistillationSpec(NamedTuple):
    divergence: Callable[[Tensor, Tensor], Tensor]  # of the student's logits and the teacher's
    temperature: float
    top_k: int | None
    has_cross_entropy: bool
    teacher_head: OutputHead | None  # None if that is the student's own, or a server's


class Student(Model):
    def __init__(
        self, network: Network, forward: ForwardSettings, lesson: DistillationSpec
    ) -> None:
        super().__init__(network)
        self.head = _ComparingHead(unwrap(network), lesson)
        self.decoder = Decoder(unwrap(network), forward)

    def forward(self, batch: Batch) -> Outputs:
        batch = self.decoder.laid_out(batch)
        hidden = self.decoder(batch, self.training)
        states = hidden.states.index_select(0, batch.sources)
        head = partial(self.decoder.sequence_parallel.map_rows, self.head, states, batch.targets)
        if batch.has("teacher_states"):
            teacher = [batch.column("teacher_states", states.dtype)]
        elif batch.has("teacher_ids"):
            teacher = [batch.column("teacher_log_probs"), batch.column("teacher_ids", torch.long)]
        elif torch.is_grad_enabled():  # an empty pass, whose outputs ZeRO-3 needs to be the usual
            teacher = [batch.weights[:, None], batch.targets[:, None]]
        else:  # it is its own teacher now
            return Outputs(head()[0], states=states)
        log_probs, divergence, entropy = head(*teacher)
        penalty = self._penalty(hidden)
        return Outputs(log_probs, divergence=divergence, cross_entropy=entropy, penalty=penalty)


class _ComparingHead(OutputHead):
    def __init__(self, model: Network, lesson: DistillationSpec) -> None:
        super().__init__(model, lesson.temperature)
        self._lesson = lesson  # in a tuple, the teacher's head is not taken for a part to shard

    def forward(self, hidden: Tensor, targets: Tensor, *teacher: Tensor) -> Chunk:  # type: ignore[override]
        if not teacher:
            return super().forward(hidden, targets)
        compare: Callable[..., Chunk] = self._compare
        if torch.is_grad_enabled():
            recomputed = partial(checkpoint, self._compare, use_reentrant=False)
            compare = recomputed if self.is_trained else self._compare_with_slopes
        rows = max(logit_rows(len(self.weight), hidden.is_cuda) // 4, 64)  # it fills more tables
        chunks = map(compare, *(each.split(rows) for each in (hidden, targets, *teacher)))
        return tuple(map(torch.cat, zip(*chunks, strict=True)))

    def _compare_with_slopes(self, hidden: Tensor, *rest: Tensor) -> Chunk:
        """As `_read_with_slope`."""
        fixed, moved = hidden.detach().requires_grad_(), hidden - hidden.detach()

        def with_slope(values: Tensor) -> Tensor:
            (slope,) = torch.autograd.grad(values.sum(), fixed, retain_graph=True)
            return values.detach() + (moved * slope).sum(-1)

        found = self._compare(fixed, *rest)
        return tuple(with_slope(values) if values.requires_grad else values for values in found)

    def _compare(self, hidden: Tensor, targets: Tensor, *teacher: Tensor) -> Chunk:
        lesson, logits = self._lesson, self.logits(hidden)
        with torch.no_grad():
            log_probs = -F.cross_entropy(logits / self.temperature, targets, reduction="none")
            theirs, ids = self._teacher_logits(logits.shape[1], *teacher)
        own = logits[:, : theirs.shape[1]]
        if ids is not None:
            is_absent = (theirs <= ABSENT) | (ids >= logits.shape[1])
            own = logits.gather(1, ids.masked_fill(is_absent, 0)).masked_fill(is_absent, ABSENT)
            theirs = theirs.masked_fill(is_absent, ABSENT)
        divergence = lesson.divergence(own / self.temperature, theirs / self.temperature)
        if not lesson.has_cross_entropy:
            return log_probs, divergence, torch.zeros_like(log_probs)
        return log_probs, divergence, F.cross_entropy(logits, targets, reduction="none")

    def _teacher_logits(
        self, vocabulary: int, given: Tensor, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """With the ids that they belong to, unless they are all there."""
        if ids is not None:
            return given, ids
        # Models of one family pad their vocabularies to different sizes.
        head = self._lesson.teacher_head or self
        logits = head.logits(given.to(head.weight.dtype))[:, :vocabulary]
        top_k = self._lesson.top_k
        return logits.topk(min(top_k, logits.shape[1])) if top_k else (logits, None)
