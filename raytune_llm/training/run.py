"""A run as its driver sees it: check the folder, plan the steps, and report at the end."""

import logging
import textwrap
from dataclasses import replace

import pyarrow as pa

from raytune_llm.data.cache import Encode
from raytune_llm.data.display import BRACKETS, show_example
from raytune_llm.data.survey import Keep, Survey
from raytune_llm.data.tables import ROWS_PER_TABLE, encode_here
from raytune_llm.errors import UserError
from raytune_llm.training.job import Job
from raytune_llm.training.online.rehearsal import rehearse
from raytune_llm.training.plan import Plan, log_counts, make_plan
from raytune_llm.training.resuming import WAYS_OUT, find_resumption, fingerprints
from raytune_llm.training.run_folder import RunFolder, digests

log = logging.getLogger(__name__)


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = RunFolder(job.folder)
        self._resumption = find_resumption(job, self.folder)

    def plan(self, encode: Encode, keep: Keep, workers: int) -> Plan:
        """Encodes the data, and hands it to `keep`: all but training rows that are to stream."""
        if self.job.config.data.streaming:
            survey = self._survey_first_rows(keep)
        else:
            survey = self._survey(encode, keep)
        place, example = next(iter(survey.samples.items()))
        text = show_example(example, self.job.template, BRACKETS, most=160)
        log.info("%s, with trained tokens in [[ ]]:\n%s", place, textwrap.indent(text, "  "))
        # A step keeps its size, whatever the number of workers is now.
        plan = make_plan(survey, workers, (self._resumption.run or {}).get("global_batch_size"))
        rehearse(self.job, plan)
        return self._resumed(replace(plan, fingerprints=fingerprints(self.job)))

    def after_restart(self, plan: Plan) -> Plan:
        """Until a worker has started on the folder, its checkpoints may be an earlier run's."""
        is_started = (self.folder.stored_run() or {}).get("launch_id") == plan.launch_id
        if is_started and (last := self.folder.last_checkpoint()):
            return replace(plan, checkpoint=last.location, steps_done=last.step)
        return plan

    @property
    def way_back(self) -> str:
        """The folder may have been named after the time, and overwriting would start anew."""
        words = f"To resume, give the same command with --output_dir {self.folder.location}"
        if self.job.config.run.overwrite_output_dir:
            words += ", and without `overwrite_output_dir`"
        return f"{words}."

    def finish(self) -> dict[str, float]:
        from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

        return write_reports(self.job, self.folder)

    def _resumed(self, plan: Plan) -> Plan:
        run, saved, is_in_place = self._resumption
        if run and run["data_digests"] != digests(plan.counts):
            where = saved.location if saved else self.folder.location
            way_out = WAYS_OUT if is_in_place else "Set `resume_only_model` to take its weights."
            raise UserError(f"The data has changed since the run in {where}. {way_out}")
        if run and is_in_place:
            plan = replace(plan, run_id=run["run_id"], first_step=run["first_step"])
        if not saved:
            return plan
        if not run:
            log.info("Starting from the weights of %s.", saved.location)
            return replace(plan, checkpoint=saved.location)
        if saved.step > plan.total_steps:
            raise UserError(f"{saved.location} is past the run's last step, {plan.total_steps}.")
        log.info("Resuming from %s.", saved.location)
        first = plan.first_step if is_in_place else saved.step
        return replace(plan, checkpoint=saved.location, steps_done=saved.step, first_step=first)

    def _survey(self, encode: Encode, keep: Keep) -> Survey:
        survey = Survey(self.job.config, self.job.sources).take(self.job.encoder, encode, keep)
        log_counts(survey.counts)
        if mix := survey.describe_mix():
            log.info("%s", mix)
        if shared := survey.count_shared():
            log.warning("%d of the evaluated rows are also trained on.", shared)
        return survey

    def _survey_first_rows(self, keep: Keep) -> Survey:
        """Enough to find a wrong file or column before weights load, and to fill `val_size`."""
        config = self.job.config
        most = ROWS_PER_TABLE + 4 * int(config.evaluation.val_size)
        first = [replace(s, limit=min(s.limit or most, most)) for s in self.job.sources["train"]]

        def keep_eval(split: str, number: int, table: pa.Table) -> None:
            if split != "train":
                keep(split, number, table)

        survey = Survey(config, self.job.sources | {"train": first})
        survey.take(self.job.encoder, encode_here, keep_eval)
        titles = {"train": "train, the first rows", "eval": "eval"}
        log_counts({titles[split]: counts for split, counts in survey.counts.items()})
        return survey
