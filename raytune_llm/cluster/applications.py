"""Starting Serve applications, waiting for them, and deleting them even if the driver is killed."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationDetails

from raytune_llm import ray_compat
from raytune_llm.errors import UserError
from raytune_llm.nodes import ON_HEAD
from raytune_llm.ray_compat import is_embedded
from raytune_llm.serving.deployments import GRACEFUL_SHUTDOWN_SECONDS

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = GRACEFUL_SHUTDOWN_SECONDS + 30  # by then Serve has killed any replica


@contextmanager
def running(
    applications: dict[str, serve.Application], timeout: float, route: str
) -> Iterator[None]:
    with started(applications, route):
        wait_until(is_running, list(applications), timeout)
        yield


@contextmanager
def started(applications: dict[str, serve.Application], route: str | None = None) -> Iterator[None]:
    targets = [serve.RunTarget(app, name, route) for name, app in applications.items()]
    # Serve's applications outlive the job that made them, unless the cluster ends with it.
    with nullcontext() if is_embedded() else _deleted_if_driver_dies(list(applications)):
        try:
            serve.run_many(targets, wait_for_applications_running=False)
            yield
        finally:
            delete(list(applications))


def is_running(application: ApplicationDetails) -> bool:
    return application.status == "RUNNING"


def is_scheduled(application: ApplicationDetails) -> bool:
    """Whether each replica has been given a node. It may still be loading."""
    return all(
        sum(bool(replica.node_id) for replica in each.replicas) >= each.target_num_replicas
        for each in application.deployments.values()
    )


def wait_until(
    condition: Callable[[ApplicationDetails], bool], names: list[str], timeout: float
) -> None:
    """Raises if a replica fails to start, or is not scheduled within `timeout`.

    Serve itself would wait for ever for resources that were taken after we saw them free.
    """
    deadline = time.monotonic() + timeout
    while True:
        found = _look_up(names)
        # Serve passes on a replica's failure only as the text of its traceback.
        causes = "\n".join(each.message for app in found for each in app.deployments.values())
        if any(app.status == "DEPLOY_FAILED" for app in found):
            if match := re.search(rf"{UserError.__module__}\.{UserError.__name__}: (.+)", causes):
                raise UserError(match[1])
            raise RuntimeError(f"Serve failed.\n{causes}")
        if all(map(condition, found)):
            return
        if "to be scheduled" in causes and time.monotonic() > deadline:
            raise UserError(f"After {timeout:g} s a replica still has no room.\n{causes.strip()}")
        time.sleep(0.5)


def delete(names: list[str]) -> None:
    """This runs as a job ends, so a failing Serve must not delay or hide the job's outcome."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        for name in names:
            ray_compat.start_deleting_application(name)
        while _look_up(names):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.2)
    except TimeoutError:
        log.warning("Serve has not removed %s in time. `serve shutdown` does.", ", ".join(names))
    except (RayError, RayServeException):  # Serve has ended, and its applications with it
        pass


def _look_up(names: list[str]) -> list[ApplicationDetails]:
    every = ray_compat.serve_applications(_TIMEOUT_SECONDS)
    return [ApplicationDetails(**every[name]) for name in names if name in every]


@ray.remote(max_restarts=-1, max_task_retries=-1, **ON_HEAD)
class _DriverSentinel:
    """Ray kills it when the driver that owns it dies, and then a call to `block` fails."""

    def block(self) -> None:
        threading.Event().wait()


@ray.remote(lifetime="detached", **ON_HEAD)
class _CleanupActor:
    """Outlives the driver, and deletes the applications when the sentinel has died."""

    def __init__(self, sentinel: Any, applications: list[str]) -> None:
        """The watch starts here, because a constructor runs even if its caller has died."""
        this_actor = ray.get_runtime_context().current_actor
        threading.Thread(target=self._clean_up, args=(this_actor, sentinel, applications)).start()

    def _clean_up(self, this_actor: Any, sentinel: Any, applications: list[str]) -> None:
        try:
            with suppress(ray.exceptions.RayError):
                ray.get(sentinel.block.remote())
            # Ray pickles this class by value, so the actor imports Serve only if it gets here.
            from raytune_llm.cluster import applications as this_module

            this_module.delete(applications)
        finally:
            ray.kill(this_actor)


@contextmanager
def _deleted_if_driver_dies(applications: list[str]) -> Iterator[None]:
    sentinel = _DriverSentinel.remote()  # type: ignore[attr-defined]
    cleanup = _CleanupActor.remote(sentinel, applications)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        ray.kill(cleanup)
        ray.kill(sentinel)
