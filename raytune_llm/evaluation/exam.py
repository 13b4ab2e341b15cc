"""What `eval` needs of each way to test a model."""

from collections.abc import Callable, Iterable
from typing import Protocol

from raytune_llm.serving.batch import BatchWork, Record
from raytune_llm.storage.location import Location

Spread = Callable[[BatchWork], Iterable[Record]]  # has the work done, wherever that is
# For each line of the report, a value for each of its items; None if that item has none.
Marks = dict[str, list[float | None]]


class Exam(BatchWork, Protocol):
    def mark(self, records: list[Record], folder: Location) -> Marks:
        """It also writes the model's answers. Each model gets the same items, in the same order."""
