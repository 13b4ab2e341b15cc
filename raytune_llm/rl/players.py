"""Choosing how a run's episodes are played, and how many at once."""

import os

from raytune_llm.environments.capacity import concurrent_episodes, free_memory
from raytune_llm.rewards.functions import RewardFunctions
from raytune_llm.rl.episodes import Episodes, Player
from raytune_llm.rl.scheduler_player import SchedulerPlayer
from raytune_llm.rl.tool_player import ToolPlayer
from raytune_llm.rl.turns import Turns
from raytune_llm.training.job import Job
from raytune_llm.training.services import Services


def start_episodes(
    job: Job, turns: Turns, services: Services, functions: RewardFunctions | None
) -> Episodes:
    """They end when the services are closed."""
    assert services.policy
    settings, workers = job.config.turns, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    concurrency = settings.max_concurrent_episodes or concurrent_episodes(
        free_memory(), workers, job.probe.episode_bytes
    )
    player = _player(job, turns, functions)
    episodes = Episodes(player, services.policy, job.functions, settings, concurrency)
    services.cleanup.callback(episodes.close)
    return episodes


def _player(job: Job, turns: Turns, functions: RewardFunctions | None) -> Player:
    settings = job.config.turns
    if settings.agent:
        from raytune_llm.rl.agent_player import AgentPlayer  # other runs need no web framework

        return AgentPlayer(turns, settings.agent)
    if settings.has_tools:
        return ToolPlayer(turns, job.probe, functions)
    assert settings.multi_turn_scheduler
    return SchedulerPlayer(turns, settings.multi_turn_scheduler)
