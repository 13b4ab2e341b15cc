"""What the feeds of the online stages have in common."""

from collections.abc import Iterable, Iterator

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.groups import Example, Group
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.rewards.trajectory import TrajectoryGroups, as_group, flatten, without_failed
from raytune_llm.rl.reading import read_attempts
from raytune_llm.rl.rollouts import Clock, Draw, Rollouts
from raytune_llm.rl.watch import Watch, describe, record_of
from raytune_llm.training.feeds import Feed, Step
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.loop import is_due
from raytune_llm.training.reference import reference_reader
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import StepLoader

Updates = Iterable[list[Group]]


class OnlineFeed(Feed):
    """A stage says how many answers a prompt gets, and what updates are made of them."""

    def __init__(self, job: Job, services: Services, learner: Learner, batches: StepLoader) -> None:
        config = job.config
        assert isinstance(config, OnlineConfig)
        self._online, self._learner, self._batches = config, learner, batches
        self._rollouts = Rollouts(config, job, batches.plan, services, learner)
        self._names = list(self._rollouts.judge.weights)
        self._watch = Watch(config, batches.plan.total_steps)
        self._reference = (
            reference_reader(learner, services.reference) if config.has_reference else None
        )

    def __call__(self, examples: list[Example], step: int) -> Step:
        config, clock = self._online, Clock()
        groups, metrics = self._gather(self._draw(examples, step), clock)
        if config.overlaps:
            if self._is_sampled(step):
                metrics["staleness"] = self._rollouts.staleness
            if step < self._batches.plan.total_steps and self._is_sampled(step + 1):
                self._rollouts.begin(self._draw(self._batches.peek().examples, step + 1), clock)
        with clock.timing("scoring"):
            updates = self._updates(kept, step, metrics) if (kept := without_failed(groups)) else []
        self._watch.see(step, groups, metrics)
        is_logged = config.rollout.log_completions and self._is_logged(step)
        answers = [record_of(attempt, self._names) for attempt in flatten(groups) if is_logged]
        tokens = sum(as_group(group).size for group in groups)
        return Step(_timed(updates, clock, metrics), tokens, metrics, answers)

    def evaluate(self, examples: list[Example]) -> Step:
        groups, metrics = self._gather(self._draw(examples, 0), Clock())
        self._watch.see_evaluation(groups)
        updates = self._updates(without_failed(groups), 0, metrics)
        return Step(updates, 0, metrics, [record_of(each, self._names) for each in flatten(groups)])

    def review(self, metrics: Metrics) -> None:
        self._watch.review(metrics)

    def _draw(self, examples: list[Example], step: int) -> Draw:
        return Draw(examples, 1, step)

    def _is_logged(self, step: int) -> bool:
        run, batches = self._online.run, self._batches
        total, ends_epoch = batches.plan.total_steps, batches.current.ends_epoch
        return is_due(run.logging_strategy, run.logging_steps, step, total, ends_epoch)

    def _is_sampled(self, step: int) -> bool:
        return True

    def _gather(self, draw: Draw, clock: Clock) -> tuple[TrajectoryGroups, Metrics]:
        groups = self._rollouts.take(draw, clock)
        return groups, describe(groups, self._names)

    def _updates(self, groups: TrajectoryGroups, step: int, metrics: Metrics) -> Updates:
        """It may add to `metrics`. In an evaluation, which is step 0, it makes one of them all."""
        raise NotImplementedError

    def _read_own(self, groups: TrajectoryGroups) -> list[CompletionOutputs]:
        return read_attempts(self._learner.forward, groups, self._learner.micro_batch_tokens)

    def _read_reference(self, groups: TrajectoryGroups) -> list[list[float]]:
        known = [each.reference for each in flatten(groups) if each.reference is not None]
        if known or not self._reference:
            return known
        readings = read_attempts(self._reference, groups, self._learner.micro_batch_tokens)
        return [reading.log_probs for reading in readings]


def _timed(updates: Updates, clock: Clock, metrics: Metrics) -> Iterator[list[Group]]:
    with clock.timing("training"):
        yield from updates
    metrics |= {"time/weights": 0.0} | clock
