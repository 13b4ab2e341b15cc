"""What is logged of sampled answers, and noticing when a run cannot learn from them."""

import logging
from collections import Counter, deque
from statistics import fmean
from typing import Any

import numpy as np

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.console import printable
from raytune_llm.errors import UserError
from raytune_llm.losses.advantages import deviation
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed
from raytune_llm.training.learner import Metrics
from raytune_llm.training.metrics import mean_of

log = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 3
_MOST_WARNINGS = 5  # of different failures
_NEARLY_ALL = 0.9
_MORE_THAN_ROUNDING = 0.25
_SYMPTOMS = {
    "frac_reward_zero_std": "Nearly all groups have equal rewards, which teach nothing. Check the "
    "rewards with `log_completions`, or try `dynamic_sample` or more `num_generations`.",
    "completions/clipped_ratio": "Nearly all answers are cut before they end. If that is not "
    "meant, raise `max_completion_length`.",
}


def describe(groups: TrajectoryGroups, names: list[str]) -> Metrics:
    """Lengths are of all answers, and rewards of those that are trained on."""
    every, kept = flatten(groups), flatten(without_failed(groups))
    lengths = [len(attempt.sampled_ids) for attempt in every]
    metrics = mean_of([attempt.metrics for attempt in every]) | {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(attempt.is_truncated for attempt in every),
    }
    if any(len(attempt.turns) > 1 for attempt in every):
        turns = ([turn["role"] for turn in attempt.turns].count("assistant") for attempt in every)
        metrics["completions/mean_turns"] = fmean(turns)
    if names or len(kept) < len(every):
        metrics["reward_failures"] = len(every) - len(kept)
    if names and kept:
        metrics["reward"] = fmean(attempt.reward for attempt in kept)
    for name in names:
        if values := [value for each in kept if (value := each.rewards.get(name)) is not None]:
            metrics[f"rewards/{name}/mean"] = fmean(values)
            metrics[f"rewards/{name}/std"] = deviation(np.array(values))
    return metrics


def record_of(attempt: Trajectory, names: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {
        "row": attempt.example.place,
        "prompt": attempt.example.messages,
        "completion": attempt.turns if len(attempt.turns) > 1 else attempt.text,
    }
    record |= {name: attempt.rewards.get(name) for name in names}
    if names:
        record["total_reward"] = None if attempt.failure else attempt.reward
    if attempt.failure:
        record["failure"] = attempt.failure
    return record | {key: value for key, value in attempt.extras.items() if key not in record}


class Watch:
    def __init__(self, config: OnlineConfig, total_steps: int) -> None:
        self._print_every = total_steps // (config.rollout.num_sample_generations or 1) or 1
        self._prints = config.rollout.log_completions and config.rollout.num_sample_generations
        self._recent: deque[Metrics] = deque(maxlen=max(min(_STEPS_IN_A_ROW, total_steps), 1))
        self._said: set[str] = set()
        self._causes: set[str] = set()

    def see(self, step: int, groups: TrajectoryGroups, metrics: Metrics) -> None:
        """Raises if most answers keep failing."""
        attempts = flatten(groups)
        failed = [attempt for attempt in attempts if attempt.failure]
        self._recent.append(metrics | {"failed": len(failed) / len(attempts)})
        if self._stays_above("failed", 0.5):
            ((cause, _),) = Counter(attempt.failure for attempt in failed).most_common(1)
            raise UserError(
                f"Most answers have had no reward for {len(self._recent)} step(s), so the run "
                f"stops. In step {step} that was {len(failed)} of {len(attempts)}.\n{cause}"
            )
        self._warn_of_failures(groups)
        for name, advice in _SYMPTOMS.items():
            if name not in self._said and self._stays_above(name, _NEARLY_ALL):
                self._said.add(name)
                log.warning(advice)
        if self._prints and (step == 1 or step % self._print_every == 0):
            log.info("%s", _shown(step, groups))

    def see_evaluation(self, groups: TrajectoryGroups) -> None:
        if not without_failed(groups):
            raise UserError(f"No evaluated answer has a reward.\n{groups[0][0].failure}")
        self._warn_of_failures(groups)

    def review(self, metrics: Metrics) -> None:
        gap = 0 if metrics.get("staleness") else metrics.get("sampler_gap", 0)
        if gap > _MORE_THAN_ROUNDING and "sampler_gap" not in self._said:
            self._said.add("sampler_gap")
            log.warning(
                "The sampler's log-probs are %.2f from the trainer's on average. Is it the same "
                "model, in the same precision?",
                gap,
            )

    def _warn_of_failures(self, groups: TrajectoryGroups) -> None:
        for attempt in flatten(groups):
            # Without an exception's own text, which may quote the answer.
            kind = (attempt.failure or "").rpartition("\n")[0] or attempt.failure
            if kind and kind not in self._causes and len(self._causes) < _MOST_WARNINGS:
                self._causes.add(kind)
                log.warning(
                    "An answer to %s is left out; `reward_failures` counts such answers. %s",
                    attempt.example.place,
                    printable(attempt.failure or ""),
                )

    def _stays_above(self, name: str, share: float) -> bool:
        is_full = len(self._recent) == self._recent.maxlen
        return is_full and all(metrics.get(name, 0) > share for metrics in self._recent)


def _shown(step: int, groups: TrajectoryGroups) -> str:
    """The step's worst answer and its best."""
    ranked = sorted(flatten(without_failed(groups)), key=lambda attempt: attempt.reward)
    lines = [f"Answers of step {step}:"]
    for attempt in ranked[:1] + ranked[1:][-1:]:
        rewards = [f"{name} {v:.3g}" for name, v in attempt.rewards.items() if v is not None]
        lines.append(f"  > {_short(attempt.example.messages[-1]['content'])}")
        lines.append(f"    {_short(attempt.text)}" + f"  [{', '.join(rewards)}]" * bool(rewards))
    return "\n".join(lines)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}")
