"""GKD's feed: whose answers a step trains on, and what the teacher makes of them."""

from dataclasses import replace
from functools import partial

import numpy as np

from raytune_llm.config.online_stages import GkdConfig
from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Sample
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.models.student import ABSENT
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, as_group, flatten
from raytune_llm.rl.feed import OnlineFeed, Updates
from raytune_llm.rl.rollouts import Clock, Draw
from raytune_llm.rl.teachers import Teachers
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import StepLoader

_CHOOSING = 2**31  # this use of the seed has its own stream of numbers


class GkdFeed(OnlineFeed):
    def __init__(self, job: Job, services: Services, learner: Learner, batches: StepLoader) -> None:
        super().__init__(job, services, learner, batches)
        assert isinstance(job.config, GkdConfig)
        self._settings = job.config.gkd
        self._teachers = Teachers(job.config, job.template, services.teacher, learner)

    def _is_sampled(self, step: int) -> bool:
        """An evaluation is on answers that stay the same, if there are any."""
        if not step:
            return self._settings.lmbda == 1
        random = np.random.default_rng([self._online.run.seed, step, _CHOOSING])
        return random.random() < self._settings.lmbda

    def _gather(self, draw: Draw, clock: Clock) -> tuple[TrajectoryGroups, Metrics]:
        if self._is_sampled(draw.step):
            groups, metrics = super()._gather(draw, clock)
            return groups, metrics | {"on_policy": 1.0}
        comm, player = self._learner.comm, self._rollouts.player
        attempts = [Trajectory(row) for row in draw.examples]
        if self._settings.seq_kd:
            mine, seeds = comm.shard(attempts), comm.shard(self._rollouts.seeds(draw))
            with clock.timing("sampling"):
                ask = partial(self._teachers.sample, [attempt.example for attempt in mine])
                player.play(mine, [seed for (seed,) in seeds], ask)
            attempts = [replace(each, log_probs=[]) for each in comm.unshard(mine)]
        else:
            for attempt in attempts:
                (given,) = attempt.example.groups[0].completions
                has_ended = given.ids[-1] in player.template.stop_ids
                player.take(attempt, Sample(given.ids, finish="stop" if has_ended else "length"))
        return [[attempt] for attempt in attempts], {"on_policy": 0.0}

    def _updates(self, groups: TrajectoryGroups, step: int, metrics: Metrics) -> Updates:
        is_given = self._settings.reads_answers and not metrics["on_policy"]
        rows = [as_group(group).with_columns(is_given=is_given) for group in groups]
        examples = [attempt.example for attempt in flatten(groups)]
        for index, (reading,) in self._teachers.read(examples, rows).items():
            rows[index] = self._taught(rows[index], reading)
        return [rows]

    def _taught(self, group: Group, reading: CompletionOutputs) -> Group:
        if reading.states is not None:
            return group.with_token_column("teacher_states", [reading.states])
        width = self._settings.gkd_logits_topk or 0
        ids = [[*best, *[0] * width][:width] for best in reading.top_log_probs]
        log_probs = [[*best.values(), *[ABSENT] * width][:width] for best in reading.top_log_probs]
        group = group.with_token_column("teacher_ids", [ids])
        return group.with_token_column("teacher_log_probs", [log_probs])
