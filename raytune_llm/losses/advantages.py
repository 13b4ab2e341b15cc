"""GRPO's advantages: each answer's reward, set against those of the same prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raytune_llm.config.grpo import GrpoSettings

Numbers = NDArray[np.float64]


def group_advantages(rewards: Sequence[Numbers], settings: GrpoSettings) -> list[Numbers]:
    """Give it each group of a whole step. Groups may differ in size."""
    advantages = list(map(_centred, rewards))
    if settings.advantage_estimator == "rloo":
        advantages = [each * len(each) / max(len(each) - 1, 1) for each in advantages]
    if settings.scaling == "none":
        return advantages
    spread = advantages if settings.advantage_estimator == "reinforce_plus_plus" else rewards
    if settings.scaling == "batch":
        overall = deviation(np.concatenate(spread))
        return [each / (overall + 1e-4) for each in advantages]
    return [each / (deviation(own) + 1e-4) for each, own in zip(advantages, spread, strict=True)]


def decoupled_advantages(tables: Sequence[Numbers], weights: Sequence[float]) -> list[Numbers]:
    """GDPO. Each table is [answers, rewards], with NaN where a reward does not apply."""
    sums = [np.stack(list(map(_standardised, table.T)), 1) @ np.array(weights) for table in tables]
    return np.split(_standardised(np.concatenate(sums)), np.cumsum(list(map(len, sums)))[:-1])


def deviation(values: Numbers) -> float:
    """Exactly 0 for equal values, and for a single one."""
    return float(_centred(values).std(ddof=1)) if len(values) > 1 else 0.0


def _centred(values: Numbers) -> Numbers:
    shifted = values - values[:1]  # the mean of equal values can differ from them by rounding
    return shifted - shifted.mean()


def _standardised(values: Numbers) -> Numbers:
    result, applies = np.zeros(len(values)), ~np.isnan(values)
    if applies.any():
        result[applies] = _centred(values[applies]) / (deviation(values[applies]) + 1e-8)
    return result
