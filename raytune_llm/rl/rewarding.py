"""A job's reward functions. No torch."""

from typing import Any

from raytune_llm.config.online_stages import GrpoConfig, OnlineConfig
from raytune_llm.rewards.functions import RewardFunctions, start_functions
from raytune_llm.rewards.pool import FunctionPool, FunctionRunner
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan


def load_functions(job: Job, hardware: Any = None) -> FunctionPool:
    """It takes `hardware` only because every role's loader does."""
    config = job.config
    assert isinstance(config, OnlineConfig)
    scheduler = config.turns.multi_turn_scheduler
    return start_functions(config.rewards, job.functions, config.most_sampled, scheduler)


def reward_functions(job: Job, plan: Plan, pool: FunctionRunner) -> RewardFunctions:
    """They have been tried on a row of each kind."""
    config, rewards = job.config, job.config.rewards
    names = rewards.names[: len(rewards.reward_funcs)]
    width = rewards.reward_num_workers * config.deployments.functions.most
    size = config.groups.num_generations if isinstance(config, GrpoConfig) else 1
    functions = RewardFunctions(names, pool, width, plan.specimens, plan.total_steps, size)
    functions.dry_run()
    return functions
