"""Starting Serve applications, waiting for them, and deleting them."""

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

from raytune_llm.errors import UserError
from raytune_llm.nodes import ON_HEAD
from raytune_llm.ray_compat import is_embedded
from raytune_llm.serving.deployments import GRACEFUL_SHUTDOWN_SECONDS

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = GRACEFUL_SHUTDOWN_SECONDS + 30  # by then Serve has killed any replica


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
    with nullcontext() if is_embedded() else removed_if_killed(list(applications)):
        try:
            serve.run_many(targets, wait_for_applications_running=False)
            yield
        finally:
            delete(list(applications))


def is_running(application: ApplicationDetails) -> bool:
    return application.status == "RUNNING"


def has_room(application: ApplicationDetails) -> bool:
    return all(
        sum(bool(replica.node_id) for replica in each.replicas) >= each.target_num_replicas
        for each in application.deployments.values()
    )


def wait_until(
    is_enough: Callable[[ApplicationDetails], bool], names: list[str], timeout: float
) -> None:
    """Serve itself would wait for ever for room that has gone since it was reserved."""
    deadline = time.monotonic() + timeout
    while True:
        found = _look_up(names)
        # Serve passes on a replica's failure only as the text of its traceback.
        causes = "\n".join(each.message for app in found for each in app.deployments.values())
        if any(app.status == "DEPLOY_FAILED" for app in found):
            mistake = re.search(rf"{UserError.__module__}\.{UserError.__name__}: (.+)", causes)
            raise UserError(mistake[1]) if mistake else RuntimeError(f"Serve failed.\n{causes}")
        if all(map(is_enough, found)):
            return
        if "to be scheduled" in causes and time.monotonic() > deadline:
            raise UserError(f"After {timeout:g} s a replica still has no room.\n{causes.strip()}")
        time.sleep(0.5)


def delete(names: list[str]) -> None:
    """It runs as a job ends, so a Serve that fails must not hold up or hide the job's outcome."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        for name in names:
            serve.delete(name, _blocking=False)
        while _look_up(names):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.2)
    except TimeoutError:
        log.warning("Serve has not removed %s in time. `serve shutdown` does.", ", ".join(names))
    except (RayError, RayServeException):  # Serve has ended, and its applications with it
        pass


def _look_up(names: list[str]) -> list[ApplicationDetails]:
    """`serve.status` would wait for ever for a controller that does not answer."""
    asked = serve.context._get_global_client()._controller.get_serve_instance_details.remote()
    every = ray.get(asked, timeout=_PATIENCE_SECONDS)["applications"]
    return [ApplicationDetails(**every[name]) for name in names if name in every]


@ray.remote(max_restarts=-1, max_task_retries=-1, **ON_HEAD)
class _Canary:
    def live(self) -> None:
        threading.Event().wait()


@ray.remote(lifetime="detached", **ON_HEAD)
class _Janitor:
    def __init__(self, canary: Any, applications: list[str]) -> None:
        """A constructor runs even if its caller has died by then."""
        own = ray.get_runtime_context().current_actor
        threading.Thread(target=self._clear_up, args=(own, canary, applications)).start()

    def _clear_up(self, own: Any, canary: Any, applications: list[str]) -> None:
        try:
            with suppress(ray.exceptions.RayError):
                ray.get(canary.live.remote())

            delete(applications)
        finally:
            ray.kill(own)


@contextmanager
def removed_if_killed(applications: list[str]) -> Iterator[None]:
    canary = _Canary.remote()  # type: ignore[attr-defined]
    janitor = _Janitor.remote(canary, applications)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        ray.kill(janitor)
        ray.kill(canary)
