"""A run as its driver sees it: check the folder, plan the steps, and report at the end."""

import logging
import textwrap
from dataclasses import replace

import pyarrow as pa

from raytune_llm.data.cache import Encode
from raytune_llm.data.scan import BRACKETS, DataScan, TableSink, show_example
from raytune_llm.data.tables import ROWS_PER_TABLE, encode_here
from raytune_llm.errors import UserError
from raytune_llm.training.callbacks import Callbacks
from raytune_llm.training.images import settle_images
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan, Workers, log_counts, make_plan
from raytune_llm.training.preflight import preflight
from raytune_llm.training.recorded_targets import with_recorded_targets
from raytune_llm.training.resuming import (
    LENGTH_KEYS,
    Stored,
    find_resumption,
    fingerprints,
    is_same_data,
    must_start_over,
    recorded_holding_out,
    with_recorded_date,
)
from raytune_llm.training.run_folder import RunFolder

log = logging.getLogger(__name__)


class Run:
    def __init__(self, job: Job, like: Stored | None = None) -> None:
        """`like` is a sweep's record: its trials share one template date and one held-out split."""
        self.callbacks = Callbacks(job.config)
        self.folder = RunFolder(job.folder)
        self._resumption = find_resumption(job, self.folder)
        recorded = self._resumption.run or like
        job = with_recorded_targets(job, self._resumption.checkpoint)
        self.job = with_recorded_date(job, recorded)
        self._held_out_by = recorded_holding_out(recorded)

    def plan(self, encode: Encode, keep: TableSink, workers: Workers) -> Plan:
        """Encode the data and plan the steps. `keep` gets all rows but those that will stream.

        From before `workers` is called, `job` says whether its models keep their vision towers.
        """
        if self.job.config.data.streaming:
            scan = self._scan_first_rows(keep)
        else:
            scan = self._scan(encode, keep)
        self.job = settle_images(self.job, scan.counts)
        place, example = next(iter(scan.samples.items()))
        text = show_example(example, self.job.template, BRACKETS, most=160)
        is_prompt = self.job.config.row_kind == "prompt"
        legend = "as a prompt" if is_prompt else "with trained tokens in [[ ]]"
        log.info("%s, %s:\n%s", place, legend, textwrap.indent(text, "  "))
        plan = self._resumed(self._plan_steps(scan, workers))
        preflight(self.job, plan)
        template = self.job.template
        date = template.now if template.printed_dates else None
        return replace(plan, fingerprints=fingerprints(self.job), template_date=date)

    def after_restart(self, plan: Plan) -> Plan:
        """The plan for new workers after a fault: to resume from this run's last checkpoint."""
        # Until a worker has started on the folder, its checkpoints may be an earlier run's.
        is_started = (self.folder.stored_run() or {}).get("launch_id") == plan.launch_id
        if is_started and (last := self.folder.last_checkpoint()):
            return replace(plan, checkpoint=last.location, steps_done=last.step)
        return plan

    @property
    def resume_hint(self) -> str:
        """How to resume. It names the folder, since the default one has a timestamp in its name."""
        return f"To resume, give the same command with --output_dir {self.folder.location}."

    def finish(self) -> dict[str, float]:
        """Write the reports, and return the final metrics."""
        from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

        return write_reports(self.job, self.folder)

    def _plan_steps(self, scan: DataScan, workers: Workers) -> Plan:
        """With other data this is another run, which `overwrite_output_dir` lets start over."""
        run, checkpoint, is_in_place = self._resumption
        # A resumed run keeps its batch size, whatever the number of workers is now.
        plan = make_plan(scan, workers, run["global_batch_size"] if run else None)
        if not run:
            return plan
        settings, origin = self.job.config.run, f"the run in {(checkpoint or self.folder).location}"
        needs_same_run = settings.resume_from_checkpoint and not settings.resume_only_model
        if needs_same_run and (settings.overwrite_output_dir or not is_in_place):
            if not is_same_data(run, self.job, plan):  # starting over would not be what was asked
                raise UserError(
                    f"The data has changed since {origin}. Set `resume_only_model` to take its "
                    "weights."
                )
        elif must_start_over(run, self.job, plan, origin):
            self._resumption = find_resumption(self.job, self.folder, starts_anew=True)
            return make_plan(replace(scan, held_out_by="tokens"), workers)
        return plan

    def _resumed(self, plan: Plan) -> Plan:
        """The plan, with the checkpoint and the step to start from."""
        run, checkpoint, is_in_place = self._resumption
        if run and self._keeps_length(run):  # format 1 may have counted its rows otherwise
            plan = replace(plan, total_steps=run["total_steps"])
        if run and is_in_place:
            plan = replace(plan, run_id=run["run_id"], first_step=run["first_step"])
        if not checkpoint:
            return plan
        if not run:
            log.info("Starting from the weights of %s.", checkpoint.location)
            return replace(plan, checkpoint=checkpoint.location)
        if checkpoint.step > plan.total_steps:
            raise UserError(
                f"{checkpoint.location} is past the run's last step, {plan.total_steps}."
            )
        log.info("Resuming from %s.", checkpoint.location)
        first = plan.first_step if is_in_place else checkpoint.step
        return replace(
            plan, checkpoint=checkpoint.location, steps_done=checkpoint.step, first_step=first
        )

    def _keeps_length(self, run: Stored) -> bool:
        return all(run["config"][key] == getattr(self.job.config.run, key) for key in LENGTH_KEYS)

    def _scan(self, encode: Encode, keep: TableSink) -> DataScan:
        scan = DataScan(self.job.config, self.job.sources, self._held_out_by)
        scan.take(self.job.encoder, encode, keep)
        log_counts(scan.counts)
        if mix := scan.describe_mix():
            log.info("%s", mix)
        if shared := scan.count_shared():
            log.warning("%d of the evaluated rows are also trained on.", shared)
        return scan

    def _scan_first_rows(self, keep: TableSink) -> DataScan:
        """Enough to find a wrong file or column before weights load, and to fill `val_size`."""
        config = self.job.config
        most = ROWS_PER_TABLE + 4 * int(config.evaluation.val_size)
        first = [replace(s, limit=min(s.limit or most, most)) for s in self.job.sources["train"]]

        def keep_eval(split: str, number: int, table: pa.Table) -> None:
            if split != "train":
                keep(split, number, table)

        scan = DataScan(config, self.job.sources | {"train": first}, self._held_out_by)
        scan.take(self.job.encoder, encode_here, keep_eval)
        titles = {"train": "train, the first rows", "eval": "eval"}
        log_counts({titles[split]: counts for split, counts in scan.counts.items()})
        return scan
