"""Which evaluation was the best so far, and whether to go on waiting for a better one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytune_llm.config.evaluation import EvalSettings, is_better_low
from raytune_llm.errors import UserError


@dataclass
class Best:
    """It follows from the log's records, so a resumed run finds it again."""

    settings: EvalSettings
    record: Mapping[str, Any] | None = None
    evaluations_since: int = 0

    @property
    def step(self) -> int | None:
        return self.record["current_steps"] if self.record else None

    @property
    def is_out_of_patience(self) -> bool:
        return self.evaluations_since >= (self.settings.early_stopping_steps or math.inf)

    def see(self, record: Mapping[str, Any]) -> None:
        evaluated = [name.removeprefix("eval_") for name in record if name.startswith("eval_")]
        if not (evaluated and self.settings.seeks_best):
            return
        name = self.settings.metric_for_best_model.removeprefix("eval_")
        if name not in evaluated:
            raise UserError(
                f"`metric_for_best_model` cannot be {name}. Choose from: {', '.join(evaluated)}."
            )
        if not record["current_steps"]:  # there is no checkpoint of the start to go back to
            return
        to_beat = self._merit(self.record, name) if self.record else -math.inf
        if self._merit(record, name) > to_beat:
            self.record, self.evaluations_since = record, 0
        else:
            self.evaluations_since += 1

    def _merit(self, record: Mapping[str, Any], name: str) -> float:
        rises = self.settings.greater_is_better
        if rises is None:
            rises = not is_better_low(name)
        value = record[f"eval_{name}"]
        return -math.inf if value is None else value if rises else -value
