"""A PPO step. `losses/ppo.py` has GAE and the losses.

The old log-probs are the trainer's own and not the sampler's, so the first ratio is exactly 1.
"""

from dataclasses import replace
from functools import partial
from math import fsum
from statistics import fmean

import numpy as np

from raytune_llm.config.online_stages import PpoConfig
from raytune_llm.data.groups import Example, Group
from raytune_llm.losses.ppo import (
    Experience,
    RunningMoments,
    adapted_kl_coef,
    ppo_columns,
    ppo_loss,
)
from raytune_llm.losses.terms import LossFn
from raytune_llm.models.model import LanguageModel
from raytune_llm.rewards.trajectory import TrajectoryGroups, by_episode, flatten, without_failed
from raytune_llm.rl.monitor import rollout_metrics
from raytune_llm.rl.online import OnlineTrainer
from raytune_llm.rl.rollouts import Prompts, Timer
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import EvalBatch, Stage, StepLoader, StepResult, Trainer

Run = OnlineTrainer[PpoConfig]


def ppo_stage(config: PpoConfig, job: Job, services: Services) -> Stage:
    def trainer(learner: Learner, loss: LossFn, loader: StepLoader) -> Trainer:
        made = OnlineTrainer(ppo_step, ppo_eval, config, job, services, learner, loss, loader)
        # From step to step, PPO carries the adaptive KL coefficient and the scores' moments.
        made.load_state_dict({"kl_coef": config.ppo.kl_coef, "scores": RunningMoments()._asdict()})
        return made

    temperature, has_head = config.rollout.temperature, config.ppo.critic == "head"
    return Stage(
        model=partial(LanguageModel, temperature=temperature, values=has_head, entropy=True),
        loss=partial(ppo_loss, settings=config.ppo, staleness_cap=config.staleness_cap),
        trainer=trainer,
    )


def ppo_step(run: Run, examples: list[Example], step: int, learning_rate: float) -> StepResult:
    settings, learner, rollouts, timer = run.config.ppo, run.learner, run.rollouts, Timer()

    # Sync the weights, sample a completion for each prompt, and score it.
    rollouts.sync_weights(step, timer)
    groups = rollouts.collect(Prompts(examples, 1, step), timer)
    metrics = rollout_metrics(groups, run.reward_names) | run.staleness()
    run.prefetch_next_step(step, 1, timer)

    # Advantages. A trajectory whose reward failed is left out.
    mini_batches = []
    with timer("scoring"):
        if scored := without_failed(groups):
            scores, moments = _scores(run, scored)
            rows, objective_metrics = _with_advantages(run, scored, scores)
            mini_batches = _mini_batches(run, rows, step)
            metrics |= objective_metrics
            run.state["scores"] = moments._asdict()
            if target := settings.ppo_target:
                kl_coef = run.state["kl_coef"]
                run.state["kl_coef"] = adapted_kl_coef(kl_coef, metrics["kl"], target, len(rows))
    run.monitor.check_step(step, groups, metrics)

    # Update.
    updates = []
    with timer("training"):
        for batch in mini_batches:
            learner.forward_backward(batch, run.loss)
            updates.append(learner.optim_step(learning_rate))
    return run.step_result(step, groups, updates, metrics, timer)


def ppo_eval(run: Run, examples: list[Example]) -> EvalBatch:
    groups = run.rollouts.collect_for_eval(examples, 1)
    run.monitor.check_eval(groups)
    scored = without_failed(groups)
    scores, _ = _scores(run, scored)
    rows, metrics = _with_advantages(run, scored, scores)
    batch = [part for row in rows for part in run.learner.split(row)]
    return run.eval_batch(groups, batch, rollout_metrics(groups, run.reward_names) | metrics)


def _scores(run: Run, groups: TrajectoryGroups) -> tuple[list[float], RunningMoments]:
    """The rewards after `missing_eos_penalty` and `ppo_score_norm`, and the new moments."""
    settings, moments = run.config.ppo, RunningMoments(**run.state["scores"])
    scores = [t.reward - t.is_truncated * settings.missing_eos_penalty for t in flatten(groups)]
    if not settings.ppo_score_norm:
        return scores, moments
    moments = moments.updated(scores)
    return list(map(moments.standardised, scores)), moments


def _with_advantages(
    run: Run, groups: TrajectoryGroups, scores: list[float]
) -> tuple[list[Group], Metrics]:
    """A group for each trajectory, with the columns that `ppo_loss` reads.

    GAE runs along each branch of an episode, and each branch ends with the episode's score.
    """
    settings = replace(run.config.ppo, kl_coef=run.state["kl_coef"])
    outputs = run.rollouts.policy_outputs(groups)
    references = run.rollouts.reference_log_probs(groups)
    ends = [score for t, score in zip(flatten(groups), scores, strict=True) for _ in t.branches]
    experiences = [
        Experience(np.array(own.log_probs), np.array(reference), np.array(own.values), score)
        for own, reference, score in zip(outputs, references, ends, strict=True)
    ]
    columns = by_episode(groups, ppo_columns(experiences, settings))
    rows = [each.group(own) for each, own in zip(flatten(groups), columns, strict=True)]

    kl = fsum((each.log_probs - each.reference_log_probs).sum() for each in experiences) / len(rows)
    return rows, {
        "kl": kl,
        "objective/kl": kl,
        "objective/kl_coef": settings.kl_coef,
        "objective/entropy": fsum(-each.log_probs.sum() for each in experiences) / len(rows),
        "objective/scores": fmean(scores),
        "objective/non_score_reward": -settings.kl_coef * kl,
        "objective/rlhf_reward": fmean(scores) - settings.kl_coef * kl,
        "policy/entropy_avg": fmean(value for each in outputs for value in each.entropy),
        "val/num_eos_tokens": sum(not each.is_truncated for each in flatten(groups)),
    }


def _mini_batches(run: Run, rows: list[Group], step: int) -> list[list[Group]]:
    """`ppo_epochs` shuffles of the rows, each in `ppo_buffer_size` parts."""
    settings, random = run.config.ppo, np.random.default_rng([run.config.run.seed, step])
    parts = min(settings.ppo_buffer_size, len(rows))
    return [
        [part for index in indices for part in run.learner.split(rows[index])]
        for _ in range(settings.ppo_epochs)
        for indices in np.array_split(random.permutation(len(rows)), parts)
    ]
