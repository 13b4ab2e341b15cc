"""GRPO's feed: from groups of answers to advantages, and from those to a step's updates."""

import logging
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import fmean

import numpy as np

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.losses.advantages import decoupled_advantages, deviation, group_advantages
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed
from raytune_llm.rl.feed import OnlineFeed, Updates
from raytune_llm.rl.rollouts import Clock, Draw
from raytune_llm.rl.teachers import Teachers
from raytune_llm.rl.watch import describe
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.metrics import mean_of
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import StepLoader

log = logging.getLogger(__name__)

Answer = tuple[Trajectory, Completion]  # the second has the loss's columns


class GrpoFeed(OnlineFeed):
    def __init__(self, job: Job, services: Services, learner: Learner, batches: StepLoader) -> None:
        super().__init__(job, services, learner, batches)
        config = job.config
        assert isinstance(config, GrpoConfig)
        self._config, self._settings = config, config.grpo
        self._teachers = None
        if config.teacher.is_given:
            self._teachers = Teachers(config, job.template, services.teacher, learner)
        self._has_warned = False

    def _draw(self, examples: list[Example], step: int) -> Draw:
        groups = self._config.groups
        answers = groups.num_generations if step else groups.num_generations_eval
        return Draw(examples, answers or groups.num_generations, step)

    def _gather(self, draw: Draw, clock: Clock) -> tuple[TrajectoryGroups, Metrics]:
        """The metrics are of all that was sampled, so that the replacing does not bend them."""
        first = self._rollouts.take(draw, clock)
        drawn, settings = list(first), self._config.groups
        if not (draw.step and settings.dynamic_sample):
            return first, self._describe(drawn)
        for number in range(1, settings.max_resample_times + 1):
            if sum(map(_varies, drawn)) < len(first):
                more = draw._replace(examples=self._batches.more(), number=number)
                drawn += self._rollouts.take(more, clock)
        useful = list(filter(_varies, drawn))[: len(first)]
        if len(useful) < len(first) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Only %d of %d groups had unequal rewards, so step %d trains on its first batch.",
                *(len(useful), len(drawn), draw.step),
            )
        metrics = self._describe(drawn) | {"sampled_groups": len(drawn)}
        return useful if len(useful) == len(first) else first, metrics

    def _describe(self, groups: TrajectoryGroups) -> Metrics:
        metrics, rewards = (
            describe(groups, self._names),
            list(map(_rewards, without_failed(groups))),
        )
        if self._names and rewards and len(groups[0]) > 1:
            spreads = list(map(deviation, rewards))
            is_overall = self._settings.scaling == "batch"
            metrics["reward_std"] = (
                deviation(np.concatenate(rewards)) if is_overall else fmean(spreads)
            )
            metrics["frac_reward_zero_std"] = fmean(spread == 0 for spread in spreads)
        return metrics

    def _updates(self, groups: TrajectoryGroups, step: int, metrics: Metrics) -> Updates:
        settings, attempts = self._settings, flatten(groups)
        passes = batches = 1
        if step:
            passes = self._config.groups.num_iterations
            batches = self._config.updates_per_step(self._batches.plan.global_batch_size) // passes
        columns = {}
        if self._config.has_reference:
            columns["reference_log_probs"] = self._read_reference(groups)
        if passes * batches > 1 or settings.has_kl_in_reward:
            columns["old_log_probs"] = [reading.log_probs for reading in self._read_own(groups)]
        advantages = self._advantages(groups, columns)
        columns["advantages"] = []
        for attempt, advantage in zip(attempts, advantages, strict=True):
            attempt.extras["advantages"] = advantage
            columns["advantages"].append([advantage] * len(attempt.log_probs))

        answers = [
            (attempt, attempt.completion.with_columns(**{k: v[n] for k, v in columns.items()}))
            for n, attempt in enumerate(attempts)
        ]
        parts = self._cut(answers, groups, batches)
        updates = [self._with_teacher(self._regrouped(part)) for part in parts] * passes
        return self._with_entropy(updates, metrics) if settings.reads_entropy else updates

    def _advantages(
        self, groups: TrajectoryGroups, columns: dict[str, list[list[float]]]
    ) -> list[float]:
        settings, weights = self._settings, self._rollouts.judge.weights
        if settings.scaling == "gdpo":
            tables = [
                np.array([[a.rewards.get(n) for n in weights] for a in g], float) for g in groups
            ]
            return np.concatenate(decoupled_advantages(tables, list(weights.values()))).tolist()
        rewards = _rewards(flatten(groups))
        if settings.has_kl_in_reward:
            sides = zip(columns["old_log_probs"], columns["reference_log_probs"], strict=True)
            rewards -= settings.beta * np.array([sum(own) - sum(other) for own, other in sides])
        by_group = np.split(rewards, np.cumsum(list(map(len, groups)))[:-1])
        return np.concatenate(group_advantages(by_group, settings)).tolist()

    def _cut(
        self, answers: list[Answer], groups: TrajectoryGroups, batches: int
    ) -> list[list[Answer]]:
        """Into equal parts, between groups if there are enough of those."""
        if self._settings.loss_type == "real" or len(groups) % batches == 0:
            starts = np.cumsum([0, *map(len, groups)])
            ends = [starts[len(groups) * part // batches] for part in range(batches + 1)]
        else:
            ends = [len(answers) * part // batches for part in range(batches + 1)]
        return [answers[start:end] for start, end in pairwise(ends) if start < end]

    def _regrouped(self, answers: list[Answer]) -> list[tuple[Example, Group]]:
        found = []
        for _, run in groupby(answers, lambda answer: id(answer[0].example)):
            attempts, completions = zip(*run, strict=True)
            row = attempts[0].example
            group = Group(row.groups[0].prompt, list(map(self._masked, attempts, completions)))
            is_coupled = self._settings.loss_type == "real"
            parts = [group] if is_coupled else self._learner.split(group)
            found += [(row, part) for part in parts]
        return found

    def _masked(self, attempt: Trajectory, completion: Completion) -> Completion:
        """A filtered answer still counts among those that the loss is divided by."""
        if self._settings.overlong_filter and attempt.is_truncated:
            return Completion(completion.ids[:1], [0.0], dict.fromkeys(completion.columns, ()))
        return completion

    def _with_teacher(self, found: list[tuple[Example, Group]]) -> list[Group]:
        rows, groups = map(list, zip(*found, strict=True))
        taught = self._teachers.read(rows, groups) if self._teachers else {}
        for index, readings in taught.items():
            values = [reading.log_probs for reading in readings]
            groups[index] = groups[index].with_token_column("teacher_log_probs", values)
        return groups

    def _with_entropy(self, updates: list[list[Group]], metrics: Metrics) -> Iterator[list[Group]]:
        """The quantile spans an update, and is of the weights just before it."""
        logged = []
        for groups in updates:
            entropies = [
                [np.array(r.entropy) for r in each] for each in self._learner.forward(groups)
            ]
            if not len(every := np.concatenate([one for each in entropies for one in each])):
                yield groups
                continue
            least = np.quantile(every, 1 - self._settings.top_entropy_quantile)
            found = {
                "mean": every.mean(),
                "min": every.min(),
                "max": every.max(),
                "threshold": least,
            }
            logged.append({f"entropy/{name}": float(value) for name, value in found.items()})
            yield [
                group.with_token_column("is_uncertain", [one >= least for one in each])
                for group, each in zip(groups, entropies, strict=True)
            ]
        metrics |= mean_of(logged)


def _rewards(attempts: list[Trajectory]) -> np.ndarray:
    return np.array([attempt.reward for attempt in attempts], float)


def _varies(group: list[Trajectory]) -> bool:
    return len({attempt.reward for attempt in group if not attempt.failure}) > 1
