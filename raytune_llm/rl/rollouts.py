"""From prompts to answers with their rewards.

    weights -> policy -> answers -+-> rewards
                                  +-> reference

Each worker sees to its share of the prompts. That part says nothing to the other workers, so it
can run on a thread of its own while the step before it trains.
"""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import NamedTuple

import numpy as np

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.groups import Example
from raytune_llm.rewards.manager import RewardManager
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, flatten, without_failed
from raytune_llm.rl.reading import read_attempts
from raytune_llm.rl.turns import Player
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.plan import Plan
from raytune_llm.training.preflight import reward_functions
from raytune_llm.training.services import Services


class Clock(dict[str, float]):
    """Seconds, by the name of their metric."""

    def add(self, others: dict[str, float]) -> None:
        self.update({name: self.get(name, 0.0) + seconds for name, seconds in others.items()})

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add({f"time/{name}": time.perf_counter() - started})


class Draw(NamedTuple):
    examples: list[Example]
    answers: int  # for each
    step: int  # 0 in an evaluation
    number: int = 0  # among the draws of its step


class _Ahead(NamedTuple):
    future: Future[tuple[TrajectoryGroups, Clock]]
    staleness: int


class Rollouts:
    """Every worker makes the same calls, and gets the same answers."""

    def __init__(
        self, config: OnlineConfig, job: Job, plan: Plan, services: Services, learner: Learner
    ) -> None:
        self._config, self._services, self._learner = config, services, learner
        self.player = Player(config, job.template, job.longest, services.functions)
        self.judge = _make_judge(config, job, plan, services)
        self.staleness = 0  # of the last answers that were taken, in steps
        self._version = 0
        self._sent_at: int | None = None  # the step before whose updates the weights were sent
        self._ahead: _Ahead | None = None
        # Where most groups may be thrown away, the feed has the rest read later.
        self._reads_reference = not (
            isinstance(config, GrpoConfig) and config.groups.dynamic_sample
        )

    def take(self, draw: Draw, clock: Clock) -> TrajectoryGroups:
        if draw.step and self._ahead:
            (future, self.staleness), self._ahead = self._ahead, None
            with clock.timing("waiting"):
                mine, spent = future.result()
        else:
            if self._ahead:  # an evaluation is about to change the sampler's weights
                self._ahead.future.result()
                self._learner.comm.all_gather(None)
            self._send_weights(draw.step, 0, clock)
            mine, spent = self._collect(draw, self._version)
        clock.add(spent)
        return self._learner.comm.unshard(mine)

    def begin(self, draw: Draw, clock: Clock) -> None:
        """Starts on the next step's answers. Call it before this step's first update."""
        self._send_weights(draw.step - 1, self._config.rollout.max_staleness - 1, clock)
        assert self._sent_at
        future: Future[tuple[TrajectoryGroups, Clock]] = Future()
        self._ahead = _Ahead(future, draw.step - self._sent_at)

        def collect(version: int) -> None:
            try:
                future.set_result(self._collect(draw, version))
            except BaseException as error:
                future.set_exception(error)

        # Not an executor's thread, which a run that stops would have to wait for.
        Thread(target=collect, args=[self._version], daemon=True).start()

    def seeds(self, draw: Draw) -> list[list[int]]:
        random = np.random.default_rng([self._config.run.seed, draw.step, draw.number])
        return random.integers(2**63, size=(len(draw.examples), draw.answers)).tolist()

    def _send_weights(self, step: int, lag: int, clock: Clock) -> None:
        """Unless the sampler's are at most `lag` steps older."""
        if step and self._sent_at and step - self._sent_at <= lag:
            return
        comm, policy = self._learner.comm, self._services.policy
        assert policy
        with clock.timing("weights"):
            if comm.is_rank0 or not policy.is_shared:
                self._version = policy.publish(self._learner.weight_buckets())
            else:
                list(self._learner.weight_buckets(keep=False))
            self._version = comm.broadcast(self._version)
        self._sent_at = step or None

    def _collect(self, draw: Draw, version: int) -> tuple[TrajectoryGroups, Clock]:
        comm, policy, clock = self._learner.comm, self._services.policy, Clock()
        assert policy
        groups = [
            [Trajectory(row) for _ in range(draw.answers)] for row in comm.shard(draw.examples)
        ]
        seeds = [seed for each in comm.shard(self.seeds(draw)) for seed in each]
        with clock.timing("sampling"):
            self.player.play(flatten(groups), seeds, partial(policy.sample, version=version))
        with clock.timing("scoring"), ThreadPoolExecutor(1) as thread:
            played = without_failed(groups)
            judging = thread.submit(self.judge.score, played, draw.step)
            if self._services.share_cores:
                judging.result()  # on the same cores, two models at once take longer than in turn
            if (reference := self._services.reference) and self._reads_reference:
                readings = read_attempts(reference.read, played, self._learner.micro_batch_tokens)
                for attempt, reading in zip(flatten(played), readings, strict=True):
                    attempt.reference = reading.log_probs
            judging.result()
        return groups, clock


def _make_judge(config: OnlineConfig, job: Job, plan: Plan, services: Services) -> RewardManager:
    functions = reward_functions(job, plan, services.functions) if services.functions else None
    return RewardManager.build(
        config.rewards, config.servers, job.template, functions, services.reward
    )
