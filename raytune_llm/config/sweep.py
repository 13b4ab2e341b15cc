"""Settings of a hyperparameter search: the space, the algorithm and the metric."""

from dataclasses import dataclass
from typing import Any, Literal

from raytune_llm.config.option import option


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    space: dict[str, Any] = option(
        {},
        help="Search space. For each option, `grid` or `choice` with a list, or `uniform`, "
        "`loguniform` or `randint` with two bounds (default: learning rate, and LoRA's rank, "
        "alpha, dropout and targets).",
    )
    metric: str | None = option(
        None, help="Evaluation metric to optimise (default: the stage's loss, accuracy or reward)."
    )
    mode: Literal["min", "max"] | None = option(
        None, help="Whether to minimise or maximise the metric (default: as suits the metric)."
    )
    search: Literal["grid", "random", "tpe"] | None = option(
        None,
        help="Search algorithm (default: grid if every option in the space is a grid, else tpe).",
        aliases={"optuna": "tpe"},
    )
    scheduler: Literal["asha", "none"] | None = option(
        None,
        help="Trial scheduler: `asha` stops poor trials early (default: asha, except in a grid "
        "search).",
        aliases={"fifo": "none"},
    )
    num_samples: int | None = option(
        None,
        help="Number of samples for each point of any `grid` options (default: 16 trials in all).",
        ge=1,
    )
    time_budget_s: float | None = option(
        None, help="Seconds after which no new trial starts.", gt=0
    )
    max_concurrent_trials: int | None = option(
        None,
        help="Maximum trials running at once (default: as many as fit on the nodes that are up).",
        ge=1,
    )
    grace_period: float = option(
        0.25, help="Fraction of its steps that a trial runs before ASHA may stop it.", gt=0, le=1
    )
    reduction_factor: float = option(
        3.0, help="ASHA's reduction factor: one trial in this many continues at each rung.", gt=1
    )
    seed: int = option(
        0, help="Random seed of the search. It does not affect training.", ge=0, lt=2**31
    )


@dataclass(frozen=True, kw_only=True)
class _Nested:
    sweep: SweepSettings = option(
        SweepSettings(), help="Settings of a hyperparameter search, such as `sweep.space`."
    )


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """What `sweep` takes in addition to the options of `train`."""

    own: _Nested
