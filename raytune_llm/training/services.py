"""The models that an online stage calls beside the one that it trains.

Each function here builds one in this process. Ray Serve's replicas call the same functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from raytune_llm.config.stages import PpoConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.backends import load_sampler
from raytune_llm.generation.protocol import Sampler
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.reference import LocalReference, Reference
from raytune_llm.rewards.scorer import Scorer, load_scorer
from raytune_llm.training.job import Job


@dataclass(frozen=True)
class Services:
    """A run has those that its config's `roles` name."""

    policy: Sampler | None = None
    reward: Scorer | None = None
    reference: Reference | None = None


def load_policy(job: Job, hardware: Hardware) -> LocalSampler:
    config = job.config
    assert isinstance(config, PpoConfig)
    torch.manual_seed(config.run.seed)  # some adapters have random parts that are not trained
    longest = config.length.cutoff_len + config.rollout.max_completion_length
    sampler = load_sampler(job.model, config.sampler, hardware, config.tuning, longest)
    if sampler.engine.limit < longest:
        raise UserError(
            f"The sampler holds {sampler.engine.limit} tokens, and a prompt with its answer may "
            f"have {longest}. Raise `kv_cache_tokens`."
        )
    return sampler


def load_reward(job: Job, hardware: Hardware) -> Scorer:
    assert job.reward_model is not None
    return load_scorer(job.reward_model, hardware)


def load_reference(job: Job, hardware: Hardware) -> Reference:
    config = job.config
    if job.reference_model:
        network = load_frozen(job.reference_model, hardware)
    else:  # it rounds as the trainer does, which keeps an adapter apart only to continue it
        network = load_frozen(
            job.model, hardware, merge=not job.model.continues_adapter(config.tuning)
        )
    temperature = config.rollout.temperature if isinstance(config, PpoConfig) else 1.0
    return LocalReference(network, hardware, temperature)


LOADERS: dict[str, Callable[[Job, Hardware], Any]] = {
    "policy": load_policy,
    "reward": load_reward,
    "reference": load_reference,
}


def with_local_services(given: Services, job: Job, hardware: Hardware) -> Services:
    """The roles that no one else provides are loaded here."""
    missing = [role for role in job.config.roles if getattr(given, role) is None]
    return replace(given, **{role: LOADERS[role](job, hardware) for role in missing})
