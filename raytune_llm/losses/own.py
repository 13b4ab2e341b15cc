"""A loss of the user's own: a function of a micro-batch's log-probs and columns.

It returns a loss for each token or for each completion, and never a mean. The learner averages them
over the whole step, so the result cannot depend on how the step is split.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from raytune_llm.errors import UserError
from raytune_llm.losses.terms import ByCompletion, Sum, Terms, completion_index, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.hardware import to_device
from raytune_llm.user_code import UserFunction

if TYPE_CHECKING:  # slow to import, and the driver needs none of it
    from raytune_llm.models.model import Outputs

_Over = Literal["tokens", "completions"]
_LOSS = "loss"
_TRIAL_LENGTHS = [3, 6, 2]


@dataclass(frozen=True)
class ScoredTokens(ByCompletion):
    """What a loss of your own is given: the trained tokens of some completions, end to end.

    Each tensor has a value for each token, but `lengths`. A column is also an attribute, such as
    `advantages`. `sums(values)` and `means(values)` give a value for each completion.
    """

    log_probs: Tensor  # with gradient
    ids: Tensor
    weights: Tensor  # a loss for each token is multiplied by these afterwards
    columns: Mapping[str, Tensor]

    def __getattr__(self, name: str) -> Tensor:
        columns = vars(self).get("columns", {})
        if name not in columns:
            raise AttributeError(
                f"There is no column `{name}`. The columns are: {', '.join(columns) or 'none'}."
            )
        return columns[name]

    @classmethod
    def of(cls, log_probs: Tensor, batch: Batch, **more: Tensor) -> "ScoredTokens":
        """A group's column is repeated for each of its tokens. `more` are further columns."""
        lengths, first = batch.scored_counts, batch.groups[0]
        index = completion_index(lengths, len(batch.targets))
        columns = {name: batch.column(name) for name in first.completions[0].columns}
        if first.columns:
            numbers = [n for n, group in enumerate(batch.groups) for _ in group.completions]
            group_index = to_device(numbers, index.device, torch.long)[index]
            shared = {name: batch.group_column(name).float()[group_index] for name in first.columns}
            columns = shared | columns
        return cls(index, lengths, log_probs, batch.targets, batch.weights, columns | more)


@dataclass(frozen=True)
class OwnLoss:
    """A `LossFn`. The user's function may also return `(losses, {name: values})`, for metrics."""

    function: UserFunction
    call: Callable[[ScoredTokens], Any]
    # Of the loss and of each metric. One micro-batch cannot tell: its completions may be one token.
    units: Mapping[str, _Over]

    @classmethod
    def tried(cls, function: UserFunction, columns: Mapping[str, tuple[int, ...]]) -> "OwnLoss":
        """Runs it on made-up tokens, so that a mistake shows before any weights load.

        `columns` has the shape of one token's value in each: `()` for a number.
        """
        call, everyone = function.load(), range(len(_TRIAL_LENGTHS))
        whole = _made_up(columns, list(everyone))
        returned = _by_name(function, call(whole))
        units = {name: _unit(function, name, each, whole) for name, each in returned.items()}
        loss = cls(function, call, units)
        together = loss._with_gradient(_made_up(columns, list(everyone)))
        alone = zip(*(loss._with_gradient(_made_up(columns, [n])) for n in everyone), strict=True)
        for found, parts in zip(together, alone, strict=True):
            if not torch.allclose(found, torch.cat(parts), rtol=1e-4, atol=1e-6, equal_nan=True):
                raise UserError(
                    f"{function} gives a completion a loss that depends on the other completions, "
                    "or on chance. It is given one micro-batch at a time, so the result would "
                    "depend on how a step is split."
                )
        return loss

    def __call__(self, outputs: "Outputs", batch: Batch) -> Terms:
        assert outputs.log_probs is not None
        tokens = ScoredTokens.of(outputs.log_probs, batch)
        losses, metrics = self.run(tokens)
        return Terms(_summed(losses, self.units[_LOSS], tokens), metrics)

    @property
    def is_per_token(self) -> bool:
        return self.units[_LOSS] == "tokens"

    def on(
        self, log_probs: Tensor, batch: Batch, episodes: ByCompletion, **columns: Tensor
    ) -> tuple[Tensor, dict[str, Sum]]:
        """`run` with further columns, and with each episode's branches as one completion."""
        tokens = ScoredTokens.of(log_probs, batch, **columns)
        index, lengths = episodes.completion_index, episodes.lengths
        return self.run(replace(tokens, completion_index=index, lengths=lengths))

    def run(self, tokens: ScoredTokens) -> tuple[Tensor, dict[str, Sum]]:
        """The losses as the function gives them, and the sums of its metrics."""
        found = _by_name(self.function, self.call(tokens))
        shapes = {name: getattr(values, "shape", None) for name, values in found.items()}
        sizes = {"tokens": tokens.log_probs.shape, "completions": tokens.lengths.shape}
        if shapes != {name: sizes[unit] for name, unit in self.units.items()}:
            raise UserError(
                f"{self.function} must return the same names for each micro-batch, and for each "
                "of them always a value for each token, or always one for each completion."
            )
        losses = found.pop(_LOSS)
        return losses, {n: _summed(v.detach(), self.units[n], tokens) for n, v in found.items()}

    def _with_gradient(self, tokens: ScoredTokens) -> tuple[Tensor, Tensor]:
        losses, _ = self.run(tokens)
        with self.function.blamed():
            if losses.requires_grad:
                losses.sum().backward()
        if tokens.log_probs.grad is None:
            raise UserError(f"{self.function} has no gradient. Compute it from `log_probs`.")
        return losses.detach(), tokens.log_probs.grad


