"""A run as its driver sees it: check the folder, plan the steps, and report at the end."""

import logging
from dataclasses import asdict, replace

from raytune_llm.data.counts import RowCounts
from raytune_llm.errors import UserError
from raytune_llm.training.job import Job, Plan, make_plan
from raytune_llm.training.run_folder import WAYS_OUT, RunFolder

log = logging.getLogger(__name__)


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = RunFolder(job.folder)
        self._earlier = self.folder.check(job)

    def plan(self, counts: dict[str, RowCounts], workers: int) -> Plan:
        config = self.job.config
        if self._earlier is None:
            return make_plan(config, counts, workers)

        if self._earlier["data"] != {split: asdict(count) for split, count in counts.items()}:
            raise UserError(f"The data has changed since the run in {self.folder.path}. {WAYS_OUT}")
        # A step keeps its size, whatever the number of workers is now.
        batch = replace(config.batch, global_batch_size=self._earlier["global_batch_size"])
        plan = make_plan(replace(config, batch=batch), counts, workers)
        step = self.folder.last_step()
        log.info("Resuming from %s.", self.folder.checkpoint(step))
        return replace(plan, steps_done=step)

    def finish(self) -> dict[str, float]:
        from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

        return write_reports(self.job, self.folder)
