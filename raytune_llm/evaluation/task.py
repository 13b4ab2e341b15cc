"""The interface of an eval task, and the statistics of the scores that it gives."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, Protocol

from raytune_llm.serving.batch import BatchJob, Record
from raytune_llm.storage.location import Location

# Runs batch inference, on Ray or in this process, and gives a record for each item, in order.
BatchRunner = Callable[[BatchJob], Iterable[Record]]
# By metric or subject, a score for each item; None where an item could not be scored.
Scores = dict[str, list[float | None]]
# `mean`, `stderr` and `count`; against a baseline, also `difference`, `low` and `high`.
Summary = dict[str, float | None]

_Z = NormalDist().inv_cdf(0.975)


class Aggregate(NamedTuple):
    """A figure that is no mean of the items' scores, such as perplexity. It has no interval."""

    value: float
    items: int


Metrics = Mapping[str, list[float | None] | Aggregate]


class EvalTask(Protocol):
    """One model's evaluation. Every model gets the same items, in the same order."""

    def run(self, run_batch: BatchRunner, folder: Location) -> Metrics:
        """Scores the model, and writes its predictions to `folder`."""


def summarise_all(metrics: Metrics, baseline: Metrics) -> dict[str, Summary]:
    found: dict[str, Summary] = {}
    for name, own in metrics.items():
        other = baseline.get(name)
        if not isinstance(own, Aggregate):
            found[name] = summarise(own, other if isinstance(other, list) else ())
            continue
        found[name] = {"mean": own.value, "stderr": None, "count": own.items}
        if isinstance(other, Aggregate):
            found[name] |= {"difference": own.value - other.value, "low": None, "high": None}
    return found


def summarise(scores: Sequence[float | None], baseline: Sequence[float | None] = ()) -> Summary:
    """The mean with its standard error, and the paired difference from `baseline`.

    The difference is over the items that both have a score for; `low` and `high` bound its 95%
    confidence interval. With a single item, the standard error and the interval are None.
    """
    values = [value for value in scores if value is not None]
    found: Summary = {
        "mean": fmean(values),
        "stderr": _standard_error(values),
        "count": len(values),
    }
    pairs = zip(scores, baseline, strict=False)
    if differences := [a - b for a, b in pairs if a is not None and b is not None]:
        mean, error = fmean(differences), _standard_error(differences)
        found |= {"difference": mean, "low": None, "high": None}
        if error is not None:
            margin = _student_t(len(differences) - 1) * error
            found |= {"low": mean - margin, "high": mean + margin}
    return found


def _standard_error(values: list[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _student_t(degrees: int) -> float:
    """Student's t for 95%, by Cornish and Fisher's series. From 3 degrees it is within 1%."""
    if degrees < 3:
        return (12.706, 4.303)[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))
