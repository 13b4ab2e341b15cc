"""PPO: advantages by GAE, the clipped policy and value losses, and the running statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytune_llm.config.online import PpoSettings
from raytune_llm.losses.terms import PolicyLogProbs, Terms, clipped_surrogate, token_sum
from raytune_llm.models.batch import Batch
from raytune_llm.models.model import Outputs

PerToken = NDArray[np.float64]


class Experience(NamedTuple):
    """One sampled completion, as the models saw it before the step's first update."""

    log_probs: PerToken
    reference_log_probs: PerToken
    values: PerToken
    score: float


def ppo_columns(
    experiences: Sequence[Experience], settings: PpoSettings
) -> list[dict[str, list[float]]]:
    """The columns that `ppo_loss` reads. Give it a whole step: advantages are whitened over it."""
    rewards = [_token_rewards(each, settings.kl_coef) for each in experiences]
    if settings.ppo_whiten_rewards:
        mean, std = _mean_and_std(rewards)
        rewards = [(each - mean) / std + mean for each in rewards]
    advantages = [
        gae(reward, each.values, settings.gamma, settings.lam)
        for reward, each in zip(rewards, experiences, strict=True)
    ]
    mean, std = _mean_and_std(advantages)
    return [
        {
            "old_log_probs": each.log_probs.tolist(),
            "old_values": each.values.tolist(),
            "returns": (advantage + each.values).tolist(),
            "advantages": ((advantage - mean) / std).tolist(),
        }
        for each, advantage in zip(experiences, advantages, strict=True)
    ]


def _token_rewards(experience: Experience, kl_coef: float) -> PerToken:
    """The KL penalty at every token, and the score at the last."""
    rewards = -kl_coef * (experience.log_probs - experience.reference_log_probs)
    rewards[-1] += experience.score
    return rewards


def gae(rewards: PerToken, values: PerToken, gamma: float, lam: float) -> PerToken:
    """Generalised advantage estimation over one completion."""
    advantages = rewards + gamma * np.append(values[1:], 0.0) - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += gamma * lam * advantages[t + 1]
    return advantages


def _mean_and_std(parts: Sequence[PerToken]) -> tuple[float, float]:
    values = np.concatenate(parts)
    return values.mean(), np.sqrt((values.var(ddof=1) if len(values) > 1 else 0.0) + 1e-8)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """max((V - R)^2, (clip(V, V_old - c, V_old + c) - R)^2) / 2, for each token."""
    error = (values - returns) ** 2
    clipped_error = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return 0.5 * torch.maximum(error, clipped_error)


def ppo_loss(
    outputs: Outputs, batch: Batch, settings: PpoSettings, staleness_cap: float | None = None
) -> Terms:
    assert outputs.values is not None
    log_probs, values = PolicyLogProbs.of(outputs, batch), outputs.values
    advantages, returns, old_values = map(batch.column, ("advantages", "returns", "old_values"))

    log_ratio = log_probs.current - log_probs.old
    ratio = log_ratio.exp()
    surrogate = clipped_surrogate(ratio, advantages, 1 - settings.cliprange, 1 + settings.cliprange)
    policy_loss = surrogate * log_probs.staleness_weights(staleness_cap)
    value_loss = clipped_value_loss(values, old_values, returns, settings.cliprange_value)
    loss = token_sum(policy_loss + settings.vf_coef * value_loss, batch.weights)

    metrics = {
        "loss/policy_avg": policy_loss,
        "loss/value_avg": value_loss,
        "policy/approxkl_avg": 0.5 * log_ratio**2,
        "policy/clipfrac_avg": surrogate > -advantages * ratio,
        "val/clipfrac_avg": value_loss > 0.5 * (values - returns) ** 2,
        "val/ratio": ratio,
    }
    sums = {name: token_sum(per_token, batch.weights) for name, per_token in metrics.items()}
    return Terms(loss, sums | log_probs.sampler_gap(batch.weights))


def adapted_kl_coef(kl_coef: float, kl: float, target: float, completions: int) -> float:
    """The adaptive KL controller. It moves by at most a fifth for each 10,000 completions."""
    error = float(np.clip(kl / target - 1, -0.2, 0.2))
    return kl_coef * (1 + error * min(completions / 10_000, 1))


class RunningMoments(NamedTuple):
    """The mean and variance of all scores of a run so far. Checkpoints store these names."""

    seen: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean

    def updated(self, scores: Sequence[float]) -> "RunningMoments":
        seen, mean, squares = self
        for score in scores:
            seen, gap = seen + 1, score - mean
            mean += gap / seen
            squares += gap * (score - mean)
        return RunningMoments(seen, mean, squares)

    def standardised(self, score: float) -> float:
        return (score - self.mean) / ((self.squares / max(self.seen - 1, 1)) ** 0.5 + 1e-8)
