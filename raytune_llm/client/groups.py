"""Checking a user's groups on the driver, so that a mistake reaches no worker and no gradient."""

import operator
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytune_llm.client.losses import CrossEntropy, Loss, PolicyLoss, StageLoss, UserLoss
from raytune_llm.data.groups import Completion, Group
from raytune_llm.data.images.tokens import ImageToken, images_in
from raytune_llm.errors import UserError

SAMPLER_LOG_PROBS = "sampler_log_probs"
_POLICY_COLUMNS = (
    *("advantages", "old_log_probs", SAMPLER_LOG_PROBS),
    *("reference_log_probs", "teacher_log_probs", "entropy_mask"),
)


@dataclass(frozen=True, kw_only=True)
class SampledCompletion(Completion):
    text: str  # without the stop token
    is_truncated: bool
    temperature: float  # of its log-probs

    @property
    def log_probs(self) -> list[float]:
        return list(self.columns[SAMPLER_LOG_PROBS])


@dataclass(frozen=True)
class GroupChecker:
    vocabulary: int
    max_length: int
    image_refusal: str | None  # None if the model takes images

    def tokens(self, groups: Any) -> list[Group]:
        """The groups with plain lists of ids and weights, and no token columns."""
        found = []
        for number, group in enumerate(_listed(groups)):
            with _in(f"Group {number}"):
                prompt = self.ids(group.prompt, "prompt")
                if not group.completions:
                    raise UserError("it has no completion. Give a row with an answer, or `sample`.")
                completions = list(map(self._completion, group.completions))
                found.append(Group(prompt, completions, group.columns))
                if (length := found[-1].length) > self.max_length:
                    raise UserError(
                        f"it has a sequence of {length:,} tokens, and the limit is "
                        f"{self.max_length:,}. Shorten it, or raise `cutoff_len`."
                    )
        return found

    def for_loss(self, groups: Any, loss: Loss) -> list[Group]:
        """The groups with the columns that the loss reads, as a row for each scored token."""
        given = _listed(groups)
        plain, names, found = self.tokens(given), _token_columns(given, loss), []
        for number, (group, own) in enumerate(zip(given, plain, strict=True)):
            with _in(f"Group {number}"):
                _require_shape(own, loss)
                completions = [
                    each.with_columns(**_columns(original, each, names, loss))
                    for original, each in zip(group.completions, own.completions, strict=True)
                ]
                found.append(Group(own.prompt, completions, _group_columns(own, loss)))
                if isinstance(loss, UserLoss):
                    _require_same_columns(found[-1], found[0])
        return found

    def ids(self, given: Any, name: str) -> list[int]:
        try:
            ids = [id if isinstance(id, ImageToken) else operator.index(id) for id in _plain(given)]
        except TypeError:
            raise UserError(f"its {name} must be a list of token ids, not {given!r:.60}.") from None
        if not ids:
            raise UserError(f"its {name} has no tokens.")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            plain = (id for id in ids if not isinstance(id, ImageToken))
            if wrong := [id for id in plain if not 0 <= id < self.vocabulary]:
                raise UserError(
                    f"its {name} has the id {wrong[0]}. Ids go from 0 to {self.vocabulary - 1}."
                )
            if self.image_refusal:
                raise UserError(self.image_refusal)
            try:
                images_in(ids)
            except ValueError as error:
                raise UserError(f"its {name} has a part of an image. {error}") from None
        return ids

    def _completion(self, given: Any) -> Completion:
        if not isinstance(given, Completion):
            raise UserError(f"a completion must be a Completion, not {type(given).__name__}.")
        ids, weights = self.ids(given.ids, "completion"), _numbers(given.weights, "weights")
        if weights.shape != (len(ids),) or weights.min() < 0:
            raise UserError(f"a completion of {len(ids)} ids needs as many `weights`, from 0 up.")
        if any(weight and id < 0 for id, weight in zip(ids, weights, strict=True)):
            raise UserError("an image's tokens must have the weight 0.")
        return Completion(ids, weights.tolist())


def temperature_of(groups: Any, default: float, sampled_at: Collection[float] = ()) -> float:
    """That at which the completions were sampled, so that all their log-probs are comparable.

    `sampled_at` are those of the client's samples so far, from which completions may be rebuilt.
    """
    every = (each for group in _listed(groups) for each in group.completions)
    found = {each.temperature for each in every if isinstance(each, SampledCompletion)}
    if len(found) > 1:
        raise UserError(
            f"These completions were sampled at the temperatures {sorted(found)}. Give each "
            "temperature a call of its own."
        )
    if not found and sampled_at and default not in sampled_at:
        raise UserError(
            f"These completions do not say at which temperature they were sampled. The client's is "
            f"{default:g}, and it has only sampled at {', '.join(f'{t:g}' for t in sampled_at)}. "
            "Give `temperature` to the client, in place of `sample`."
        )
    return found.pop() if found else default


