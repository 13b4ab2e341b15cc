"""PPO: advantages by GAE, and the clipped policy and value losses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raytune_llm.config.online import PpoSettings
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs
from raytune_llm.objectives.terms import Terms, token_sum

PerToken = NDArray[np.float64]


class Rollout(NamedTuple):
    """One sampled answer, as it stood before the step's first update."""

    log_probs: PerToken
    reference_log_probs: PerToken
    values: PerToken
    score: float


def ppo_columns(rollouts: Sequence[Rollout], settings: PpoSettings) -> list[dict[str, list[float]]]:
    """The columns that `ppo_loss` reads. Give it a whole step: advantages are whitened over it."""
    advantages = [_advantages(rollout, settings) for rollout in rollouts]
    every = np.concatenate(advantages)
    mean, variance = every.mean(), every.var(ddof=1) if len(every) > 1 else 0.0
    return [
        {
            "old_log_probs": rollout.log_probs.tolist(),
            "old_values": rollout.values.tolist(),
            "returns": (advantage + rollout.values).tolist(),
            "advantages": ((advantage - mean) / np.sqrt(variance + 1e-8)).tolist(),
        }
        for rollout, advantage in zip(rollouts, advantages, strict=True)
    ]


def _advantages(rollout: Rollout, settings: PpoSettings) -> PerToken:
    rewards = -settings.kl_coef * (rollout.log_probs - rollout.reference_log_probs)
    rewards[-1] += rollout.score
    advantages = rewards + settings.gamma * np.append(rollout.values[1:], 0.0) - rollout.values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += settings.gamma * settings.lam * advantages[t + 1]
    return advantages


def ppo_loss(outputs: Outputs, batch: Batch, settings: PpoSettings) -> Terms:
    assert outputs.log_probs is not None and outputs.values is not None
    advantages, returns = batch.column("advantages"), batch.column("returns")

    log_ratio = outputs.log_probs - batch.column("old_log_probs")
    ratio = log_ratio.exp()
    free = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.cliprange, 1 + settings.cliprange)
    policy_loss = torch.maximum(free, clipped)

    old_values, reach = batch.column("old_values"), settings.cliprange_value
    free_error = (outputs.values - returns) ** 2
    clipped_error = (outputs.values.clamp(old_values - reach, old_values + reach) - returns) ** 2
    value_loss = 0.5 * torch.maximum(free_error, clipped_error)

    metrics = {
        "loss/policy_avg": policy_loss,
        "loss/value_avg": value_loss,
        "policy/approxkl_avg": 0.5 * log_ratio**2,
        "policy/clipfrac_avg": clipped > free,
        "val/clipfrac_avg": clipped_error > free_error,
        "val/ratio": ratio,
    }
    return Terms(
        token_sum(policy_loss + settings.vf_coef * value_loss, batch),
        {name: token_sum(per_token, batch) for name, per_token in metrics.items()},
    )
