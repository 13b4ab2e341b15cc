"""Trying the episodes' code once before a run starts, in a process such as an episode gets."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from raytune_llm.config.online import TurnSettings
from raytune_llm.data.toolset import Toolset
from raytune_llm.environments.agent import check_agent
from raytune_llm.environments.capacity import own_memory
from raytune_llm.environments.host import Host
from raytune_llm.environments.processes import EpisodeFailed, EpisodeProcess, ForkServer, Timeout
from raytune_llm.environments.tools import Toolbox
from raytune_llm.errors import UserError
from raytune_llm.user_code import UserFunction


@dataclass(frozen=True)
class Probe:
    episode_bytes: int = 0  # the memory of a process that is ready for an episode
    toolset: Toolset | None = None
    # For each environment that has `get_reward`, the name that it is logged under.
    reward_names: Mapping[str | None, str] = field(default_factory=dict)


def probe_episodes(settings: TurnSettings, functions: Mapping[str, UserFunction]) -> Probe:
    if not settings.has_episodes:
        return Probe()
    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread's event loop is running
        return thread.submit(asyncio.run, _probe(settings, functions)).result()


async def _probe(settings: TurnSettings, functions: Mapping[str, UserFunction]) -> Probe:
    with closing(ForkServer(functions, settings.code)) as server:
        process = EpisodeProcess(server)
        try:
            timeout = Timeout(settings.episode_timeout, "episode_timeout")
            return await process.call(partial(_try, settings), ", ".join(settings.code), timeout)
        except EpisodeFailed as error:
            raise UserError(str(error)) from None
        finally:
            await process.stop()


def _try(settings: TurnSettings, host: Host) -> Probe:
    if settings.multi_turn_scheduler:
        host.get(settings.multi_turn_scheduler)
    if settings.agent:
        check_agent(settings.agent, host)
    if not settings.has_tools:
        return Probe(own_memory())
    found = Toolbox(settings.tools, settings.environment_factory, settings.tool_timeout).describe(
        host
    )
    schemas = {name: each.schemas for name, each in found.items()}
    return Probe(
        max(each.memory for each in found.values()),
        Toolset(schemas, bool(settings.environment_factory)),
        {name: each.reward_name for name, each in found.items() if each.reward_name},
    )
