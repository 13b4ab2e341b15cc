"""Each stage is a model, an objective and a feed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from raytune_llm.config import stages as configs
from raytune_llm.config.model import ForwardSettings
from raytune_llm.losses import pairs
from raytune_llm.losses.gkd import generalized_jsd, gkd_loss
from raytune_llm.losses.grpo import GrpoObjective
from raytune_llm.losses.ppo import ppo_loss
from raytune_llm.losses.preference import PreferenceObjective, kto_loss, rm_loss
from raytune_llm.losses.terms import Objective, sft_loss
from raytune_llm.models.adapters import Network
from raytune_llm.models.model import LanguageModel, Model, RewardModel
from raytune_llm.models.student import DistillationSpec, Student
from raytune_llm.rl.gkd_feed import GkdFeed
from raytune_llm.rl.grpo_feed import GrpoFeed
from raytune_llm.rl.ppo_feed import PpoFeed
from raytune_llm.training import predictions
from raytune_llm.training.feeds import Feed
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.preference_feeds import DpoFeed, KtoFeed
from raytune_llm.training.reference import reference_reader
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import StepLoader


class Stage(NamedTuple):
    model: Callable[[Network, ForwardSettings], Model]
    objective: Objective
    predict: predictions.Predict = predictions.nothing
    feed: Callable[[Learner, StepLoader], Feed] = lambda learner, batches: Feed()
    derive: Callable[[Metrics], Metrics] = lambda means: {}  # metrics that are not means


def _pt(config: configs.PtConfig, job: Job, services: Services) -> Stage:
    def perplexity(means: Metrics) -> Metrics:
        return {"perplexity": float(torch.tensor(means["loss"], dtype=torch.float64).exp())}

    return Stage(LanguageModel, sft_loss, predictions.cross_entropy, derive=perplexity)


def _sft(config: configs.SftConfig, job: Job, services: Services) -> Stage:
    return Stage(LanguageModel, sft_loss, predictions.cross_entropy)


def _rm(config: configs.RmConfig, job: Job, services: Services) -> Stage:
    objective = partial(rm_loss, centering=config.rm.center_rewards_coefficient)
    return Stage(RewardModel, objective, predictions.scores)


def _dpo(config: configs.DpoConfig, job: Job, services: Services) -> Stage:
    settings = config.pair
    weights = settings.loss_weights or [1.0] * len(settings.pref_loss)
    named = list(zip(settings.pref_loss, weights, strict=True))
    objective = PreferenceObjective(
        losses=[(job.pair_loss(name), weight) for name, weight in named if name != "sft"],
        beta=settings.pref_beta,
        label_smoothing=settings.dpo_label_smoothing,
        tau=settings.discopop_tau,
        excess_weight=settings.ld_alpha,
        token_nll=settings.rpo_alpha + sum(weight for name, weight in named if name == "sft"),
        answer_nll=settings.pref_ftx,
    )

    def feed(learner: Learner, batches: StepLoader) -> Feed:
        return DpoFeed(objective, learner, reference_reader(learner, services.reference))

    return _pair_stage(objective)._replace(feed=feed)


def _orpo(config: configs.OrpoConfig, job: Job, services: Services) -> Stage:
    odds = {
        "log_odds_chosen": pairs.log_odds_gap,
        "log_odds_ratio": lambda p: -pairs.logistic(pairs.log_odds_gap(p)),
    }
    return _pair_stage(
        PreferenceObjective(
            losses=[(lambda p: pairs.logistic(pairs.log_odds_gap(p)), config.pair.pref_beta)],
            beta=config.pair.pref_beta,
            answer_nll=1 + config.pair.pref_ftx,
            rewards_per_token=True,
            extra_metrics=odds,
        )
    )


def _cpo(config: configs.CpoConfig | configs.SimpoConfig, job: Job, services: Services) -> Stage:
    """Without a reference, dpo's losses compare the log-probs themselves."""
    settings = config.pair
    if isinstance(config, configs.SimpoConfig):
        loss: str | pairs.PairLoss = partial(pairs.simpo, gamma=config.pair.simpo_gamma)
    else:
        loss = job.pair_loss(config.pair.pref_loss[0])
    return _pair_stage(
        PreferenceObjective(
            losses=[(loss, 1.0)],
            beta=settings.pref_beta,
            label_smoothing=settings.dpo_label_smoothing,
            token_nll=settings.cpo_alpha,
            answer_nll=settings.pref_ftx,
            rewards_per_token=config.stage == "simpo" or loss == "ipo",
        )
    )


def _pair_stage(objective: PreferenceObjective) -> Stage:
    return Stage(LanguageModel, objective, partial(predictions.pair_rewards, objective))


def _kto(config: configs.KtoConfig, job: Job, services: Services) -> Stage:
    def feed(learner: Learner, batches: StepLoader) -> Feed:
        reference = reference_reader(learner, services.reference)
        return KtoFeed(config.kto.pref_loss == "kto", config.length.cutoff_len, learner, reference)

    def margin(means: Metrics) -> Metrics:
        if {"rewards/chosen", "rewards/rejected"} - means.keys():
            return {}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}

    predict = partial(predictions.labelled_reward, config.kto.pref_beta)
    return Stage(LanguageModel, partial(kto_loss, settings=config.kto), predict, feed, margin)


def _ppo(config: configs.PpoConfig, job: Job, services: Services) -> Stage:
    temperature, has_head = config.rollout.temperature, config.ppo.critic == "head"
    return Stage(
        partial(LanguageModel, temperature=temperature, values=has_head, entropy=True),
        partial(ppo_loss, settings=config.ppo, staleness_cap=config.staleness_cap),
        feed=partial(PpoFeed, job, services),
    )


def _grpo(config: configs.GrpoConfig, job: Job, services: Services) -> Stage:
    temperature, entropy = config.rollout.temperature, config.grpo.reads_entropy
    return Stage(
        partial(LanguageModel, temperature=temperature, entropy=entropy),
        GrpoObjective(config.grpo, config.most_sampled, config.staleness_cap),
        feed=partial(GrpoFeed, job, services),
    )


def _gkd(config: configs.GkdConfig, job: Job, services: Services) -> Stage:
    settings = config.gkd

    def student(network: Network, forward: ForwardSettings) -> Model:
        lesson = DistillationSpec(
            divergence=partial(generalized_jsd, beta=settings.beta),
            temperature=config.rollout.temperature,
            top_k=settings.gkd_logits_topk,
            has_cross_entropy=settings.sft_alpha > 0,
            teacher_head=services.teacher.head(network.device) if services.teacher else None,
        )
        return Student(network, forward, lesson)

    objective = partial(gkd_loss, sft_alpha=settings.sft_alpha)
    return Stage(student, objective, feed=partial(GkdFeed, job, services))


_STAGES: dict[str, Callable[[Any, Job, Services], Stage]] = {
    "pt": _pt,
    "sft": _sft,
    "rm": _rm,
    "dpo": _dpo,
    "orpo": _orpo,
    "cpo": _cpo,
    "simpo": _cpo,
    "kto": _kto,
    "ppo": _ppo,
    "grpo": _grpo,
    "gkd": _gkd,
}


def stage_of(job: Job, services: Services) -> Stage:
    return _STAGES[job.config.stage](job.config, job, services)
