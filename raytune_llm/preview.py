"""`raytune-llm check`: what a run would train on and tune, found without Ray or weights."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.groups import Group
from raytune_llm.data.images.tokens import images_in, vocabulary_ids
from raytune_llm.data.scan import BRACKETS, COLOUR, DataScan, TableSink, show_example
from raytune_llm.data.tables import encode_here, example_at
from raytune_llm.errors import UserError
from raytune_llm.memory.worker import WorkerEstimate
from raytune_llm.models.loading import tuned_meta_model
from raytune_llm.models.summary import summarize
from raytune_llm.placement.report import cpu_device, find_target, report_on_cpus, report_on_gpus
from raytune_llm.placement.runs import DoesNotFit, can_quantize, place_run
from raytune_llm.storage.location import Location
from raytune_llm.training.dry_run import dry_run
from raytune_llm.training.images import settle_images
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.plan import Plan, longest_group, make_plan
from raytune_llm.training.preflight import preflight
from raytune_llm.training.run import Run

log = logging.getLogger(__name__)

_BAR_WIDTH = 40
_DUMP_START = re.compile(rb'\{"row": \d+, "prompt": \[')


def check_data(
    config: TrainConfig, dump: Path | None, colour: bool, cluster: str | None = None
) -> dict[str, Any]:
    """`cluster` describes the GPUs to plan for, in place of this machine's."""
    target = find_target(config, cluster)
    job = _as_resumed(prepare_job(config))
    config = job.config
    network = dry_run(job)
    scan = DataScan(config, job.sources)
    with _dumped(dump, scan) as sink:
        scan.take(job.encoder, encode_here, sink)
    if (job := settle_images(job, scan.counts)).model.uses_towers:
        network = tuned_meta_model(job.model, config.tuning, job.labels)
    tuned = summarize(network, job.model, config.tuning, job.labels)
    placed = refusal = None
    try:
        if target.capacity:
            placed = place_run(config, job.models, network, target.capacity, longest_group(scan))
    except DoesNotFit as error:  # it comes last, after what is known of the data
        refusal = error
    asked = config.cluster.most_workers or config.cluster.sequence_parallel_size
    plan = make_plan(scan, workers := placed.placement.workers if placed else asked)
    preflight(job, plan)
    fingerprints = _column(scan, "fingerprint")
    found = {
        "data": {split: counts.record() for split, counts in scan.counts.items()},
        "duplicates": len(fingerprints) - len(np.unique(fingerprints)),
        "held_out_rows": plan.held_out_rows,
        "shared_rows": scan.count_shared(),
        "global_batch_size": plan.global_batch_size,
        "total_steps": plan.total_steps,
        "tuned": asdict(tuned),
    }
    step, memory = _tokens_per_step(scan, plan), list[str]()
    if placed:
        found["memory"], memory = report_on_gpus(placed, step)
    elif not refusal:
        device, longest = cpu_device(config), plan.longest_group
        worker = WorkerEstimate.of(config, job.models, network, device, longest, step)
        found["memory"], memory = report_on_cpus(worker, can_quantize(job.models))
    # The findings come last, where a terminal leaves them in view.
    for section in (
        _samples(scan, job, colour),
        _histogram(_column(scan, "length"), config.length.cutoff_len),
        *(f"{split}: {counts.describe()}" for split, counts in scan.counts.items() if counts.rows),
    ):
        log.info("%s\n", section)
    lines = [*_summary(scan, found, workers), *tuned.lines(), *memory, target.remark]
    log.info("%s", "\n".join(filter(None, lines)))
    if refusal:
        hint = "" if cluster else " --cluster plans for other GPUs than this machine's."
        raise DoesNotFit(f"{refusal}{hint}", refusal.suggestion)
    return found


def _as_resumed(job: Job) -> Job:
    """The job as `train` would take it up. What its folder holds may change before then."""
    try:
        return Run(job).job
    except UserError as error:
        if job.config.run.resume_from_checkpoint:
            raise
        log.warning("As things are, `train` would not start: %s", error)
        return job


def _metadata(scan: DataScan) -> pa.Table:
    return pa.concat_tables(table for each in scan.metadata[scan.main_split] for table in each)


def _column(scan: DataScan, name: str) -> np.ndarray:
    return _metadata(scan)[name].drop_null().to_numpy()


def _tokens_per_step(scan: DataScan, plan: Plan) -> int:
    """Of a typical one, for the memory estimate."""
    config = scan.config
    completions = config.groups.num_generations if isinstance(config, GrpoConfig) else 1
    sizes = pc.list_flatten(_metadata(scan)["sizes"]).to_numpy() + config.completion_budget
    row = config.length.cutoff_len if config.order.packing else sizes.mean()
    step = (row + (completions - 1) * config.completion_budget) * plan.rows_per_step
    return int(step)


