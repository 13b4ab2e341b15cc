"""A GRPO step. `losses/grpo.py` has the losses, and `losses/advantages.py` the advantages."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise
from statistics import fmean

import numpy as np

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.losses.advantages import gdpo_advantages, group_advantages, std
from raytune_llm.losses.grpo import GrpoLoss
from raytune_llm.losses.terms import count_units
from raytune_llm.models.model import LanguageModel
from raytune_llm.rewards.trajectory import (
    Trajectory,
    TrajectoryGroups,
    by_episode,
    flatten,
    joined,
    without_failed,
)
from raytune_llm.rl.monitor import rollout_metrics
from raytune_llm.rl.online import OnlineTrainer
from raytune_llm.rl.rollouts import Prompts, Timer
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Metrics
from raytune_llm.training.metrics import mean_of
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import EvalBatch, Stage, StepResult

Run = OnlineTrainer[GrpoConfig]
Columns = dict[str, list[list[float]]]  # by name: for each branch, a value for each token


def grpo_stage(config: GrpoConfig, job: Job, services: Services) -> Stage:
    temperature, entropy = config.rollout.temperature, config.grpo.needs_entropy
    return Stage(
        model=partial(LanguageModel, temperature=temperature, entropy=entropy),
        loss=GrpoLoss(
            config.grpo, config.max_sampled_tokens, config.staleness_cap, job.token_loss()
        ),
        trainer=partial(OnlineTrainer, grpo_step, grpo_eval, config, job, services),
    )


def grpo_step(run: Run, examples: list[Example], step: int, learning_rate: float) -> StepResult:
    config, rollouts, timer = run.config, run.rollouts, Timer()
    prompts = Prompts(examples, config.groups.num_generations, step)
    num_updates = config.updates_per_step(run.loader.plan.global_batch_size)
    num_iterations = config.groups.num_iterations

    # Sync the weights, sample a group for each prompt, and score it.
    rollouts.sync_weights(step, timer)
    groups = rollouts.collect(prompts, timer)
    if config.groups.dynamic_sample:
        groups, metrics = _dynamic_sample(run, prompts, groups, timer)
    else:
        metrics = _metrics(run, groups)
    metrics |= run.staleness()
    run.prefetch_next_step(step, prompts.num_generations, timer)

    # Advantages. A trajectory whose reward failed is left out.
    mini_batches = []
    with timer("scoring"):
        if scored := without_failed(groups):
            columns = _log_probs(run, scored, needs_old=num_updates > 1)
            columns["advantages"] = _advantages(run, scored, columns)
            mini_batches = _mini_batches(run, scored, columns, num_updates // num_iterations)
    run.monitor.check_step(step, groups, metrics)

    # Update.
    updates, entropies = [], []
    with timer("training"):
        for mini_batch in mini_batches * num_iterations:
            batch, entropy = _with_entropy_mask(run, mini_batch)
            updates.append(_update(run, batch, learning_rate))
            entropies.append(entropy)
    return run.step_result(step, groups, updates, metrics | mean_of(entropies), timer)


def grpo_eval(run: Run, examples: list[Example]) -> EvalBatch:
    settings = run.config.groups
    num_generations = settings.num_generations_eval or settings.num_generations
    groups = run.rollouts.collect_for_eval(examples, num_generations)
    run.monitor.check_eval(groups)

    scored = without_failed(groups)
    columns = _log_probs(run, scored, needs_old=False)
    columns["advantages"] = _advantages(run, scored, columns)
    (whole,) = _mini_batches(run, scored, columns, 1)
    batch, entropy = _with_entropy_mask(run, whole)
    return run.eval_batch(groups, batch, _metrics(run, groups) | entropy)


def _dynamic_sample(
    run: Run, prompts: Prompts, first: TrajectoryGroups, timer: Timer
) -> tuple[TrajectoryGroups, Metrics]:
    """Replaces groups whose rewards are all equal. The metrics are of all that was sampled."""
    sampled = list(first)
    for number in range(1, run.config.groups.max_resample_times + 1):
        if sum(map(_has_unequal_rewards, sampled)) < len(first):
            more = prompts._replace(examples=run.loader.more(), resample=number)
            run.rollouts.sync_weights(prompts.step, timer)
            sampled += run.rollouts.collect(more, timer)
    useful = list(filter(_has_unequal_rewards, sampled))[: len(first)]
    if len(useful) < len(first):
        run.monitor.warn_once(
            "Only %d of %d groups had unequal rewards, so step %d trains on its first batch.",
            *(len(useful), len(sampled), prompts.step),
        )
        useful = first
    return useful, _metrics(run, sampled) | {"sampled_groups": len(sampled)}


def _log_probs(run: Run, groups: TrajectoryGroups, needs_old: bool) -> Columns:
    """The reference's, and the policy's before the first update if anything will need them."""
    columns = {}
    if run.config.has_reference:
        columns["reference_log_probs"] = run.rollouts.reference_log_probs(groups)
    if needs_old or run.config.grpo.has_kl_in_reward:
        columns["old_log_probs"] = [each.log_probs for each in run.rollouts.policy_outputs(groups)]
    return columns


def _advantages(run: Run, groups: TrajectoryGroups, log_probs: Columns) -> list[list[float]]:
    """An episode's tokens all get its advantage, which is also noted for completions.jsonl."""
    settings, weights = run.config.grpo, run.rollouts.rewards.weights
    trajectories, sizes = flatten(groups), list(map(len, groups))
    if settings.scaling == "gdpo":
        table = np.array([[t.rewards.get(name) for name in weights] for t in trajectories], float)
        advantages = gdpo_advantages(table, sizes, list(weights.values()))
    else:
        rewards = _rewards(trajectories)
        if settings.has_kl_in_reward:
            pairs = zip(log_probs["old_log_probs"], log_probs["reference_log_probs"], strict=True)
            kl = by_episode(groups, [sum(old) - sum(ref) for old, ref in pairs])
            rewards -= settings.beta * np.array(list(map(sum, kl)))
        advantages = group_advantages(rewards, sizes, settings)
    per_token = []
    for trajectory, advantage in zip(trajectories, advantages.tolist(), strict=True):
        trajectory.extras["advantages"] = advantage
        per_token += [[advantage] * len(each.log_probs) for each in trajectory.branches]
    return per_token


