"""The online stages: the model, the loss and the trainer of each."""

from collections.abc import Callable
from functools import partial
from typing import Any

from raytune_llm.config import stages as configs
from raytune_llm.config.model import ForwardSettings
from raytune_llm.data.groups import Example
from raytune_llm.losses.gkd import generalized_jsd, gkd_loss
from raytune_llm.losses.grpo import GrpoObjective
from raytune_llm.losses.ppo import ppo_loss
from raytune_llm.losses.terms import Objective
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import LanguageModel, Model
from raytune_llm.models.student import DistillationSpec, Student
from raytune_llm.rl.gkd_feed import GkdFeed
from raytune_llm.rl.grpo_feed import GrpoFeed
from raytune_llm.rl.ppo_feed import PpoFeed
from raytune_llm.training.feeds import Feed
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.metrics import mean_of
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import (
    EvalBatch,
    Stage,
    StepLoader,
    StepResult,
)


class _FeedTrainer:
    def __init__(
        self,
        feed: Callable[[Learner, StepLoader], Feed],
        learner: Learner,
        loss: Objective,
        loader: StepLoader,
    ) -> None:
        self._feed, self._learner, self._loss = feed(learner, loader), learner, loss

    def train_step(self, examples: list[Example], step: int, learning_rate: float) -> StepResult:
        work, updates = self._feed(examples, step), []
        for groups in work.updates:
            self._learner.forward_backward(groups, self._loss)
            updates.append(self._learner.optim_step(learning_rate))
        self._feed.review(mean_of(updates) | work.metrics)
        return StepResult(updates, work.tokens, work.metrics, work.answers)

    def prepare_eval(self, examples: list[Example]) -> EvalBatch:
        work = self._feed.evaluate(examples)
        (groups,) = work.updates
        return EvalBatch(groups, work.metrics, work.answers)

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.restore(state)


def _ppo(config: configs.PpoConfig, job: Job, services: Services) -> Stage:
    temperature, has_head = config.rollout.temperature, config.ppo.critic == "head"
    return Stage(
        partial(LanguageModel, temperature=temperature, values=has_head, entropy=True),
        partial(ppo_loss, settings=config.ppo, staleness_cap=config.staleness_cap),
        partial(_FeedTrainer, partial(PpoFeed, job, services)),
    )


def _grpo(config: configs.GrpoConfig, job: Job, services: Services) -> Stage:
    temperature, entropy = config.rollout.temperature, config.grpo.reads_entropy
    return Stage(
        partial(LanguageModel, temperature=temperature, entropy=entropy),
        GrpoObjective(config.grpo, config.most_sampled, config.staleness_cap),
        partial(_FeedTrainer, partial(GrpoFeed, job, services)),
    )


def _gkd(config: configs.GkdConfig, job: Job, services: Services) -> Stage:
    settings = config.gkd

    def student(network: Network, forward: ForwardSettings) -> Model:
        lesson = DistillationSpec(
            divergence=partial(generalized_jsd, beta=settings.beta),
            temperature=config.rollout.temperature,
            top_k=settings.gkd_logits_topk,
            has_cross_entropy=settings.sft_alpha > 0,
            teacher_head=services.teacher.head(network.device) if services.teacher else None,
        )
        return Student(network, forward, lesson)

    objective = partial(gkd_loss, sft_alpha=settings.sft_alpha)
    return Stage(student, objective, partial(_FeedTrainer, partial(GkdFeed, job, services)))


ONLINE_STAGES: dict[str, Callable[[Any, Job, Services], Stage]] = {
    "ppo": _ppo,
    "grpo": _grpo,
    "gkd": _gkd,
}
