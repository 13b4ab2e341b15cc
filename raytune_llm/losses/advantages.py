"""GRPO's advantages, from rewards. To add an estimator, list it in `ADVANTAGE_ESTIMATORS`.

Loading a config imports this module, and must not wait for numpy. So it uses arrays' methods only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raytune_llm.losses.terms import slices_of

if TYPE_CHECKING:
    from numpy import ndarray as Array

    from raytune_llm.config.grpo import GrpoSettings

Scaling = Literal["group", "batch", "none", "gdpo"]


def std(values: Array) -> float:
    """The sample standard deviation: exactly 0 for equal values, and for a single one."""
    return float(minus_mean(values).std(ddof=1)) if len(values) > 1 else 0.0


def minus_mean(rewards: Array) -> Array:
    shifted = rewards - rewards[:1]  # the mean of equal values can differ from them by rounding
    return shifted - shifted.mean()


def minus_mean_of_others(rewards: Array) -> Array:
    return minus_mean(rewards) * len(rewards) / max(len(rewards) - 1, 1)


@dataclass(frozen=True)
class AdvantageEstimator:
    subtract_baseline: Callable[[Array], Array]  # from one group's rewards
    scale_rewards: Scaling  # the default of that option
    kl_in_reward: bool  # the default of that option
    scales_by_advantages: bool = False  # it divides by their deviation, and not by the rewards'


ADVANTAGE_ESTIMATORS: dict[str, AdvantageEstimator] = {
    "grpo": AdvantageEstimator(minus_mean, "group", kl_in_reward=False),
    "rloo": AdvantageEstimator(minus_mean_of_others, "none", kl_in_reward=True),
    "reinforce_plus_plus": AdvantageEstimator(
        minus_mean, "batch", kl_in_reward=True, scales_by_advantages=True
    ),
}


def group_advantages(rewards: Array, sizes: Sequence[int], settings: GrpoSettings) -> Array:
    """From a whole step's rewards, [completions], in groups of the given sizes."""
    estimator, advantages, groups = settings.estimator, rewards.copy(), slices_of(sizes)
    for group in groups:
        advantages[group] = estimator.subtract_baseline(rewards[group])
    if settings.scaling != "none":
        spread = advantages if estimator.scales_by_advantages else rewards
        for part in groups if settings.scaling == "group" else [slice(None)]:
            advantages[part] /= std(spread[part]) + 1e-4
    return advantages


def gdpo_advantages(rewards: Array, sizes: Sequence[int], weights: Sequence[float]) -> Array:
    """Each reward is standardised in its group, and their weighted sum over the step.

    `rewards` is [completions, reward functions], with NaN where a function does not apply.
    """
    sums = rewards[:, 0].copy()
    for group in slices_of(sizes):
        table = rewards[group].copy()
        for column in table.T:
            column[:] = _standardised(column)
        sums[group] = table @ weights
    return _standardised(sums)


def _standardised(values: Array) -> Array:
    result, applies = values.copy(), values == values  # false for NaN
    result[~applies] = 0
    if applies.any():
        result[applies] = minus_mean(values[applies]) / (std(values[applies]) + 1e-8)
    return result
