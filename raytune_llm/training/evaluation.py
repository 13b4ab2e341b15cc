"""Running the model over the evaluated rows. Every worker takes part, and gets the same answer."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from raytune_llm.config.evaluation import EvalSettings, is_better_low
from raytune_llm.data.groups import Example, Group
from raytune_llm.data.stream import ExampleStream
from raytune_llm.errors import UserError
from raytune_llm.training.feeds import Feed, Step
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.metrics import mean_of, without_nans
from raytune_llm.training.run_folder import PREDICTIONS_FILE, RunFolder

if TYPE_CHECKING:
    from raytune_llm.training.stages import Stage

# To a loss that couples rows, each of these chunks is a step.
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Evaluator:
    stage: "Stage"
    learner: Learner
    feed: Feed
    rows: ExampleStream

    def metrics(self) -> Metrics:
        of_feed: list[Metrics] = []

        def chunks() -> Iterator[list[Group]]:
            for examples, work in self._chunks():
                yield from work.updates
                of_feed.extend([work.metrics] * len(examples))

        means = self.learner.evaluate(chunks())
        found = means | self.stage.derive(means) | mean_of(of_feed)
        return {f"eval_{name}": value for name, value in found.items()}

    def write_predictions(self, folder: RunFolder) -> None:
        records = (
            each for examples, work in self._chunks() for each in self._predict(examples, work)
        )
        lines = [json.dumps(without_nans(record)) + "\n" for record in records]
        if self.learner.comm.is_rank0:
            folder.written.write(PREDICTIONS_FILE, "".join(lines).encode())

    def _predict(self, examples: list[Example], work: Step) -> Iterator[dict[str, Any]]:
        if work.answers:
            yield from map(dict, work.answers)
            return
        (groups,) = work.updates
        found = zip(groups, self.learner.forward(groups), strict=True)
        for example in examples:
            own = zip(*islice(found, len(example.groups)), strict=True)
            yield {"row": example.place} | self.stage.predict(*own)

    def _chunks(self) -> Iterator[tuple[list[Example], Step]]:
        for examples in self.learner.comm.broadcast_stream(self.rows.evaluation(_ROWS_AT_ONCE)):
            yield examples, self.feed.evaluate(examples)


@dataclass
class BestMetricTracker:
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
