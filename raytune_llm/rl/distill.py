"""A step of distillation (GKD). `losses/gkd.py` has the loss.

A step is on-policy with probability `lmbda`: it trains on the student's own completions. The others
train on the dataset's completions or, under `seq_kd`, on the teacher's.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from raytune_llm.config.model import ForwardSettings
from raytune_llm.config.online_stages import GkdConfig
from raytune_llm.data.groups import Example, Group
from raytune_llm.generation.protocol import Sample
from raytune_llm.losses.gkd import generalized_jsd, gkd_loss
from raytune_llm.models.adapters import Network
from raytune_llm.models.inference import CompletionOutputs
from raytune_llm.models.student import ABSENT, DistillationSpec, Student
from raytune_llm.rewards.trajectory import Trajectory, TrajectoryGroups, as_group, flatten
from raytune_llm.rl.monitor import rollout_metrics
from raytune_llm.rl.online import OnlineTrainer
from raytune_llm.rl.rollouts import EVAL_STEP, Prompts, Timer
from raytune_llm.training.job import Job
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import EvalBatch, Stage, StepResult

Run = OnlineTrainer[GkdConfig]

_ON_POLICY_STREAM = 2**31  # keeps this use of the seed apart from the sampler's


def distill_stage(config: GkdConfig, job: Job, services: Services) -> Stage:
    def student(network: Network, forward: ForwardSettings) -> Student:
        spec = DistillationSpec(
            divergence=partial(generalized_jsd, beta=config.gkd.beta),
            temperature=config.rollout.temperature,
            top_k=config.gkd.gkd_logits_topk,
            has_cross_entropy=config.gkd.sft_alpha > 0,
            teacher_head=services.teacher.head(network.device) if services.teacher else None,
        )
        return Student(network, forward, spec)

    return Stage(
        model=student,
        loss=partial(gkd_loss, sft_alpha=config.gkd.sft_alpha),
        trainer=partial(OnlineTrainer, distill_step, distill_eval, config, job, services),
    )


def distill_step(run: Run, examples: list[Example], step: int, learning_rate: float) -> StepResult:
    learner, rollouts, timer = run.learner, run.rollouts, Timer()
    prompts, on_policy = Prompts(examples, 1, step), _is_on_policy(run.config, step)

    # Sync the weights and sample, or take completions that are not the student's.
    if on_policy:
        rollouts.sync_weights(step, timer)
        groups = rollouts.collect(prompts, timer)
        metrics = rollout_metrics(groups, run.reward_names) | {"on_policy": 1.0} | run.staleness()
    else:
        groups, metrics = _off_policy_completions(run, prompts, timer), {"on_policy": 0.0}
    if _is_on_policy(run.config, step + 1):
        run.prefetch_next_step(step, 1, timer)

    # Have the teacher score them.
    with timer("scoring"):
        batch = _with_teacher(run, groups, on_policy)
    run.monitor.check_step(step, groups, metrics)

    # Update.
    with timer("training"):
        learner.forward_backward(batch, run.loss)
        update = learner.optim_step(learning_rate)
    return run.step_result(step, groups, [update], metrics, timer)


def distill_eval(run: Run, examples: list[Example]) -> EvalBatch:
    """It is off-policy if any step is, so that every evaluation has the same completions."""
    if on_policy := run.config.gkd.lmbda == 1:
        groups = run.rollouts.collect_for_eval(examples, 1)
        metrics = rollout_metrics(groups, run.reward_names) | {"on_policy": 1.0}
    else:
        groups = _off_policy_completions(run, Prompts(examples, 1, EVAL_STEP), Timer())
        metrics = {"on_policy": 0.0}
    return run.eval_batch(groups, _with_teacher(run, groups, on_policy), metrics)


def _is_on_policy(config: GkdConfig, step: int) -> bool:
    random = np.random.default_rng([config.run.seed, step, _ON_POLICY_STREAM])
    return random.random() < config.gkd.lmbda


def _off_policy_completions(run: Run, prompts: Prompts, timer: Timer) -> TrajectoryGroups:
    if run.config.gkd.seq_kd:
        comm = run.learner.comm
        with timer("sampling"):
            generate = partial(run.teacher.sample, comm.shard(prompts.examples))
            local = run.rollouts.sample(prompts, generate)
        # These log-probs are the teacher's, so `sampler_gap` must not see them.
        return [[replace(each, log_probs=[])] for (each,) in comm.unshard(local)]

    turns, trajectories = run.rollouts.turns, list(map(Trajectory, prompts.examples))
    for trajectory in trajectories:
        (given,) = trajectory.example.groups[0].completions
        has_ended = given.ids[-1] in turns.template.stop_ids
        turns.add_sample(trajectory, Sample(given.ids, finish="stop" if has_ended else "length"))
    return [[trajectory] for trajectory in trajectories]


def _with_teacher(run: Run, groups: TrajectoryGroups, on_policy: bool) -> list[Group]:
    settings, examples = run.config.gkd, [each.example for each in flatten(groups)]
    is_from_dataset = settings.uses_dataset_completions and not on_policy
    batch = [as_group(group).with_columns(is_from_dataset=is_from_dataset) for group in groups]
    for index, (outputs,) in run.teacher.forward(examples, batch).items():
        batch[index] = _with_teacher_columns(batch[index], outputs, settings.gkd_logits_topk or 0)
    return batch


def _with_teacher_columns(group: Group, outputs: CompletionOutputs, top_k: int) -> Group:
    """A model gives its hidden states, and a server its top log-probs, padded here to `top_k`."""
    if outputs.states is not None:
        return group.with_token_column("teacher_states", [outputs.states])
    ids = [[*top, *[0] * top_k][:top_k] for top in outputs.top_log_probs]
    log_probs = [[*top.values(), *[ABSENT] * top_k][:top_k] for top in outputs.top_log_probs]
    group = group.with_token_column("teacher_ids", [ids])
    return group.with_token_column("teacher_log_probs", [log_probs])
