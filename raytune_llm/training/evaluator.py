"""Running the model over the evaluated rows. Every worker takes part, and gets the same answer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from raytune_llm.data.groups import Example, Group
from raytune_llm.data.stream import ExampleStream
from raytune_llm.training.feeds import Feed
from raytune_llm.training.journal import without_nans
from raytune_llm.training.learner import Learner, Metrics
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
        means = self.learner.evaluate(groups for _, groups in self._chunks())
        return {f"eval_{name}": value for name, value in (means | self.stage.derive(means)).items()}

    def write_predictions(self, path: Path) -> None:
        lines = []
        for examples, groups in self._chunks():
            found = zip(groups, self.learner.read(groups), strict=True)
            for example in examples:
                own = zip(*islice(found, len(example.groups)), strict=True)
                figures = without_nans(self.stage.predict(*own))
                lines.append(json.dumps({"row": example.place} | figures) + "\n")
        if self.learner.world.is_first:
            path.write_text("".join(lines))

    def _chunks(self) -> Iterator[tuple[list[Example], list[Group]]]:
        for examples in self.learner.world.relay(self.rows.evaluation(_ROWS_AT_ONCE)):
            yield examples, self.feed(examples, 0).updates[0]
