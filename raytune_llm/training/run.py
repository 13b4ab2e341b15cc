"""A run as its driver sees it: claim the folder, plan the steps, and report at the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from raytune_llm.data.counts import RowCounts
from raytune_llm.training.job import Job, Plan, make_plan
from raytune_llm.training.run_folder import RunFolder


class Run:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = RunFolder(job.folder)
        self._earlier = self.folder.check(job)

    def start(self, counts: dict[str, RowCounts], workers: int) -> Plan:
        config = self.job.config
        if self._earlier:  # a step keeps its size, whatever the number of workers is now
            batch = replace(config.batch, global_batch_size=self._earlier["global_batch_size"])
            config = replace(config, batch=batch)
        plan = make_plan(config, counts, workers)
        self.folder.start(self.job, plan, counts, self._earlier)
        return plan

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.folder.abandon()
            raise

    def finish(self) -> dict[str, float]:
        from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

        return write_reports(self.job, self.folder)
