"""Removing a job's Serve applications if its driver is killed.

An actor dies with the process that made it. A second one, which does not, waits for that.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from raytune_llm.nodes import ON_HEAD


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
            from raytune_llm.cluster.applications import delete  # slow, and seldom needed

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
