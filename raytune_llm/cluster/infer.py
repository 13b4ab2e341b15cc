"""`raytune-llm infer` and `eval`, on the driver."""

import json
import logging
import os
from collections import Counter
from functools import partial
from itertools import chain, count, filterfalse
from pathlib import Path

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.spread import spread
from raytune_llm.evaluation.comparison import Comparison, Summaries
from raytune_llm.serving.batch import Answering

log = logging.getLogger(__name__)


def infer_on_ray(work: Answering, output: Path, num_workers: int | None) -> dict[str, int]:
    unfinished = _unused_name(f"{output}.partial")
    counts: Counter[str] = Counter(rows=0, failed=0)
    with (
        user_errors_unwrapped(),
        connected(dashboard=False),
        unfinished.open("x", buffering=1, encoding="utf-8", errors="backslashreplace") as file,
    ):
        for record in spread(work, num_workers):
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            counts.update(rows=1, failed="error" in record)
            if "error" in record and counts["failed"] <= 3:
                log.warning("%(row)s: %(error)s", record)
    unfinished.replace(output)
    log.info(
        "Wrote %(rows)d rows, of which %(failed)d have an `error`, to %(to)s.",
        counts | {"to": output},
    )
    return dict(counts)


def _unused_name(name: str) -> Path:
    """What has that name already may be a stopped job's answers, or the user's own file or link."""
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return Path(next(filterfalse(os.path.lexists, names)))


def evaluate_on_ray(comparison: Comparison, num_workers: int | None) -> Summaries:
    with user_errors_unwrapped(), connected(dashboard=False):
        return comparison.run(partial(spread, num_workers=num_workers))
