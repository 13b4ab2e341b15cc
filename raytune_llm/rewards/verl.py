"""verl's `compute_score`, which scores one completion, as a reward function over many."""

import inspect
import json
from collections.abc import Callable, Mapping
from numbers import Real
from statistics import fmean
from typing import Any


def batched_if_verls(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function is verl's if it takes `solution_str`. Any other is returned as it is."""
    parameters = inspect.signature(function).parameters
    if "solution_str" not in parameters:
        return function
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    needs_source = "data_source" in parameters and (
        parameters["data_source"].default is inspect.Parameter.empty
    )

    def rewards(completions: list[str], **columns: Any) -> Any:
        # Indexing `columns` reports a missing column by its name.
        absent = [None] * len(completions)
        sources = columns["data_source"] if needs_source else columns.get("data_source", absent)
        truths = columns.get("ground_truth") or columns.get("reward_model.ground_truth")
        truths = truths or [_as_dict(cell).get("ground_truth") for cell in columns["reward_model"]]
        extras = map(_as_dict, columns.get("extra_info", absent))
        names = ("data_source", "solution_str", "ground_truth", "extra_info")
        results = [
            function(
                **{k: v for k, v in zip(names, row, strict=True) if takes_all or k in parameters}
            )
            for row in zip(sources, map(str, completions), truths, extras, strict=True)
        ]

        async def once_awaited() -> list[Any]:
            return _scores([await each for each in results], columns["log_metric"])

        if any(map(inspect.isawaitable, results)):
            return once_awaited()
        return _scores(results, columns["log_metric"])

    return rewards


def _as_dict(cell: Any) -> dict[str, Any]:
    """A copy, since a group's completions share the row. A CSV file holds it as JSON."""
    return dict(json.loads(cell) if isinstance(cell, str) else cell or {})


def _scores(results: list[Any], log_metric: Callable[[str, float], None]) -> list[Any]:
    """A dict holds the reward as `score`. Its other numbers are logged."""
    dicts = [each for each in results if isinstance(each, Mapping)]
    for name in {name for each in dicts for name in each} - {"score"}:
        if numbers := [float(each[name]) for each in dicts if isinstance(each.get(name), Real)]:
            log_metric(name, fmean(numbers))
    # A dict without `score` stays, and is reported as no number.
    return [each.get("score", each) if isinstance(each, Mapping) else each for each in results]
