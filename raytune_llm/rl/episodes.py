"""Playing episodes side by side, each at its own pace.

    rollout --> a task for each episode -+-> `sample`: the sampler, which batches them all
                                         +-> `process`: the user's code, in a process of its own

A `Player` says how one episode goes. A fault in it fails that episode alone.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Thread
from typing import Any, Protocol, TypeVar
from uuid import uuid4

from raytune_llm.config.online import TurnSettings
from raytune_llm.environments.processes import EpisodeFailed, EpisodeProcess, ForkServer, Timeout
from raytune_llm.generation.protocol import AsyncSampler, Request, Sample, Sampler
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups
from raytune_llm.user_code import UserFunction

log = logging.getLogger(__name__)

T = TypeVar("T")

_TURN_STRIDE = 0x9E3779B97F4A7C15  # keeps a turn's seed apart from every other's


@dataclass(frozen=True)
class LiveEpisode:
    trajectory: Trajectory  # the player fills it in
    step: int
    seed: int
    sample: Callable[[Request], Awaitable[Sample]]  # on this rollout's weights
    process: EpisodeProcess

    def seed_of(self, turn: int) -> int:
        """For sampling the turn of that number, which counts from 1."""
        return (self.seed + (turn - 1) * _TURN_STRIDE) % 2**63


class Player(Protocol):
    @property
    def code(self) -> Sequence[str]:
        """The references to the user's code that it calls, which are loaded before any fork."""

    @property
    def reward_names(self) -> Sequence[str]:
        """The rewards of its own that it puts in `Trajectory.rewards`. Each has weight 1."""

    async def play(self, episode: LiveEpisode) -> None:
        """It may raise EpisodeFailed, and is cancelled at `episode_timeout`."""


class Episodes:
    """Its event loop has a thread of its own, so the caller's may be running one too."""

    def __init__(
        self,
        player: Player,
        sampler: Sampler,
        functions: Mapping[str, UserFunction],
        settings: TurnSettings,
        concurrency: int,
    ) -> None:
        self.player, self._sampler, self._settings = player, sampler, settings
        self._server = ForkServer(functions, player.code)
        self._processes = [EpisodeProcess(self._server) for _ in range(concurrency)]
        self._threads = ThreadPoolExecutor(concurrency, "sampling")  # for a sampler that blocks
        self._has_warned = False
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def play(
        self, groups: TrajectoryGroups, seeds: list[list[int]], step: int, version: int
    ) -> None:
        """Fills in each trajectory, with the weights of that version."""
        self._run(self._play_all(groups, seeds, step, version))

    def close(self) -> None:
        """Ends the episodes that are still running. Their environments are closed."""
        self._run(self._end_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    async def _play_all(
        self, groups: TrajectoryGroups, seeds: list[list[int]], step: int, version: int
    ) -> None:
        idle: asyncio.Queue[EpisodeProcess] = asyncio.Queue()
        for process in self._processes:  # in order, so an episode's process is not down to timing
            idle.put_nowait(process)

        async def play(trajectory: Trajectory, seed: int, session: str) -> None:
            process, sample = await idle.get(), partial(self._sample, version, session)
            await self._play(LiveEpisode(trajectory, step, seed, sample, process))
            idle.put_nowait(process)

        try:
            async with asyncio.TaskGroup() as tasks:
                for group, of_group in zip(groups, seeds, strict=True):
                    session = uuid4().hex  # one for a group, whose episodes share a prompt
                    for trajectory, seed in zip(group, of_group, strict=True):
                        tasks.create_task(play(trajectory, seed, session))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _play(self, episode: LiveEpisode) -> None:
        trajectory, settings, fault = episode.trajectory, self._settings, None
        episode.process.begin(episode.seed)
        try:
            async with asyncio.timeout(settings.episode_timeout) as limit:
                await self.player.play(episode)
        except EpisodeFailed as error:
            trajectory.failure, fault = str(error), error.kind
        except TimeoutError:
            if not limit.expired():
                raise
            cause = "The episode took longer than `episode_timeout` allows."
            trajectory.failure = f"{cause}\n{await episode.process.stop()}".rstrip()
            fault = "timeout"
        for kind in ("timeout", "crash"):
            trajectory.metrics[f"episodes/{kind}_ratio"] = float(fault == kind)
        try:
            await episode.process.end(Timeout(settings.tool_timeout, "tool_timeout"))
        except EpisodeFailed as error:  # the episode is whole, and its process is replaced
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s", error)

    async def _sample(self, version: int, session: str, request: Request) -> Sample:
        if isinstance(self._sampler, AsyncSampler):
            return await self._sampler.sample_async(request, version, session)
        call = partial(self._sampler.sample, [request], version)
        return (await self._loop.run_in_executor(self._threads, call))[0]

    async def _end_all(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await asyncio.gather(*(process.stop() for process in self._processes))
        self._server.close()
