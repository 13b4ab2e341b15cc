"""What the step functions of the online stages work with, and how the loop calls them."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.groups import Example, Group
from raytune_llm.losses.terms import LossFn
from raytune_llm.rewards.trajectory import TrajectoryGroups, as_group, flatten
from raytune_llm.rl.monitor import RolloutMonitor, completion_record, logged_records
from raytune_llm.rl.rollouts import Prompts, Rollouts, Timer
from raytune_llm.rl.teacher import Teacher
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.loop import is_due
from raytune_llm.training.metrics import mean_of
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import EvalBatch, StepLoader, StepResult

Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(Generic[Config]):
    """The loop's `Trainer` for an online stage. It passes itself to the algorithm's two functions.

    It holds the parts of a run that they use, and the bookkeeping that all algorithms share.
    """

    def __init__(
        self,
        step_fn: Callable[["OnlineTrainer[Config]", list[Example], int, float], StepResult],
        eval_fn: Callable[["OnlineTrainer[Config]", list[Example]], EvalBatch],
        config: Config,
        job: Job,
        services: Services,
        learner: Learner,
        loss: LossFn,
        loader: StepLoader,
    ) -> None:
        self._step_fn, self._eval_fn = step_fn, eval_fn
        self.config, self.learner, self.loss, self.loader = config, learner, loss, loader
        self.rollouts = Rollouts(config, job, loader.plan, services, learner)
        self.teacher = Teacher(config, job.template, services.teacher, learner)
        self.monitor = RolloutMonitor(config, loader.plan.total_steps)
        self.reward_names = list(self.rollouts.rewards.weights)
        self.state: dict[str, Any] = {}  # JSON that the algorithm keeps in each checkpoint

    def train_step(self, examples: list[Example], step: int, learning_rate: float) -> StepResult:
        return self._step_fn(self, examples, step, learning_rate)

    def prepare_eval(self, examples: list[Example]) -> EvalBatch:
        return self._eval_fn(self, examples)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = dict(state)

    def staleness(self) -> Metrics:
        return {"staleness": self.rollouts.staleness} if self.config.overlaps else {}

    def prefetch_next_step(self, step: int, num_generations: int, timer: Timer) -> None:
        """Under `async_generate`, the next step is sampled while this one trains."""
        if self.config.overlaps and step < self.loader.plan.total_steps:
            examples = self.loader.peek().examples
            self.rollouts.prefetch(Prompts(examples, num_generations, step + 1), timer)

    def step_result(
        self,
        step: int,
        groups: TrajectoryGroups,
        updates: list[Metrics],
        metrics: Metrics,
        timer: Timer,
    ) -> StepResult:
        self.monitor.check_sampler_gap(mean_of(updates) | metrics)
        run, total = self.config.run, self.loader.plan.total_steps
        is_logged = self.config.rollout.log_completions and is_due(
            run.logging_strategy, run.logging_steps, step, total, self.loader.current.ends_epoch
        )
        return StepResult(
            updates,
            tokens=sum(as_group(group).size for group in groups),
            metrics=metrics | {"time/weights": 0.0} | timer,
            completions=logged_records(groups, self.reward_names) if is_logged else [],
        )

    def eval_batch(
        self, groups: TrajectoryGroups, batch: list[Group], metrics: Metrics
    ) -> EvalBatch:
        records = [completion_record(each, self.reward_names) for each in flatten(groups)]
        return EvalBatch(batch, metrics, records)
