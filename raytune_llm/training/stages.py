"""Each stage is a model, an objective and a feed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from raytune_llm.config.model import ForwardSettings
from raytune_llm.config.stages import PpoConfig, RmConfig, SftConfig
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import LanguageModel, Model, RewardModel
from raytune_llm.objectives.ppo import ppo_loss
from raytune_llm.objectives.rm import rm_loss
from raytune_llm.objectives.sft import sft_loss
from raytune_llm.objectives.terms import Objective
from raytune_llm.training.feeds import Feed, offline_feed
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.ppo_feed import PpoFeed
from raytune_llm.training.services import Services


class Stage(NamedTuple):
    model: Callable[[Network, ForwardSettings], Model]
    objective: Objective
    feed: Callable[[Learner], Feed] = lambda learner: offline_feed
    updates_per_step: int = 1


def _sft(config: SftConfig, job: Job, services: None) -> Stage:
    return Stage(LanguageModel, sft_loss)


def _rm(config: RmConfig, job: Job, services: None) -> Stage:
    return Stage(RewardModel, rm_loss)


def _ppo(config: PpoConfig, job: Job, services: Services) -> Stage:
    return Stage(
        partial(LanguageModel, temperature=config.rollout.temperature, values=True),
        partial(ppo_loss, settings=config.ppo),
        partial(PpoFeed, config, job.template, services=services),
        config.ppo.ppo_epochs * config.ppo.ppo_buffer_size,
    )


_STAGES: dict[str, Callable[[Any, Job, Any], Stage]] = {"sft": _sft, "rm": _rm, "ppo": _ppo}


def stage_of(job: Job, services: Services | None) -> Stage:
    return _STAGES[job.config.stage](job.config, job, services)
