"""Launches as Ray jobs. The cluster keeps their state, so a page can come and go."""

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
from raytune_llm.config.ui import UiSettings
from raytune_llm.environment import environment
from raytune_llm.errors import UserError, first_line
from raytune_llm.redaction import redact
from raytune_llm.ui.launch import ENTRY, Launch

log = logging.getLogger(__name__)

_METADATA = "raytune_llm_launch"
_SECONDS_TO_SAVE = 600  # after a stop; Ray's own 3 would kill a run before its checkpoint
_FAILURES = (OSError, RuntimeError, ValueError, ray.exceptions.RayError)


class Job(NamedTuple):
    id: str
    launch: Launch
    status: str  # pending, running, stopped, succeeded or failed

    @property
    def is_active(self) -> bool:
        return self.status in ("pending", "running")


class Jobs:
    """Without a client there are none, and none can start."""

    def __init__(self, client: Any = None, python: str = "python") -> None:
        self._client, self._python = client, python
        self._whole: dict[str, Launch] = {}  # with their secrets, which the metadata lacks

    def submit(self, launch: Launch) -> str:
        if (job := self.by_folder().get(launch.folder)) and job.is_active:
            raise UserError(f"The job {job.id} is still using {launch.folder}.")
        id = f"{launch.command}-{uuid.uuid4().hex[:8]}"
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_SECONDS_TO_SAVE)} | launch.environment()
        with _reaching_ray():
            self._client.submit_job(
                entrypoint=shlex.join(["exec", self._python, *ENTRY]),
                submission_id=id,
                runtime_env={"env_vars": variables},
                metadata={_METADATA: json.dumps(vars(launch.public))},
            )
        self._whole[id] = launch
        return id

    def by_folder(self) -> dict[str, Job]:
        """The last job of each folder, the oldest first."""
        with _reaching_ray():
            listed = self._client.list_jobs() if self._client else []
        found: dict[str, Job] = {}
        for each in sorted(listed, key=lambda each: each.start_time or 0):
            if stored := (each.metadata or {}).get(_METADATA):
                launch = self._whole.get(each.submission_id) or Launch(**json.loads(stored))
                found.pop(launch.folder, None)
                found[launch.folder] = Job(each.submission_id, launch, each.status.value.lower())
        return found

    def output(self, id: str) -> str:
        with _reaching_ray():
            printed = self._client.get_job_logs(id) or self._client.get_job_info(id).message
        return redact(printed or "")

    def stop(self, id: str) -> None:
        with _reaching_ray():
            self._client.stop_job(id)

    def stop_all(self) -> None:
        for job in self._active():
            log.info("Stopping %s, which may save a checkpoint first.", job.id)
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while (active := self._active()) and time.monotonic() < deadline:
            for job in active:  # again and again, since a job that is still starting misses it
                self.stop(job.id)
            time.sleep(1)

    def _active(self) -> list[Job]:
        return [job for job in self.by_folder().values() if job.is_active]


@contextmanager
def cluster_jobs(settings: UiSettings) -> Iterator[Jobs]:
    """A cluster of the UI's own ends with it."""
    names = "RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"
    if address := next(filter(None, [settings.address, *map(os.environ.get, names)]), None):
        yield Jobs(_client(address))
    elif settings.demo_mode:
        yield Jobs()
    else:
        with ExitStack() as stack:
            stack.enter_context(connected(dashboard=True))
            dashboard = ray._private.worker._global_node.webui_url
            jobs = Jobs(_client(f"http://{dashboard}"), sys.executable)
            stack.enter_context(suppress(UserError))  # the cluster may be gone already
            stack.callback(jobs.stop_all)
            yield jobs


def _client(address: str) -> Any:
    with _reaching_ray(), environment({"RAY_API_SERVER_ADDRESS": address}):
        return JobSubmissionClient(address)  # those variables would win over its argument


@contextmanager
def _reaching_ray() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise UserError(f"The Ray cluster did not take that: {first_line(error)}") from None
