"""Right-or-wrong scores of a completion, and a row's score over several completions."""

import json
from collections import Counter
from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any

from raytune_llm.evaluation.task import Scores

EXACT_MATCH, TOOL_CALL_ACCURACY = "exact_match", "tool_call_accuracy"


def same_calls(made: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether they call the same tools with the same arguments, in any order."""
    return Counter(map(_comparable_call, made)) == Counter(map(_comparable_call, expected))


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of the chance that one of k completions passes (Chen et al., 2021)."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def by_row(scores: Scores, samples: int, ks: Sequence[int]) -> Scores:
    """Each row's mean over its consecutive `samples`, and its pass@k where scores are 0 or 1.

    The row is then the unit of every interval, since its completions are not independent.
    """
    found: Scores = {}
    for name, values in scores.items():
        starts = range(0, len(values), samples)
        rows = [[each for each in values[at : at + samples] if each is not None] for at in starts]
        found[name] = [fmean(row) if row else None for row in rows]
        may_pass = name in (EXACT_MATCH, TOOL_CALL_ACCURACY) or name.startswith("rewards/")
        if may_pass and set(values) <= {0, 1, None}:
            for k in ks:
                found[f"{name}/pass@{k}"] = [
                    pass_at_k(len(row), row.count(1), k) if len(row) >= k else None for row in rows
                ]
    return {name: own for name, own in found.items() if any(v is not None for v in own)}


def _comparable_call(call: Any) -> Any:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    try:
        return name, _comparable(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, RecursionError):
        return name, arguments


def _comparable(value: Any) -> Any:
    """A JSON value that hashes. The order of keys does not count, 1 is 1.0, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return f"{value}".encode() if isinstance(value, bool) else value
