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
from raytune_llm.training.run_folder import WAYS_OUT, RunFolder, digests

log = logging.getLogger(__name__)


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = RunFolder(job.folder)
        self._earlier = self.folder.check(job)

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
        plan = make_plan(survey, workers, (self._earlier or {}).get("global_batch_size"))
        rehearse(self.job, plan)
        if self._earlier is None:
            return plan

        if self._earlier["data_digests"] != digests(survey.counts):
            raise UserError(f"The data has changed since the run in {self.folder.path}. {WAYS_OUT}")
        step = self.folder.last_step()
        log.info("Resuming from %s.", self.folder.checkpoint(step))
        return replace(plan, steps_done=step, run_id=self._earlier["run_id"])

    def finish(self) -> dict[str, float]:
        from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

        return write_reports(self.job, self.folder)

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
