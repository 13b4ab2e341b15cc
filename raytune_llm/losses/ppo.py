"""PPO: advantages by GAE, and the clipped policy and value losses."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raytune_llm.config.online import PpoSettings
from raytune_llm.losses.terms import Terms, sampler_gap, staleness_weights, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs

PerToken = NDArray[np.float64]


class Rollout(NamedTuple):
    """One sampled answer, as it stood before the step's first update."""

    log_probs: PerToken
    reference_log_probs: PerToken
    values: PerToken
    score: float


def ppo_columns(rollouts: Sequence[Rollout], settings: PpoSettings) -> list[dict[str, list[float]]]:
    """The columns that `ppo_loss` reads. Give it a whole step: advantages are whitened over it."""
    rewards = [_token_rewards(rollout, settings.kl_coef) for rollout in rollouts]
    if settings.ppo_whiten_rewards:
        mean, spread = _moments(rewards)
        rewards = [(each - mean) / spread + mean for each in rewards]
    advantages = list(map(partial(_advantages, settings), rollouts, rewards))
    mean, spread = _moments(advantages)
    return [
        {
            "old_log_probs": rollout.log_probs.tolist(),
            "old_values": rollout.values.tolist(),
            "returns": (advantage + rollout.values).tolist(),
            "advantages": ((advantage - mean) / spread).tolist(),
        }
        for rollout, advantage in zip(rollouts, advantages, strict=True)
    ]


def _moments(parts: Sequence[PerToken]) -> tuple[float, float]:
    every = np.concatenate(parts)
    return every.mean(), np.sqrt((every.var(ddof=1) if len(every) > 1 else 0.0) + 1e-8)


def _token_rewards(rollout: Rollout, kl_coef: float) -> PerToken:
    rewards = -kl_coef * (rollout.log_probs - rollout.reference_log_probs)
    rewards[-1] += rollout.score
    return rewards


def _advantages(settings: PpoSettings, rollout: Rollout, rewards: PerToken) -> PerToken:
    advantages = rewards + settings.gamma * np.append(rollout.values[1:], 0.0) - rollout.values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += settings.gamma * settings.lam * advantages[t + 1]
    return advantages


def adapted_kl_coef(kl_coef: float, kl: float, target: float, answers: int) -> float:
    """It moves by at most a fifth for each 10,000 answers."""
    return kl_coef * (1 + float(np.clip(kl / target - 1, -0.2, 0.2)) * min(answers / 10_000, 1))


class RunningScores(NamedTuple):
    """All the scores of a run so far."""

    seen: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of their distances from the mean

    def with_more(self, scores: Sequence[float]) -> "RunningScores":
        seen, mean, squares = self
        for score in scores:
            seen, gap = seen + 1, score - mean
            mean += gap / seen
            squares += gap * (score - mean)
        return RunningScores(seen, mean, squares)

    def standardised(self, score: float) -> float:
        return (score - self.mean) / ((self.squares / max(self.seen - 1, 1)) ** 0.5 + 1e-8)


def ppo_loss(
    outputs: Outputs, batch: Batch, settings: PpoSettings, staleness_cap: float | None = None
) -> Terms:
    assert outputs.log_probs is not None and outputs.values is not None
    advantages, returns = batch.column("advantages"), batch.column("returns")

    old = batch.column("old_log_probs")
    log_ratio = outputs.log_probs - old
    ratio = log_ratio.exp()
    free = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.cliprange, 1 + settings.cliprange)
    policy_loss = torch.maximum(free, clipped) * staleness_weights(old, batch, staleness_cap)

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
    sums = {name: token_sum(per_token, batch) for name, per_token in metrics.items()}
    loss = token_sum(policy_loss + settings.vf_coef * value_loss, batch)
    return Terms(loss, sums | sampler_gap(outputs, batch))
