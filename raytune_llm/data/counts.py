"""How many rows were kept, and why the others were not."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

_NAMED_PER_REASON = 2


@dataclass
class RowCounts:
    kept: int = 0
    tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    first_dropped: list[str] = field(default_factory=list)

    def describe(self) -> str:
        summary = f"{self.kept:,} rows kept ({self.tokens:,} tokens)"
        if self.dropped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
            summary += f"; dropped: {reasons}"
        return "\n  ".join([summary, *self.first_dropped])


def count_rows(tables: Iterable[pa.Table]) -> RowCounts:
    counts, dropped = RowCounts(), Counter[str]()
    for table in tables:
        for row in table.select(["place", "tokens", "dropped", "detail"]).to_pylist():
            if row["dropped"] is None:
                counts.kept += 1
                counts.tokens += row["tokens"]
                continue
            dropped[row["dropped"]] += 1
            if dropped[row["dropped"]] <= _NAMED_PER_REASON:
                counts.first_dropped.append(f"{row['place']}: {row['dropped']}: {row['detail']}")
    counts.dropped = dict(dropped)
    return counts
