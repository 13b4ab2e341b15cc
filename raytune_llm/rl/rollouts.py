"""Weight sync and rollouts: from prompts to trajectories with their rewards.

    trainer's weights -> sampler -> trajectories -+-> rewards
                                                  +-> reference log-probs

Each worker samples and scores its share of the prompts, and then all exchange the results. Under
`async_generate` only the weight sync and that exchange are collectives, and the rest runs on a
thread while the step before it trains.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from threading import Thread
from typing import NamedTuple

import numpy as np

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.sampling import SleepLevel
from raytune_llm.data.groups import Example
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.rewards.manager import RewardManager
from raytune_llm.rewards.trajectory import (
    Trajectory,
    TrajectoryGroups,
    all_branches,
    as_group,
    flatten,
    without_failed,
)
from raytune_llm.rl.episodes import Episodes
from raytune_llm.rl.offloading import GpuSharing
from raytune_llm.rl.players import start_episodes
from raytune_llm.rl.turns import Turns
from raytune_llm.rl.weight_sync import publish_weights
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner
from raytune_llm.training.plan import Plan
from raytune_llm.training.preflight import reward_functions
from raytune_llm.training.reference import Forward, ReferencePolicy
from raytune_llm.training.services import Services

Generate = Callable[[Sequence[Request]], list[Sample]]

# Steps count from 1. Evaluations sample with this step's seeds, and reward functions are told it.
EVAL_STEP = 0


class Timer(dict[str, float]):
    """Seconds, by the name of their metric."""

    def add(self, others: dict[str, float]) -> None:
        self.update({name: self.get(name, 0.0) + seconds for name, seconds in others.items()})

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add({f"time/{name}": time.perf_counter() - started})


class Prompts(NamedTuple):
    """A batch of prompts to roll out."""

    examples: list[Example]
    num_generations: int
    step: int
    resample: int = 0  # its number among the further batches that dynamic sampling takes


class _Prefetch(NamedTuple):
    future: Future[tuple[TrajectoryGroups, Timer]]
    staleness: int


class Rollouts:
    """Every worker makes the same calls, and gets the same trajectories."""

    def __init__(
        self, config: OnlineConfig, job: Job, plan: Plan, services: Services, learner: Learner
    ) -> None:
        self._config, self._services, self._learner = config, services, learner
        self.turns = Turns(config, job.template, job.max_length, job.image_refusal)
        functions = reward_functions(job, plan, services.functions) if services.functions else None
        self._episodes: Episodes | None = None
        if config.turns.has_episodes:
            self._episodes = start_episodes(job, self.turns, services, functions)
        own = self._episodes.player.reward_names if self._episodes else ()
        self.rewards = RewardManager.build(
            config.rewards, config.servers, job.template, functions, services.reward, own
        )
        self._reference = (
            ReferencePolicy(learner, services.reference) if config.has_reference else None
        )
        self._sharing = GpuSharing(config, learner, services.policy)
        self.staleness = 0  # steps by which the last prefetched rollouts' weights lagged
        self._version = 0  # of the sampler's weights
        self._synced_at: int | None = None  # they are those from before this step's updates
        self._prefetch: _Prefetch | None = None

    def sync_weights(self, step: int, timer: Timer, max_lag: int = 0) -> None:
        """Sends the trainer's weights to the sampler, if its own are over `max_lag` steps old.

        The sampler is left alone if it has already been given this step's prompts by `prefetch`.
        """
        is_fresh = self._synced_at is not None and step - self._synced_at <= max_lag
        if not (is_fresh or self._prefetch):
            with timer("weights"):
                self._publish_weights()
            self._synced_at = step

    def collect(self, prompts: Prompts, timer: Timer) -> TrajectoryGroups:
        """Samples and scores a group for each prompt, or waits for `prefetch` to finish that."""
        if self._prefetch:
            (future, self.staleness), self._prefetch = self._prefetch, None
            with timer("waiting"):
                local, spent = future.result()
        else:
            local, spent = self._sample_and_score(prompts, self._version)
        timer.add(spent)
        return self._learner.comm.unshard(local)

    def prefetch(self, prompts: Prompts, timer: Timer) -> None:
        """Starts the next step's rollouts on a thread. Call it before this step's first update."""
        self.sync_weights(prompts.step - 1, timer, self._config.rollout.max_staleness - 1)
        assert self._synced_at is not None
        future: Future[tuple[TrajectoryGroups, Timer]] = Future()
        self._prefetch = _Prefetch(future, prompts.step - self._synced_at)

        def work(version: int) -> None:
            try:
                future.set_result(self._sample_and_score(prompts, version))
            except BaseException as error:
                future.set_exception(error)

        # Not an executor's thread, which a run that stops would have to wait for.
        Thread(target=work, args=[self._version], daemon=True).start()

    def collect_for_eval(self, examples: list[Example], num_generations: int) -> TrajectoryGroups:
        """Always from the current weights, and with the same seeds in every evaluation."""
        if self._prefetch:  # no worker may be sampling when the weights change
            self._prefetch.future.result()
            self._learner.comm.barrier()
        self._publish_weights()
        self._synced_at = None
        prompts = Prompts(examples, num_generations, EVAL_STEP)
        local, _ = self._sample_and_score(prompts, self._version)
        return self._learner.comm.unshard(local)

    def sample(self, prompts: Prompts, generate: Generate) -> TrajectoryGroups:
        """This worker's share, as one turn for each trajectory and one call for them all."""
        groups, seeds = self._empty_groups(prompts)
        requests = list(map(self.turns.request, flatten(groups), chain(*seeds)))
        with self._sampling():
            samples = generate(requests)
        for trajectory, sample in zip(flatten(groups), samples, strict=True):
            self.turns.add_sample(trajectory, sample)
        return groups

    def _play(self, episodes: Episodes, prompts: Prompts, version: int) -> TrajectoryGroups:
        groups, seeds = self._empty_groups(prompts)
        with self._sampling():
            episodes.play(groups, seeds, prompts.step, version)
        return groups

    def _empty_groups(self, prompts: Prompts) -> tuple[TrajectoryGroups, list[list[int]]]:
        """This worker's share of the trajectories, and a seed for each."""
        comm, size = self._learner.comm, prompts.num_generations
        random = np.random.default_rng([self._config.run.seed, prompts.step, prompts.resample])
        seeds = comm.shard(random.integers(2**63, size=(len(prompts.examples), size)).tolist())
        groups = [[Trajectory(row) for _ in range(size)] for row in comm.shard(prompts.examples)]
        return groups, seeds

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """The trainer leaves the GPU to the sampler meanwhile."""
        with self._sharing.sampling():
            yield
        if self._config.offloading.sampler is SleepLevel.DISCARD:
            self._synced_at = None

    def policy_outputs(self, groups: TrajectoryGroups) -> list[CompletionOutputs]:
        """The trainer's own log-probs, values and entropy now, for each branch."""
        return self._outputs(self._learner.forward, groups)

    def reference_log_probs(self, groups: TrajectoryGroups) -> list[list[float]]:
        """For each branch. They are computed now, unless they were beside the rewards."""
        assert self._reference
        self._add_reference(self._reference.forward, groups)
        return [each.reference or [] for each in all_branches(groups)]

    def _publish_weights(self) -> None:
        assert self._services.policy
        self._version = publish_weights(self._learner, self._services.policy)

    def _sample_and_score(self, prompts: Prompts, version: int) -> tuple[TrajectoryGroups, Timer]:
        """This worker's share. On a thread, if rollouts overlap; it then makes no collective."""
        sampler, timer = self._services.policy, Timer()
        assert sampler
        with timer("sampling"):
            if self._episodes:
                groups = self._play(self._episodes, prompts, version)
            else:
                groups = self.sample(prompts, partial(sampler.sample, version=version))
        with timer("scoring"), ThreadPoolExecutor(1) as thread:
            sampled = without_failed(groups)
            scoring = thread.submit(self.rewards.score, sampled, prompts.step)
            if self._services.share_cores:
                scoring.result()  # on the same cores, two models at once take longer than in turn
            # Where most groups may be discarded, the reference later scores only the others.
            if self._reference and self._reference.model and not self._config.discards_rollouts:
                self._add_reference(self._reference.model.read, sampled)
            scoring.result()
        return groups, timer

    def _add_reference(self, forward: Forward, groups: TrajectoryGroups) -> None:
        trajectories = all_branches(groups)
        if any(each.reference is None for each in trajectories):
            for each, outputs in zip(trajectories, self._outputs(forward, groups), strict=True):
                each.reference = outputs.log_probs

    def _outputs(self, forward: Forward, groups: TrajectoryGroups) -> list[CompletionOutputs]:
        """A prompt is computed once for as many of its completions as fit a micro-batch."""
        tokens = self._learner.micro_batch_tokens
        parts = [part for group in groups for part in as_group(group).split_completions(tokens)]
        return [outputs for part in forward(parts) for outputs in part]