def _samples(scan: DataScan, job: Job, colour: bool) -> str:
    verb = "trained" if job.config.row_kind in ("text", "supervised") else "scored"
    title = f"The first rows, with {verb} tokens {'in green' if colour else 'in [[ ]]'}:"
    if job.config.row_kind == "prompt":
        title = "The first prompts:"
    lines = [title]
    for place, example in scan.samples.items():
        text = show_example(example, job.template, COLOUR if colour else BRACKETS, most=400)
        lines += ["", place, textwrap.indent(text, "  ")]
    return "\n".join(lines)


def _histogram(lengths: np.ndarray, limit: int) -> str:
    """Each bin is twice as wide as the last, and one of them ends at the limit."""
    ends = {limit, *(2**power for power in range(4, int(lengths.max()).bit_length() + 1))}
    edges = [0, *sorted(ends | {16})]
    rows, _ = np.histogram(lengths - 1, edges)
    first, *_, last = [*np.flatnonzero(rows)] * 2
    lines = [f"Tokens in a row, before truncation (median {int(np.median(lengths)):,}):"]
    for index in range(first, last + 1):
        span = f"{edges[index] + 1:,} to {edges[index + 1]:,}"
        bar = "#" * int(np.ceil(_BAR_WIDTH * rows[index] / rows.max()))
        over = " over `cutoff_len`" * bool(edges[index] >= limit and rows[index])
        lines.append(f"{span:>18} {rows[index]:>9,} {bar}{over}".rstrip())
    return "\n".join(lines)


def _summary(scan: DataScan, found: dict[str, Any], workers: int) -> Iterator[str]:
    config, counts = scan.config, scan.counts[scan.main_split]
    if config.row_kind != "prompt":
        share = counts.trained_tokens / counts.tokens
        yield f"Trained tokens: {counts.trained_tokens:,} ({share:.0%})"
    yield f"Duplicates of an earlier row: {found['duplicates']:,}"
    if not config.data.streaming and (mix := scan.describe_mix()):
        yield mix
    if evaluated := len(scan.mix.evaluated):
        yield f"Evaluated rows that are also trained on: {found['shared_rows']:,} of {evaluated:,}"

    size = found["global_batch_size"]
    unit = f"{size * config.length.cutoff_len:,} tokens" if config.order.packing else f"{size} rows"
    if isinstance(config, GrpoConfig):
        unit = f"{config.rows_per_step(size)} rows x {config.groups.num_generations} completions"
    depends_on_workers = not (config.batch.global_batch_size or config.cluster.num_workers)
    on_workers = " on one worker" if workers == 1 else f" on {workers} workers"
    yield f"Steps: {found['total_steps']:,}, in batches of {unit}" + on_workers * depends_on_workers


@dataclass
class _Dump:
    """A JSON line for each training group. Rows count from 1, on through the datasets."""

    file: TextIO
    split: str
    row: int = 0

    def __call__(self, split: str, number: int, table: pa.Table) -> None:
        for index, sizes in enumerate(table["sizes"].to_pylist() if split == self.split else ()):
            self.row += 1
            for piece in range(len(sizes or ())):
                for group in example_at(table, index, piece).groups:
                    self.file.write(json.dumps({"row": self.row} | _dumped_group(group)) + "\n")


def _dumped_group(group: Group) -> dict[str, Any]:
    """An image has the processor's own ids. Its `start` counts on from the prompt."""
    completions = [
        {"ids": vocabulary_ids(each.ids), "trained": [int(weight > 0) for weight in each.weights]}
        for each in group.completions
    ]
    images = [
        {
            "start": start,
            "tokens": len(token.ids),
            "size": token.image.size,
            "file": token.image.source if isinstance(token.image.source, str) else None,
        }
        for start, token in images_in(group.prompt + [i for c in group.completions for i in c.ids])
    ]
    line = {"prompt": vocabulary_ids(group.prompt), "completions": completions}
    return line | {"images": images} if images else line


@contextmanager
def _dumped(path: Path | None, scan: DataScan) -> Iterator[TableSink]:
    if path is None:
        yield lambda split, number, table: None
        return
    parts = (part for split in scan.sources.values() for each in split for part in each.parts)
    if any(path.resolve() == Path(getattr(part, "path", "")).resolve() for part in parts):
        raise UserError(f"`dump` would overwrite the data in {path}. Choose another file.")
    if (
        path.is_file()
        and (start := Location(str(path)).read(0, 64))
        and not _DUMP_START.match(start)
    ):
        raise UserError(f"{path} exists, and is not an earlier dump. Choose another file.")
    try:
        with path.open("w") as file:
            yield _Dump(file, scan.main_split)
    except OSError as error:
        raise UserError(f"Cannot write the dump {path}: {error.strerror}.") from None
