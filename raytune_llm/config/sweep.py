"""The `sweep` section: what is searched, how, and by which metric."""

from dataclasses import dataclass
from typing import Any, Literal

from raytune_llm.config.option import option


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    space: dict[str, Any] = option(
        {},
        help="For each key: `grid` or `choice` with a list, or `uniform`, `loguniform` or "
        "`randint` with two ends (default: learning rate, rank, alpha, dropout and targets).",
    )
    metric: str | None = option(
        None, help="The evaluated metric (default: the stage's loss, accuracy or reward)."
    )
    mode: Literal["min", "max"] | None = option(
        None, help="Its better direction (default: as the metric has it)."
    )
    search: Literal["grid", "random", "tpe"] | None = option(
        None,
        help="How points are drawn (default: grid if every key is one, else tpe).",
        aliases={"optuna": "tpe"},
    )
    scheduler: Literal["asha", "none"] | None = option(
        None,
        help="Whether poor trials are stopped early (default: asha, except in a grid).",
        aliases={"fifo": "none"},
    )
    num_samples: int | None = option(
        None, help="Draws, for each point of any `grid` keys (default: 16 trials in all).", ge=1
    )
    time_budget_s: float | None = option(
        None, help="Seconds after which no more trials start.", gt=0
    )
    max_concurrent_trials: int | None = option(
        None, help="Trials at once (default: as many as the nodes that are up can hold).", ge=1
    )
    grace_period: float = option(
        0.25, help="The share of its steps that a trial takes before it can be stopped.", gt=0, le=1
    )
    reduction_factor: float = option(3.0, help="ASHA lets one in this many go on.", gt=1)
    seed: int = option(0, help="Seeds the search, and not the training.", ge=0, lt=2**31)


@dataclass(frozen=True, kw_only=True)
class _Nested:
    sweep: SweepSettings = option(SweepSettings(), help="See docs/sweeps.md.")


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """Beside the keys of `train`."""

    own: _Nested
