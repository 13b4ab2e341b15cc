"""Runs submissions as Ray jobs. The cluster keeps their state, so they outlive a page."""

import json
import logging
import os
import shlex
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray.job_submission import JobSubmissionClient

from raytune_llm.cluster.connect import connected
from raytune_llm.config.commands import UiSettings
from raytune_llm.errors import UserError, first_line, redact
from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.models.origin import MARKS_OF_A_MODEL, RUN_FILE
from raytune_llm.process import environment
from raytune_llm.ray_compat import dashboard_url
from raytune_llm.search.state import SWEEP_FILE
from raytune_llm.storage.location import Location
from raytune_llm.ui.submission import ENTRYPOINT, Submission

log = logging.getLogger(__name__)

# The first of these that a folder has is the one that a job writes when it takes the folder.
RUN_MARKERS = (SWEEP_FILE, RUN_FILE, EVAL_REPORT)
_METADATA, _FOUND_STAMP = "raytune_llm_launch", "raytune_llm_found_stamp"
_CLOCK_SKEW_NS = 5 * 10**9  # between the cluster and the folder's disk or store
_STOP_GRACE_SECONDS = 600  # Ray's default of 3 would kill a run before it saves a checkpoint
_FAILURES = (OSError, RuntimeError, ValueError, ray.exceptions.RayError)


def folder_stamp(folder: Location) -> int:
    """When a run or an export last took the folder, in ns by the folder's clock. 0 if none has."""
    files = folder.files(recursive=False)
    return next((files[n].changed_ns for n in (*RUN_MARKERS, *MARKS_OF_A_MODEL) if n in files), 0)


class RayJob(NamedTuple):
    id: str
    submission: Submission
    status: str  # pending, running, stopping, stopped, succeeded or failed
    found_stamp: int = 0  # its folder's, when it was submitted
    ended_ns: int | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("pending", "running", "stopping")

    def owns(self, stamp: int) -> bool:
        """Whether a folder with this stamp holds neither an earlier run nor a later one."""
        is_later = self.ended_ns is not None and stamp > self.ended_ns + _CLOCK_SKEW_NS
        return not stamp or (stamp != self.found_stamp and not is_later)


class JobClient:
    """Wraps Ray's JobSubmissionClient. Without one (a demo), there are no jobs."""

    def __init__(self, client: Any = None, python: str = "python") -> None:
        self._client, self._python = client, python
        self._with_secrets: dict[str, Submission] = {}  # by job id; the metadata has none
        self._stopping: set[str] = set()

    def submit(self, submission: Submission) -> str:
        for job in self._active():
            if job.submission.folder == submission.folder:
                raise UserError(f"The job {job.id} is still using {submission.folder}.")
        stamp = folder_stamp(Location(submission.folder))
        id = f"{submission.command}-{uuid.uuid4().hex[:8]}"
        variables = {
            "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_GRACE_SECONDS)
        } | submission.environment()
        with _ray_errors_reported():
            self._client.submit_job(
                entrypoint=shlex.join(["exec", self._python, *ENTRYPOINT]),
                submission_id=id,
                runtime_env={"env_vars": variables},
                metadata={_METADATA: json.dumps(vars(submission.public)), _FOUND_STAMP: str(stamp)},
            )
        self._with_secrets[id] = submission
        return id

    def listed(self) -> list[RayJob]:
        """The jobs that a UI has submitted, from oldest to newest."""
        with _ray_errors_reported():
            listed = self._client.list_jobs() if self._client else []
        ours = (each for each in listed if _METADATA in (each.metadata or {}))
        return [self._job(each) for each in sorted(ours, key=lambda each: each.start_time or 0)]

    def output(self, id: str) -> str:
        with _ray_errors_reported():
            printed = self._client.get_job_logs(id) or self._client.get_job_info(id).message
        return redact(printed or "")

    def stop(self, id: str) -> None:
        """Returns at once. The job is `stopping` until it has ended."""

        def insist() -> None:
            with suppress(UserError):  # the page reports a cluster that is gone
                self._stop_until_ended(lambda job: job.id == id)
            self._stopping.discard(id)

        self._request_stop(id)
        self._stopping.add(id)
        threading.Thread(target=insist, daemon=True).start()

    def stop_all(self) -> None:
        for job in self._active():
            log.info("Stopping %s, which may save a checkpoint first.", job.id)
        self._stop_until_ended(lambda job: True)

    def _stop_until_ended(self, is_chosen: Callable[[RayJob], bool]) -> None:
        deadline = time.monotonic() + _STOP_GRACE_SECONDS
        while (active := list(filter(is_chosen, self._active()))) and time.monotonic() < deadline:
            for job in active:  # repeatedly: a job that is still starting misses the request
                self._request_stop(job.id)
            time.sleep(1)

    def _request_stop(self, id: str) -> None:
        with _ray_errors_reported():
            self._client.stop_job(id)

    def _active(self) -> list[RayJob]:
        return [job for job in self.listed() if job.is_active]

    def _job(self, details: Any) -> RayJob:
        id, metadata = details.submission_id, details.metadata
        is_stopping = id in self._stopping and not details.status.is_terminal()
        return RayJob(
            id,
            self._with_secrets.get(id) or Submission(**json.loads(metadata[_METADATA])),
            "stopping" if is_stopping else details.status.value.lower(),
            int(metadata.get(_FOUND_STAMP, 0)),
            details.end_time * 10**6 if details.end_time else None,
        )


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
