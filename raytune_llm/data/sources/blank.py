"""The dataset of a run that has none, because its environment's `reset` writes the prompts."""

from collections.abc import Iterator

from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.source import RawRow, Source

NO_DATASET = "environment_factory"


class _BlankRow:
    def rows(self, columns: Columns) -> Iterator[RawRow]:
        yield RawRow("the environment", "{}")


def blank_source() -> Source:
    """One row without columns. The plan repeats it to fill a step."""
    return Source(NO_DATASET, (_BlankRow(),), Columns())
