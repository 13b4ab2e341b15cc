"""A run's plan: its batch size, its number of steps, and where it starts.

The driver makes it once the rows are counted, and sends it to every worker.
"""

import logging
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytune_llm.config.stages import check_step_size
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.counts import RowCounts
from raytune_llm.data.groups import Example
from raytune_llm.data.index import ExampleIndex
from raytune_llm.data.scan import DataScan
from raytune_llm.data.stream import ExampleStream, HeldOutBy
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

# A number, or the function that chooses it from the tokens of the data's longest group.
Workers = int | Callable[[int], int]


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Plan:
    counts: dict[str, RowCounts]  # by split
    global_batch_size: int
    rows_per_step: int
    total_steps: int
    held_out_rows: int
    probe_rows: list[Example]  # in an online stage, a row with each set of columns
    rows_to_predict: set[tuple[int, int]]  # the held-out rows of `predict_with_generate`
    draws: list[int | None]  # `num_samples`, for each training dataset
    held_out_by: HeldOutBy
    index: ExampleIndex | None  # None under `streaming`
    longest_group: int  # in tokens, with a sampled completion; of a stream, in its first rows
    template_date: datetime | None = None  # if the template prints one
    run_id: str = field(default_factory=new_id)  # kept when the run is resumed
    launch_id: str = field(default_factory=new_id)  # new for each command
    fingerprints: dict[str, list[str | None]] = field(default_factory=dict)  # of each role's models
    checkpoint: Location | None = None  # if `steps_done` is 0, only its weights are taken
    steps_done: int = 0
    first_step: int = 0  # the steps up to it were taken in another folder

    def data_record(self) -> dict[str, Any]:
        """What run.json keeps of the data, so that a resumed run can encode and compare it."""
        digests = {split: each.digest for split, each in self.counts.items()}
        return {
            "data_digests": digests | {"draws": self.draws},
            "template_date": self.template_date.isoformat() if self.template_date else None,
            "held_out_by": self.held_out_by,
        }


def make_plan(scan: DataScan, workers: Workers, global_batch_size: int | None = None) -> Plan:
    config, batch, mix = scan.config, scan.config.batch, scan.mix
    longest = longest_group(scan)
    workers = workers(longest) if callable(workers) else workers
    default = batch.per_device_train_batch_size * batch.gradient_accumulation_steps * workers
    size = global_batch_size or batch.global_batch_size or default
    check_step_size(config, size)
    rows_per_step = config.rows_per_step(size)
    steps = config.run.max_steps if config.evaluation.do_train else 0
    index = (replace(mix, draws=[rows_per_step]) if config.trains_without_dataset else mix).index()
    if steps < 0:
        stream = ExampleStream(mix, rows_per_step, index)
        steps = stream.count_steps(config.run.num_train_epochs)
    return Plan(
        counts=scan.counts,
        global_batch_size=size,
        rows_per_step=rows_per_step,
        total_steps=steps,
        held_out_rows=len(mix.held_out),
        probe_rows=list(scan.probe_rows.values()),
        rows_to_predict={row.identity for row in mix.held_out if config.predicts_text},
        draws=list(mix.draws),
        held_out_by=mix.held_out_by,
        longest_group=longest,
        index=index,
    )


def plan_without_data(config: TrainConfig, longest: int) -> Plan:
    """For a `TrainingClient`, whose rows come with its calls."""
    return Plan(
        counts={},
        global_batch_size=1,
        rows_per_step=1,
        total_steps=max(config.run.max_steps, 1),
        held_out_rows=0,
        probe_rows=[],
        rows_to_predict=set(),
        draws=[],
        held_out_by="tokens",
        index=None,
        longest_group=longest,
    )


def longest_group(scan: DataScan) -> int:
    config, tables = scan.config, scan.metadata[scan.main_split]
    sizes = pa.concat_tables(table for each in tables for table in each)["sizes"]
    longest = pc.max(pc.list_flatten(sizes)).as_py() + config.completion_budget
    # A row of several turns can be several groups, and only a pair's is longer than the limit.
    is_limited = config.row_kind in ("text", "supervised")
    return min(longest, config.length.cutoff_len) if is_limited else longest


def log_counts(counts: Mapping[str, RowCounts]) -> None:
    for title, each in counts.items():
        if not each.rows:
            continue
        level = logging.WARNING if each.has_remarks else logging.INFO
        log.log(level, "%s: %s", title, each.describe())