def _mini_batches(
    run: Run, groups: TrajectoryGroups, columns: Columns, count: int
) -> list[list[Group]]:
    """`count` equal parts, one for each update. Episodes stay whole, and groups if they can."""
    settings, rows = run.config.grpo, []
    of_branches = [
        dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)
    ]
    for trajectory, own in zip(flatten(groups), by_episode(groups, of_branches), strict=True):
        episode = trajectory.group(own)
        if settings.overlong_filter and trajectory.is_truncated:
            # No token is trained, but it still counts among the completions in a denominator.
            first = episode.completions[0]
            masked = Completion(first.ids[:1], [0.0], dict.fromkeys(first.columns, ()))
            episode = Group(episode.prompt, [masked])
        rows.append((trajectory.example, episode))

    if settings.loss.couples_group or len(groups) % count == 0:
        starts = np.cumsum([0, *map(len, groups)])
        bounds = [starts[len(groups) * part // count] for part in range(count + 1)]
    else:
        bounds = [len(rows) * part // count for part in range(count + 1)]
    return [_as_batch(run, rows[start:end]) for start, end in pairwise(bounds) if start < end]


def _as_batch(run: Run, rows: list[tuple[Example, Group]]) -> list[Group]:
    """Completions of one prompt share it, as far as they fit a micro-batch."""
    examples: list[Example] = []
    batch: list[Group] = []
    for _, same_prompt in groupby(rows, lambda row: id(row[0])):
        (example, *_), episodes = zip(*same_prompt, strict=True)
        parts = _split(run, episodes)
        examples += [example] * len(parts)
        batch += parts
    if run.config.teacher.is_given:
        for index, outputs in run.teacher.forward(examples, batch).items():
            log_probs = [each.log_probs for each in outputs]
            batch[index] = batch[index].with_token_column("teacher_log_probs", log_probs)
    return batch


def _split(run: Run, episodes: Sequence[Group]) -> list[Group]:
    """One row's episodes, as groups that are each small or must be in one micro-batch."""
    settings = run.config.grpo
    if settings.loss.couples_group:
        return [joined(episodes)]
    if settings.couples_tokens and any(len(each.completions) > 1 for each in episodes):
        return list(episodes)
    return run.learner.split(joined(episodes))


def _update(run: Run, batch: list[Group], learning_rate: float) -> Metrics:
    """Groups without a gradient are only counted. One is always run, to measure `sampler_gap`."""
    config, trained, skipped = run.config, list[Group](), list[Group]()
    has_more_terms = (
        config.has_reference or config.teacher.is_given or run.learner.model.has_penalty
    )
    can_skip = config.grpo.loss.vanishes_with_advantages and not has_more_terms
    for group in batch:
        has_advantage = any(any(each.columns["advantages"]) for each in group.completions)
        (skipped if can_skip and not has_advantage else trained).append(group)
    if not trained:
        skipped.sort(key=lambda group: count_units([group])["tokens"] > 0)  # see `overlong_filter`
        trained.append(skipped.pop())
    run.learner.forward_backward(trained, run.loss, skipped=skipped)
    metrics = run.learner.optim_step(learning_rate)
    if skipped and (measured := count_units(trained)["tokens"]):
        metrics["sampler_gap"] *= count_units(batch)["tokens"] / measured
    return metrics


def _with_entropy_mask(run: Run, batch: list[Group]) -> tuple[list[Group], Metrics]:
    """For `top_entropy_quantile`. The quantile spans an update, with the weights just before it."""
    if not run.config.grpo.needs_entropy:
        return batch, {}
    entropies = [[np.array(each.entropy) for each in group] for group in run.learner.forward(batch)]
    if not len(values := np.concatenate([each for group in entropies for each in group])):
        return batch, {}
    threshold = np.quantile(values, 1 - run.config.grpo.top_entropy_quantile)
    masked = [
        group.with_token_column("entropy_mask", [each >= threshold for each in own])
        for group, own in zip(batch, entropies, strict=True)
    ]
    stats = {
        "mean": values.mean(),
        "min": values.min(),
        "max": values.max(),
        "threshold": threshold,
    }
    return masked, {f"entropy/{name}": float(value) for name, value in stats.items()}


def _metrics(run: Run, groups: TrajectoryGroups) -> Metrics:
    metrics = rollout_metrics(groups, run.reward_names)
    rewards = list(map(_rewards, without_failed(groups)))
    if run.reward_names and rewards and len(groups[0]) > 1:
        stds, is_overall = list(map(std, rewards)), run.config.grpo.scaling == "batch"
        metrics["reward_std"] = std(np.concatenate(rewards)) if is_overall else fmean(stds)
        metrics["frac_reward_zero_std"] = fmean(each == 0 for each in stds)
    return metrics


def _rewards(trajectories: list[Trajectory]) -> np.ndarray:
    return np.array([each.reward for each in trajectories], float)


def _has_unequal_rewards(group: list[Trajectory]) -> bool:
    return len({each.reward for each in group if not each.failure}) > 1
