"""What `eval` needs of each way to test a model."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Protocol

from raytune_llm.serving.batch import BatchJob, Record
from raytune_llm.storage.location import Location

BatchRunner = Callable[[BatchJob], Iterable[Record]]  # has the work done, wherever that is
# For each line of the report, a value for each of its items; None if that item has none.
Scores = dict[str, list[float | None]]


class EvalTask(BatchJob, Protocol):
    def mark(self, records: list[Record], folder: Location) -> Scores:
        """It also writes the model's answers. Each model gets the same items, in the same order."""


_Z = NormalDist().inv_cdf(0.975)

Summary = dict[str, float | None]


def summarise(marks: Sequence[float | None], baseline: Sequence[float | None] = ()) -> Summary:
    """A difference is over the items that both have. One item has no error, and no interval."""
    values = [value for value in marks if value is not None]
    found: Summary = {"mean": fmean(values), "stderr": _error(values), "count": len(values)}
    pairs = zip(marks, baseline, strict=False)
    if differences := [a - b for a, b in pairs if a is not None and b is not None]:
        mean, error = fmean(differences), _error(differences)
        found |= {"difference": mean, "low": None, "high": None}
        if error is not None:
            margin = _student(len(differences) - 1) * error
            found |= {"low": mean - margin, "high": mean + margin}
    return found


def _error(values: list[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _student(degrees: int) -> float:
    """Student's t for 95%, by Cornish and Fisher's series. From 3 degrees it is within 1%."""
    if degrees < 3:
        return (12.706, 4.303)[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))
