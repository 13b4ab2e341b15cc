"""What is logged of rollouts, and the warnings and errors for a run that cannot learn from them."""

import logging
from collections import Counter, deque
from statistics import fmean
from typing import Any

import numpy as np

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.console import printable
from raytune_llm.errors import UserError
from raytune_llm.losses.advantages import std
from raytune_llm.rewards.pictures import thumbnails, with_image_names
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed
from raytune_llm.training.learner import Metrics
from raytune_llm.training.metrics import mean_of

log = logging.getLogger(__name__)

_WINDOW = 3  # steps in a row that must show a symptom
_MAX_FAILURE_WARNINGS = 5  # one for each kind of failure
_NEARLY_ALL = 0.9
_MAX_SAMPLER_GAP = 0.25  # rounding alone stays below it
_SYMPTOMS = {
    "frac_reward_zero_std": "Nearly all groups have equal rewards, which teach nothing. Check the "
    "rewards with `log_completions`, or try `dynamic_sample` or more `num_generations`.",
    "completions/clipped_ratio": "Nearly all completions are truncated. If that is not meant, "
    "raise `max_completion_length`.",
}


def rollout_metrics(groups: TrajectoryGroups, reward_names: list[str]) -> Metrics:
    """Lengths are of all trajectories, and rewards of those that did not fail."""
    every, kept = flatten(groups), flatten(without_failed(groups))
    lengths = [len(each.sampled_ids) for each in every]
    metrics = mean_of([each.metrics for each in every]) | {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(each.is_truncated for each in every),
    }
    if any(len(each.turns) > 1 or each.other_branches for each in every):
        metrics["completions/mean_turns"] = fmean(map(_count_turns, every))
    if any(each.other_branches for each in every):
        metrics["completions/mean_branches"] = fmean(len(each.branches) for each in every)
    if calls := metrics.get("tools/call_frequency"):  # the others are shares of the calls
        for name in ("tools/failure_frequency", "tools/truncation_frequency"):
            metrics[name] /= calls
    if reward_names or len(kept) < len(every):
        metrics["reward_failures"] = len(every) - len(kept)
    if reward_names and kept:
        metrics["reward"] = fmean(each.reward for each in kept)
    for name in reward_names:
        if values := [value for each in kept if (value := each.rewards.get(name)) is not None]:
            metrics[f"rewards/{name}/mean"] = fmean(values)
            metrics[f"rewards/{name}/std"] = std(np.array(values))
    return metrics


def completion_record(trajectory: Trajectory, reward_names: list[str]) -> dict[str, Any]:
    """Its entry in completions.jsonl or generated_predictions.jsonl."""
    record = {"row": trajectory.example.place} | _conversation(trajectory)
    if trajectory.other_branches:
        record["other_branches"] = list(map(_conversation, trajectory.other_branches))
    record |= {name: trajectory.rewards.get(name) for name in reward_names}
    if reward_names:
        record["total_reward"] = None if trajectory.failure else trajectory.reward
    if trajectory.failure:
        record["failure"] = trajectory.failure
    return record | {key: value for key, value in trajectory.extras.items() if key not in record}


def logged_records(groups: TrajectoryGroups, reward_names: list[str]) -> list[dict[str, Any]]:
    """A step's entries in completions.jsonl. The slash keeps these keys from any reward's name."""
    records = []
    seen: set[str] = set()
    for number, group in enumerate(groups):
        for each in group:
            record = completion_record(each, reward_names) | {
                "rollout/group": number,
                "rollout/tokens": len(each.sampled_ids),
                "rollout/finish_reason": _finish_reason(each),
            }
            messages = [message for branch in each.branches for message in branch.messages]
            if new := thumbnails(messages, without=seen):
                record["rollout/thumbnails"] = new
                seen.update(new)
            records.append(record)
    return records


def _finish_reason(trajectory: Trajectory) -> str:
    if trajectory.is_truncated:
        return "length"
    if trajectory.turns and trajectory.turns[-1].get("tool_calls"):  # that nothing answered
        return "tool_calls"
    if trajectory.is_out_of_turns:
        return "max_turns"
    return "failure" if trajectory.failure else "stop"


