"""A job's rewards: their names and weights, and the processes of its functions. No torch."""

from pathlib import PurePosixPath
from typing import Any

from raytune_llm.config.option import is_url
from raytune_llm.config.stages import GrpoConfig, OnlineConfig, TrainConfig
from raytune_llm.rewards.builtin import BuiltIn
from raytune_llm.rewards.functions import RewardFunctions
from raytune_llm.rewards.host import Loadable
from raytune_llm.rewards.pool import FunctionPool, Functions
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

SCHEDULER = "multi_turn_scheduler"
_TAKEN = (SCHEDULER, "step", "row", "prompt", "completion", "total_reward", "advantages", "failure")


def reward_names(config: TrainConfig) -> list[str]:
    """Those of the functions, then of the models, as they are logged."""
    given = [name.rpartition(":")[2] for name in config.rewards.reward_funcs]
    given += [
        "api" if is_url(name) else PurePosixPath(name).name for name in config.rewards.reward_model
    ]
    names: list[str] = []
    for number, name in enumerate(given, 1):
        names.append(f"{name}_{number}" if name in (*names, *_TAKEN) else name)
    return names


def load_functions(job: Job, hardware: Any = None) -> FunctionPool:
    config, rewards = job.config, job.config.rewards
    assert isinstance(config, OnlineConfig)
    own = {name: function.on_this_node() for name, function in job.functions.items()}
    functions: dict[str, Loadable] = {
        name: own.get(given) or BuiltIn(given, rewards, config.most_sampled)
        for name, given in zip(reward_names(config), rewards.reward_funcs, strict=False)
    }
    if scheduler := config.turns.multi_turn_scheduler:
        functions[SCHEDULER] = own[scheduler]
    return FunctionPool(functions, rewards.reward_num_workers, rewards.reward_timeout)


def reward_functions(job: Job, plan: Plan, pool: Functions) -> RewardFunctions:
    """They have been tried on a row of each kind."""
    config, rewards = job.config, job.config.rewards
    names = reward_names(config)[: len(rewards.reward_funcs)]
    width = rewards.reward_num_workers * config.deployments.functions.most
    size = config.groups.num_generations if isinstance(config, GrpoConfig) else 1
    functions = RewardFunctions(names, pool, width, plan.specimens, plan.total_steps, size)
    functions.try_out()
    return functions
