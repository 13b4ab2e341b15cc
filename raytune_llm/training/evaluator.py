"""Running the model over the evaluated rows. Every worker takes part, and gets the same answer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from raytune_llm.data.groups import Example, Group
from raytune_llm.data.stream import ExampleStream
from raytune_llm.training.feeds import Feed, Step
from raytune_llm.training.journal import mean_of, without_nans
from raytune_llm.training.learner import Learner, Metrics
from raytune_llm.training.run_folder import PREDICTIONS_FILE, RunFolder
from raytune_llm.training.stages import Stage

# To a loss that couples rows, each of these chunks is a step.
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Evaluator:
    stage: Stage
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
        if self.learner.world.is_first:
            folder.written.write(PREDICTIONS_FILE, "".join(lines).encode())

    def _predict(self, examples: list[Example], work: Step) -> Iterator[dict[str, Any]]:
        if work.answers:
            yield from map(dict, work.answers)
            return
        (groups,) = work.updates
        found = zip(groups, self.learner.read(groups), strict=True)
        for example in examples:
            own = zip(*islice(found, len(example.groups)), strict=True)
            yield {"row": example.place} | self.stage.predict(*own)

    def _chunks(self) -> Iterator[tuple[list[Example], Step]]:
        for examples in self.learner.world.relay(self.rows.evaluation(_ROWS_AT_ONCE)):
            yield examples, self.feed.evaluate(examples)
