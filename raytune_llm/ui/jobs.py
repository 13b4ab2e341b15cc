"""Runs submissions as Ray jobs. The cluster keeps their state, so they outlive a page."""

import json
import logging
import os
import shlex
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray.job_submission import JobSubmissionClient

from raytune_llm.cluster.connect import connected
from raytune_llm.config.commands import UiSettings
from raytune_llm.errors import UserError, first_line, redact
from raytune_llm.process import environment
from raytune_llm.ray_compat import dashboard_url
from raytune_llm.ui.submission import ENTRYPOINT, Submission

log = logging.getLogger(__name__)

_METADATA = "raytune_llm_launch"
_STOP_GRACE_SECONDS = 600  # Ray's default of 3 would kill a run before it saves a checkpoint
_FAILURES = (OSError, RuntimeError, ValueError, ray.exceptions.RayError)


class RayJob(NamedTuple):
    id: str
    submission: Submission
    status: str  # pending, running, stopped, succeeded or failed

    @property
    def is_active(self) -> bool:
        return self.status in ("pending", "running")


class JobClient:
    """Wraps Ray's JobSubmissionClient. Without one (a demo), there are no jobs."""

    def __init__(self, client: Any = None, python: str = "python") -> None:
        self._client, self._python = client, python
        self._with_secrets: dict[str, Submission] = {}  # by job id; the metadata has none

    def submit(self, submission: Submission) -> str:
        if (job := self.by_folder().get(submission.folder)) and job.is_active:
            raise UserError(f"The job {job.id} is still using {submission.folder}.")
        id = f"{submission.command}-{uuid.uuid4().hex[:8]}"
        variables = {
            "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_GRACE_SECONDS)
        } | submission.environment()
        with _ray_errors_reported():
            self._client.submit_job(
                entrypoint=shlex.join(["exec", self._python, *ENTRYPOINT]),
                submission_id=id,
                runtime_env={"env_vars": variables},
                metadata={_METADATA: json.dumps(vars(submission.public))},
            )
        self._with_secrets[id] = submission
        return id

    def by_folder(self) -> dict[str, RayJob]:
        """The latest job of each output folder, ordered from oldest to newest."""
        with _ray_errors_reported():
            listed = self._client.list_jobs() if self._client else []
        found: dict[str, RayJob] = {}
        for each in sorted(listed, key=lambda each: each.start_time or 0):
            if stored := (each.metadata or {}).get(_METADATA):
                submission = self._with_secrets.get(each.submission_id) or Submission(
                    **json.loads(stored)
                )
                found.pop(submission.folder, None)
                found[submission.folder] = RayJob(
                    each.submission_id, submission, each.status.value.lower()
                )
        return found

    def output(self, id: str) -> str:
        with _ray_errors_reported():
            printed = self._client.get_job_logs(id) or self._client.get_job_info(id).message
        return redact(printed or "")

    def stop(self, id: str) -> None:
        with _ray_errors_reported():
            self._client.stop_job(id)

    def stop_all(self) -> None:
        for job in self._active():
            log.info("Stopping %s, which may save a checkpoint first.", job.id)
        deadline = time.monotonic() + _STOP_GRACE_SECONDS
        while (active := self._active()) and time.monotonic() < deadline:
            for job in active:  # repeatedly: a job that is still starting misses the request
                self.stop(job.id)
            time.sleep(1)

    def _active(self) -> list[RayJob]:
        return [job for job in self.by_folder().values() if job.is_active]


@contextmanager
def connect_jobs(settings: UiSettings) -> Iterator[JobClient]:
    """Connects to the configured cluster, or starts a local one that ends with the block."""
    names = "RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"
    if address := next(filter(None, [settings.address, *map(os.environ.get, names)]), None):
        yield JobClient(_client(address))
    elif settings.demo_mode:
        yield JobClient()
    else:
        with ExitStack() as stack:
            stack.enter_context(connected(dashboard=True))
            jobs = JobClient(_client(dashboard_url()), sys.executable)
            stack.enter_context(suppress(UserError))  # the cluster may be gone already
            stack.callback(jobs.stop_all)
            yield jobs


def _client(address: str) -> Any:
    with _ray_errors_reported(), environment({"RAY_API_SERVER_ADDRESS": address}):
        return JobSubmissionClient(address)  # Ray prefers that variable to this argument


@contextmanager
def _ray_errors_reported() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise UserError(f"The request to the Ray cluster failed: {first_line(error)}") from None
