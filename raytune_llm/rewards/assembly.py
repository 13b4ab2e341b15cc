"""Finding the reward functions that the settings name, and their processes. No torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raytune_llm.config.rewards import SCHEDULER, RewardSettings
from raytune_llm.rewards.builtin import BuiltIn
from raytune_llm.rewards.host import Loadable
from raytune_llm.rewards.pool import FunctionPool
from raytune_llm.user_code import UserFunction


def find_functions(names: Iterable[str], settings: dict[str, Any]) -> dict[str, UserFunction]:
    """The user's own, by the names that the config gives."""
    return {n: replace(UserFunction.find(n), settings=settings) for n in names if ":" in n}


def start_functions(
    rewards: RewardSettings,
    found: Mapping[str, UserFunction],
    most_sampled: int,
    scheduler: str | None = None,
) -> FunctionPool:
    own = {name: function.on_this_node() for name, function in found.items()}
    functions: dict[str, Loadable] = {
        name: own.get(given) or BuiltIn(given, rewards, most_sampled)
        for name, given in zip(rewards.names, rewards.reward_funcs, strict=False)
    }
    if scheduler:
        functions[SCHEDULER] = own[scheduler]
    return FunctionPool(functions, rewards.reward_num_workers, rewards.reward_timeout)
