"""The preference stages: their losses, the columns that those read, and their predictions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from raytune_llm.config import stages as configs
from raytune_llm.data.groups import Completion, Group
from raytune_llm.losses import pairs
from raytune_llm.losses.pairs import rivals
from raytune_llm.losses.preference import PreferenceObjective, kto_loss
from raytune_llm.losses.terms import Objective, answer_sums
from raytune_llm.models.model import LanguageModel
from raytune_llm.training.job import Job
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.loop import OfflineTrainer
from raytune_llm.training.reference import Read, Remembered, log_probs_of, reference_reader
from raytune_llm.training.services import Services
from raytune_llm.training.trainer import GroupOutputs, Stage, StepLoader, Trainer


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

    def trainer(learner: Learner, loss: Objective, loader: StepLoader) -> Trainer:
        reference = reference_reader(learner, services.reference)
        return OfflineTrainer(learner, loss, loader, DpoColumns(objective, learner, reference))

    return _pair_stage(objective)._replace(trainer=trainer)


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
    return Stage(LanguageModel, objective, OfflineTrainer, partial(pair_rewards, objective))


def _kto(config: configs.KtoConfig, job: Job, services: Services) -> Stage:
    def trainer(learner: Learner, loss: Objective, loader: StepLoader) -> Trainer:
        reference = reference_reader(learner, services.reference)
        columns = KtoColumns(
            config.kto.pref_loss == "kto", config.length.cutoff_len, learner, reference
        )
        return OfflineTrainer(learner, loss, loader, columns)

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


class DpoColumns:
    def __init__(self, objective: PreferenceObjective, learner: Learner, reference: Read) -> None:
        self._objective = objective
        self._learner = learner
        self._reference = Remembered(reference, objective.totals)

    def __call__(self, groups: list[Group]) -> list[Group]:
        totals = self._reference(groups)
        groups = [g.with_columns(reference=each) for g, each in zip(groups, totals, strict=True)]
        if self._objective.sorts:
            now = log_probs_of(self._learner.forward(groups))
            pairs = self._objective.pairs(now, torch.tensor(totals, dtype=torch.float64))
            ranked = rivals(pairs).tolist()
            groups = [g.with_columns(rivals=each) for g, each in zip(groups, ranked, strict=True)]
        return groups


class KtoColumns:
    def __init__(self, has_baseline: bool, limit: int, learner: Learner, reference: Read) -> None:
        self._has_baseline = has_baseline
        self._limit = limit
        self._learner = learner
        self._reference = Remembered(reference, answer_sums)

    def __call__(self, groups: list[Group]) -> list[Group]:
        baseline = self._baseline(groups) if self._has_baseline and len(groups) > 1 else 0.0
        totals = zip(groups, self._reference(groups), strict=True)
        return [g.with_columns(reference=each, baseline=baseline) for g, each in totals]

    def _baseline(self, groups: list[Group]) -> float:
        """The mean log-ratio of each prompt with the answer of the row before it."""
        crossed = []
        for number, group in enumerate(groups):
            answer, room = groups[number - 1].completions[0], self._limit - len(group.prompt)
            crossed.append(
                Group(group.prompt, [Completion(answer.ids[:room], answer.weights[:room])])
            )
        own, reference = (
            answer_sums(log_probs_of(read(crossed)))
            for read in (self._learner.forward, self._reference.read)
        )
        return max(float((own - reference).mean()), 0.0)


def pair_rewards(
    objective: PreferenceObjective, groups: Sequence[Group], readings: GroupOutputs
) -> dict[str, Any]:
    reference = torch.tensor([groups[0].columns.get("reference", [0.0, 0.0])], dtype=torch.float64)
    pairs = objective.pairs(log_probs_of(readings), reference)
    ((chosen, rejected),) = objective.rewards(pairs).tolist()
    return {"chosen": chosen, "rejected": rejected}


def labelled_reward(beta: float, groups: Sequence[Group], readings: GroupOutputs) -> dict[str, Any]:
    columns, ((answer,),) = groups[0].columns, readings
    reward = beta * (sum(answer.log_probs) - columns["reference"][0])
    return {"label": columns["desirable"], "reward": reward}