def has_log_probs(group: Group) -> bool:
    """Whether a column holds some, which a loss of the user's own then compares with its own."""
    return any(name.endswith("log_probs") for name in column_shapes(group, group.completions[0]))


def column_shapes(group: Group, completion: Completion) -> dict[str, tuple[int, ...]]:
    """Of one token's value in each column."""
    shapes = {name: np.shape(value) for name, value in group.columns.items()}
    return shapes | {name: np.shape(rows)[1:] for name, rows in completion.columns.items()}


def _require_same_columns(group: Group, first: Group) -> None:
    expected = column_shapes(first, first.completions[0])
    for completion in group.completions:
        if different := column_shapes(group, completion).items() ^ expected.items():
            raise UserError(
                f"the column `{min(different)[0]}` must be in every group or in none, and always "
                "have the same shape for one token."
            )


def _listed(groups: Any) -> list[Group]:
    listed = list(groups) if isinstance(groups, list | tuple) else [groups]
    if wrong := [each for each in listed if not isinstance(each, Group)]:
        raise UserError(
            f"Give a flat list of Group, as `encode` and `sample` return, not {wrong[0]!r:.60}."
        )
    return listed


def _require_shape(group: Group, loss: Loss) -> None:
    if isinstance(loss, CrossEntropy | UserLoss):
        return
    if any(weight not in (0, 1) for each in group.completions for weight in each.weights):
        raise UserError(f"the loss {loss.name} takes only the weights 0 and 1.")
    if not isinstance(loss, StageLoss):
        return
    if loss.config.stage == "kto":
        if len(group.completions) != 1 or group.columns.get("desirable") not in (True, False):
            raise UserError(
                "the loss kto needs one completion, and the group's column `desirable`. Encode a "
                "row with a `label`."
            )
    elif len(group.completions) != 2:
        raise UserError(
            f"the loss {loss.name} needs two completions, the chosen and then the rejected. Encode "
            "a row with `chosen` and `rejected`."
        )
    if not all(any(each.weights) for each in group.completions):
        raise UserError(f"the loss {loss.name} needs a scored token in each completion.")


def _token_columns(groups: Sequence[Group], loss: Loss) -> list[str]:
    """Those that every completion must have. A loss looks only at a micro-batch's first."""
    every = [each.columns for group in groups for each in group.completions]
    names = dict.fromkeys(name for columns in every for name in columns)
    if not all(SAMPLER_LOG_PROBS in columns for columns in every):
        names.pop(SAMPLER_LOG_PROBS, None)
    if isinstance(loss, PolicyLoss):
        needed = ["advantages", "old_log_probs"]
        needed += [SAMPLER_LOG_PROBS] * (loss.settings.off_policy_sequence_mask_delta is not None)
        return [name for name in _POLICY_COLUMNS if name in needed or name in names]
    if SAMPLER_LOG_PROBS in names:
        names["old_log_probs"] = None
    return list(names) if isinstance(loss, UserLoss) else []


def _columns(given: Completion, own: Completion, names: list[str], loss: Loss) -> dict[str, Any]:
    scored, found = len(own.weights) - own.weights.count(0), {}
    for name in names:
        source = name if name in given.columns or name != "old_log_probs" else SAMPLER_LOG_PROBS
        if source not in given.columns:
            raise UserError(
                f"a completion lacks the column `{name}`, which the loss {loss.name} needs of "
                f'every one. Add it with `group.with_token_column("{name}", values)`.'
            )
        values = _numbers(given.columns[source], name)
        values = values if values.ndim else np.full(scored, values)
        if len(values) != scored or (values.ndim > 1 and isinstance(loss, PolicyLoss)):
            raise UserError(
                f"a completion's `{name}` has the shape {list(values.shape)}. Give one number, or "
                f"one for each of its {scored} tokens whose weight is not 0."
            )
        found[name] = values
    return found


def _group_columns(group: Group, loss: Loss) -> dict[str, Any]:
    if isinstance(loss, UserLoss):
        return {name: _numbers(value, name).tolist() for name, value in group.columns.items()}
    is_labelled = isinstance(loss, StageLoss) and loss.config.stage == "kto"
    return {"desirable": bool(group.columns["desirable"])} if is_labelled else {}


def _numbers(given: Any, name: str) -> np.ndarray:
    try:
        values = np.array(_plain(given))
    except (TypeError, ValueError, RuntimeError):
        values = np.array(None)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise UserError(f"`{name}` must hold finite numbers, not {given!r:.60}.")
    return values.astype(float)


def _plain(given: Any) -> Any:
    """A tensor or an array as a list."""
    return given.tolist() if hasattr(given, "tolist") else given


@contextmanager
def _in(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