def _summed(values: Tensor, unit: _Over, tokens: ScoredTokens) -> Sum:
    if unit == "tokens":
        return token_sum(values, tokens.weights)
    return Sum((values * 1.0).where(tokens.lengths > 0, 0).sum(), "completions")


def _by_name(function: UserFunction, returned: Any) -> dict[str, Any]:
    match returned:
        case (losses, Mapping() as metrics):
            if taken := {_LOSS, "grad_norm", "lr", "epoch", "tokens"} & metrics.keys():
                raise UserError(f"{function} has a metric `{min(taken)}`. That name is taken.")
            return {_LOSS: losses} | {str(name): values for name, values in metrics.items()}
    return {_LOSS: returned}


def _unit(function: UserFunction, name: str, values: Any, tokens: ScoredTokens) -> _Over:
    if isinstance(values, Tensor) and values.shape == tokens.log_probs.shape:
        return "tokens"
    if isinstance(values, Tensor) and values.shape == tokens.lengths.shape:
        return "completions"
    given = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.60}"
    raise UserError(
        f"{function} must return a tensor with one {name if name == _LOSS else f'`{name}`'} for "
        f"each token or for each completion, not {given}. They are averaged over the whole step "
        "afterwards."
    )


def _made_up(columns: Mapping[str, tuple[int, ...]], completions: list[int]) -> ScoredTokens:
    """Those of the trial's completions. Each has the same values, whichever others are there."""
    generator, lengths = torch.Generator().manual_seed(0), torch.tensor(_TRIAL_LENGTHS)
    index = completion_index(lengths, sum(_TRIAL_LENGTHS))
    is_kept = torch.isin(index, torch.tensor(completions))

    def draw(*shape: int) -> Tensor:
        return torch.rand(len(index), *shape, generator=generator)[is_kept]

    log_probs = -3 * draw()
    values = {name: draw(*shape) for name, shape in columns.items()}
    for name, shape in columns.items():
        if name.endswith("log_probs") and not shape:  # near enough to be inside a clip range
            values[name] = log_probs - 0.4 * values[name]
        elif name == "advantages":
            values[name] = 2 * values[name] - 1
    return ScoredTokens(
        completion_index(lengths[completions], len(log_probs)),
        lengths[completions],
        log_probs.requires_grad_(),
        ids=(100 * draw()).long(),
        weights=torch.ones(len(log_probs)),
        columns=values,
    )
