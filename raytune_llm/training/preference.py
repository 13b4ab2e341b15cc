"""The preference stages: their losses, the columns that those read, and their predictions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from raytune_llm.config import stages as configs
from raytune_llm.data.groups import Completion, Group
from raytune_llm.losses import pairs
from raytune_llm.losses.preference import PreferenceLoss, completion_sums, kto_loss
from raytune_llm.losses.terms import LossFn
from raytune_llm.models.model import LanguageModel
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.loop import OfflineTrainer
from raytune_llm.training.reference import ReferenceCache, ReferencePolicy, log_probs_of
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import GroupOutputs, Stage, StepLoader, Trainer


def _dpo(config: configs.DpoConfig, job: Job, services: Services) -> Stage:
    settings = config.pair
    weights = settings.loss_weights or [1.0] * len(settings.pref_loss)
    named = list(zip(settings.pref_loss, weights, strict=True))
    pair_loss = PreferenceLoss(
        losses=[(job.pair_loss(name), weight) for name, weight in named if name != "sft"],
        beta=settings.pref_beta,
        label_smoothing=settings.dpo_label_smoothing,
        tau=settings.discopop_tau,
        excess_weight=settings.ld_alpha,
        token_nll=settings.rpo_alpha + sum(weight for name, weight in named if name == "sft"),
        completion_nll=settings.pref_ftx,
    )

    def trainer(learner: Learner, loss: LossFn, loader: StepLoader) -> Trainer:
        cache = ReferenceCache(ReferencePolicy(learner, services.reference), pair_loss.totals)
        return OfflineTrainer(
            learner, loss, loader, partial(dpo_columns, pair_loss, learner, cache)
        )

    return _pair_stage(pair_loss)._replace(trainer=trainer)


def _orpo(config: configs.OrpoConfig, job: Job, services: Services) -> Stage:
    odds = {
        "log_odds_chosen": pairs.log_odds_gap,
        "log_odds_ratio": lambda p: -pairs.logistic(pairs.log_odds_gap(p)),
    }
    return _pair_stage(
        PreferenceLoss(
            losses=[(lambda p: pairs.logistic(pairs.log_odds_gap(p)), config.pair.pref_beta)],
            beta=config.pair.pref_beta,
            completion_nll=1 + config.pair.pref_ftx,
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
        PreferenceLoss(
            losses=[(loss, 1.0)],
            beta=settings.pref_beta,
            label_smoothing=settings.dpo_label_smoothing,
            token_nll=settings.cpo_alpha,
            completion_nll=settings.pref_ftx,
            rewards_per_token=config.stage == "simpo" or loss == "ipo",
        )
    )


def _pair_stage(pair_loss: PreferenceLoss) -> Stage:
    return Stage(LanguageModel, pair_loss, OfflineTrainer, partial(pair_rewards, pair_loss))


def _kto(config: configs.KtoConfig, job: Job, services: Services) -> Stage:
    def trainer(learner: Learner, loss: LossFn, loader: StepLoader) -> Trainer:
        cache = ReferenceCache(ReferencePolicy(learner, services.reference), completion_sums)
        return OfflineTrainer(learner, loss, loader, partial(kto_columns, config, learner, cache))

    def margin(means: Metrics) -> Metrics:
        if {"rewards/chosen", "rewards/rejected"} - means.keys():
            return {}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}

    predict = partial(labelled_reward, config.kto.pref_beta)
    return Stage(LanguageModel, partial(kto_loss, settings=config.kto), trainer, predict, margin)


PREFERENCE_STAGES: dict[str, Callable[[Any, Job, Services], Stage]] = {
    "dpo": _dpo,
    "orpo": _orpo,
    "cpo": _cpo,
    "simpo": _cpo,
    "kto": _kto,
}


def dpo_columns(
    loss: PreferenceLoss, learner: Learner, cache: ReferenceCache, groups: list[Group]
) -> list[Group]:
    """The reference's log-probs and, for AOT, each pair's partners in the step's sort."""
    totals = cache.totals(groups)
    groups = [g.with_columns(reference=each) for g, each in zip(groups, totals, strict=True)]
    if not loss.sorts:
        return groups
    log_probs = log_probs_of(learner.forward(groups))
    step = loss.pairs(log_probs, torch.tensor(totals, dtype=torch.float64))
    partners = pairs.sorted_partners(step).tolist()
    return [g.with_columns(partners=each) for g, each in zip(groups, partners, strict=True)]


def kto_columns(
    config: configs.KtoConfig, learner: Learner, cache: ReferenceCache, groups: list[Group]
) -> list[Group]:
    """The reference's log-probs, and the step's KL baseline."""
    baseline = 0.0
    if config.kto.pref_loss == "kto" and len(groups) > 1:
        baseline = _kl_baseline(groups, config.length.cutoff_len, learner, cache.reference)
    totals = zip(groups, cache.totals(groups), strict=True)
    return [g.with_columns(reference=each, baseline=baseline) for g, each in totals]


def _kl_baseline(
    groups: list[Group], max_length: int, learner: Learner, reference: ReferencePolicy
) -> float:
    """The mean log-ratio of each prompt with the completion of the row before it; at least 0."""
    mismatched = []
    for number, group in enumerate(groups):
        other, room = groups[number - 1].completions[0], max_length - len(group.prompt)
        mismatched.append(Group(group.prompt, [Completion(other.ids[:room], other.weights[:room])]))
    own = completion_sums(log_probs_of(learner.forward(mismatched)))
    theirs = completion_sums(log_probs_of(reference.forward(mismatched)))
    return max(float((own - theirs).mean()), 0.0)


def pair_rewards(
    loss: PreferenceLoss, groups: Sequence[Group], outputs: GroupOutputs
) -> dict[str, Any]:
    """What `do_predict` writes for a pair: its implicit rewards."""
    reference = torch.tensor([groups[0].columns.get("reference", [0.0, 0.0])], dtype=torch.float64)
    ((chosen, rejected),) = loss.rewards(loss.pairs(log_probs_of(outputs), reference)).tolist()
    return {"chosen": chosen, "rejected": rejected}


def labelled_reward(beta: float, groups: Sequence[Group], outputs: GroupOutputs) -> dict[str, Any]:
    """What `do_predict` writes for a KTO row."""
    columns, ((completion,),) = groups[0].columns, outputs
    reward = beta * (sum(completion.log_probs) - columns["reference"][0])
    return {"label": columns["desirable"], "reward": reward}
