"""PPO's feed: from answers with their rewards to advantages.

The old log-probs are the trainer's own, so the first ratio is exactly 1.
"""

from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from raytune_llm.config.online_stages import PpoConfig
from raytune_llm.data.groups import Group
from raytune_llm.losses.ppo import Rollout, RunningScores, adapted_kl_coef, ppo_columns
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, as_group, flatten
from raytune_llm.rl.feed import OnlineFeed, Updates
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import StepLoader


class PpoFeed(OnlineFeed):
    def __init__(self, job: Job, services: Services, learner: Learner, batches: StepLoader) -> None:
        super().__init__(job, services, learner, batches)
        assert isinstance(job.config, PpoConfig)
        self._settings = job.config.ppo  # with `kl_coef` as it is now
        self._seen = RunningScores()

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self._settings.kl_coef, "scores": self._seen._asdict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._settings = replace(self._settings, kl_coef=state["kl_coef"])
        self._seen = RunningScores(**state["scores"])

    def _updates(self, groups: TrajectoryGroups, step: int, metrics: Metrics) -> Updates:
        settings, attempts, own = self._settings, flatten(groups), self._read_own(groups)
        found = zip(own, self._read_reference(groups), self._scores(attempts, step), strict=True)
        rollouts = [
            Rollout(
                np.array(reading.log_probs), np.array(reference), np.array(reading.values), score
            )
            for reading, reference, score in found
        ]
        metrics |= _metrics(rollouts, settings.kl_coef)
        metrics["policy/entropy_avg"] = fmean(value for each in own for value in each.entropy)
        metrics["val/num_eos_tokens"] = sum(not attempt.is_truncated for attempt in attempts)
        rows = [
            Group(group.prompt, [group.completions[0].with_columns(**columns)])
            for group, columns in zip(
                map(as_group, groups), ppo_columns(rollouts, settings), strict=True
            )
        ]
        if not step:
            return [rows]
        if settings.ppo_target:
            adapted = adapted_kl_coef(
                settings.kl_coef, metrics["kl"], settings.ppo_target, len(rows)
            )
            self._settings = replace(settings, kl_coef=adapted)
        random, parts = (
            np.random.default_rng([self._online.run.seed, step]),
            settings.ppo_buffer_size,
        )
        return [
            [rows[index] for index in indices]
            for _ in range(settings.ppo_epochs)
            for indices in np.array_split(random.permutation(len(rows)), min(parts, len(rows)))
        ]

    def _scores(self, attempts: list[Trajectory], step: int) -> list[float]:
        scores = [
            each.reward - each.is_truncated * self._settings.missing_eos_penalty
            for each in attempts
        ]
        if not self._settings.ppo_score_norm:
            return scores
        seen = self._seen.with_more(scores)
        self._seen = seen if step else self._seen
        return list(map(seen.standardised, scores))


def _metrics(rollouts: list[Rollout], kl_coef: float) -> Metrics:
    kl = fmean((each.log_probs - each.reference_log_probs).sum() for each in rollouts)
    score = fmean(each.score for each in rollouts)
    return {
        "kl": kl,
        "objective/kl": kl,
        "objective/kl_coef": kl_coef,
        "objective/entropy": fmean(-each.log_probs.sum() for each in rollouts),
        "objective/scores": score,
        "objective/non_score_reward": -kl_coef * kl,
        "objective/rlhf_reward": score - kl_coef * kl,
    }
