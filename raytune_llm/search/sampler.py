"""Suggests the next point of the search space. Grid keys are crossed; Optuna samples the rest."""

import math
import random
from collections.abc import Sequence
from itertools import product
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from raytune_llm.config.sweep import SweepSettings
from raytune_llm.errors import UserError
from raytune_llm.search.space import Dimension, Point, Space
from raytune_llm.search.state import Trial

_DEFAULT_TRIALS, _MAX_TRIALS = 16, 10_000
_MAX_DRAWS = 200  # to find a point that has not been tried

optuna.logging.set_verbosity(optuna.logging.ERROR)


class PointSampler:
    """Stateless: the next point depends only on the seed and the trials so far, so it resumes."""

    def __init__(self, space: Space, settings: SweepSettings) -> None:
        is_grid = all(each.kind == "grid" for each in space.values())
        self.search = settings.search or ("grid" if is_grid else "tpe")
        self._space, self._seed = space, settings.seed
        if self.search == "grid":
            self._crossed = list(space)
            if ranges := [key for key, each in space.items() if not each.is_listed]:
                raise UserError(
                    f"`search: grid` needs a list of values, and `{ranges[0]}` has none."
                )
        else:  # tpe or random on a pure grid treats its keys as `choice`
            self._crossed = [k for k, each in space.items() if each.kind == "grid" and not is_grid]
        cells = math.prod(len(space[key].values) for key in self._crossed)
        default = _MAX_TRIALS if settings.time_budget_s else _DEFAULT_TRIALS
        draws = settings.num_samples or max(default // cells, 1)
        self.count = int(min(cells * draws, math.prod(each.size for each in space.values())))
        if self.count > _MAX_TRIALS:
            raise UserError(f"That is {self.count:,} trials, and the limit is {_MAX_TRIALS:,}.")
        self._cells = list(product(*(space[key].values for key in self._crossed)))
        random.Random(self._seed).shuffle(self._cells)  # from worst to best, ASHA would stop none

    def suggest(self, trials: Sequence[Trial], ranked: Sequence[Trial]) -> Point | None:
        """A point that has not been tried, or None at the end. `ranked` is from best to worst."""
        if len(trials) >= self.count:
            return None
        cell = dict(zip(self._crossed, self._cells[len(trials) % len(self._cells)], strict=True))
        drawn = {key: _distribution(each) for key, each in self._space.items() if key not in cell}
        seed, tried = self._seed + _MAX_TRIALS * len(trials), [trial.point for trial in trials]
        study = self._study(trials, ranked, seed % 2**32)
        for _ in range(_MAX_DRAWS):
            found = study.ask(drawn).params
            point = {
                k: cell[k] if k in cell else _value(d, found[k]) for k, d in self._space.items()
            }
            if point not in tried:
                return point
            if not isinstance(study.sampler, optuna.samplers.RandomSampler):
                study.sampler = optuna.samplers.RandomSampler(seed % 2**32)
        return None

    def importances(self, trials: Sequence[Trial], ranked: Sequence[Trial]) -> dict[str, float]:
        """Each key's importance by PED-ANOVA: how the best third of trials differ from the rest."""
        if len(ranked) < 3:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=1 / 3)
        study = self._study(trials, ranked, self._seed)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)

    def _study(self, trials: Sequence[Trial], ranked: Sequence[Trial], seed: int) -> optuna.Study:
        """A study of the ended trials. Its objective is the rank: failed trials have no score."""
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if self.search == "tpe":
            first = min(max(self.count // 3, 3), 10)
            sampler = optuna.samplers.TPESampler(n_startup_trials=first, seed=seed)
        study = optuna.create_study(sampler=sampler)
        ranks = {trial.number: rank for rank, trial in enumerate(ranked)}
        distributions = {key: _distribution(each) for key, each in self._space.items()}
        for trial in (each for each in trials if each.status != "running"):
            params = {key: _param(self._space[key], value) for key, value in trial.point.items()}
            rank = ranks.get(trial.number, len(ranked))
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=rank)
            )
        return study


def _distribution(dimension: Dimension) -> BaseDistribution:
    """A listed value is sampled by its index, since it may be a list itself."""
    if dimension.is_listed:
        return CategoricalDistribution(range(len(dimension.values)))
    low, high = dimension.values
    if dimension.kind == "randint":
        return IntDistribution(low, high - 1)
    return FloatDistribution(low, high, log=dimension.kind == "loguniform")


def _value(dimension: Dimension, param: Any) -> Any:
    return dimension.values[param] if dimension.is_listed else param


def _param(dimension: Dimension, value: Any) -> Any:
    return dimension.values.index(value) if dimension.is_listed else value