def _conversation(branch: Trajectory) -> dict[str, Any]:
    turns = with_image_names(branch.turns)
    return {
        "prompt": with_image_names(branch.prompt.messages),
        "completion": turns if len(turns) > 1 else branch.text,
    }


def _count_turns(trajectory: Trajectory) -> int:
    return sum(turn["role"] == "assistant" for each in trajectory.branches for turn in each.turns)


class RolloutMonitor:
    """It may warn, print samples or stop the run. It never changes what is trained."""

    def __init__(self, config: OnlineConfig, total_steps: int) -> None:
        self._print_every = total_steps // (config.rollout.num_sample_generations or 1) or 1
        self._prints = config.rollout.log_completions and config.rollout.num_sample_generations
        self._recent: deque[Metrics] = deque(maxlen=max(min(_WINDOW, total_steps), 1))
        self._warned: set[str] = set()
        self._failure_kinds: set[str] = set()

    def check_step(self, step: int, groups: TrajectoryGroups, metrics: Metrics) -> None:
        """Raises if most trajectories keep failing."""
        trajectories = flatten(groups)
        failures = [each.failure for each in trajectories if each.failure]
        self._recent.append(metrics | {"failed": len(failures) / len(trajectories)})
        if self._stays_above("failed", 0.5):
            ((cause, _),) = Counter(failures).most_common(1)
            raise UserError(
                f"Most completions have had no reward for {len(self._recent)} step(s), so the run "
                f"stops. In step {step} that was {len(failures)} of {len(trajectories)}.\n{cause}"
            )
        self._warn_of_failures(groups)
        for name, advice in _SYMPTOMS.items():
            if self._stays_above(name, _NEARLY_ALL):
                self.warn_once(advice)
        if self._prints and (step == 1 or step % self._print_every == 0):
            log.info("%s", _worst_and_best(step, groups))

    def check_eval(self, groups: TrajectoryGroups) -> None:
        if not without_failed(groups):
            raise UserError(f"No evaluated completion has a reward.\n{groups[0][0].failure}")
        self._warn_of_failures(groups)

    def check_sampler_gap(self, metrics: Metrics) -> None:
        """A stale sampler is expected to differ from the trainer."""
        gap = 0 if metrics.get("staleness") else metrics.get("sampler_gap", 0)
        if gap > _MAX_SAMPLER_GAP:
            self.warn_once(
                "The sampler's log-probs are %.2f from the trainer's on average. Is it the same "
                "model, in the same precision?",
                gap,
            )

    def warn_once(self, message: str, *args: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *args)

    def _warn_of_failures(self, groups: TrajectoryGroups) -> None:
        kinds = self._failure_kinds
        for each in flatten(groups):
            # Without an exception's own text, which may quote the completion.
            kind = (each.failure or "").rpartition("\n")[0] or each.failure
            if kind and kind not in kinds and len(kinds) < _MAX_FAILURE_WARNINGS:
                kinds.add(kind)
                log.warning(
                    "A completion for %s is left out; `reward_failures` counts those. %s",
                    each.example.place,
                    printable(each.failure or ""),
                )

    def _stays_above(self, name: str, share: float) -> bool:
        is_full = len(self._recent) == self._recent.maxlen
        return is_full and all(metrics.get(name, 0) > share for metrics in self._recent)


def _worst_and_best(step: int, groups: TrajectoryGroups) -> str:
    ranked = sorted(flatten(without_failed(groups)), key=lambda each: each.reward)
    lines = [f"Completions of step {step}:"]
    for each in ranked[:1] + ranked[1:][-1:]:
        rewards = [f"{name} {v:.3g}" for name, v in each.rewards.items() if v is not None]
        lines.append(f"  > {_shortened(each.prompt.messages[-1]['content'])}")
        lines.append(f"    {_shortened(each.text)}" + f"  [{', '.join(rewards)}]" * bool(rewards))
    return "\n".join(lines)


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}")
