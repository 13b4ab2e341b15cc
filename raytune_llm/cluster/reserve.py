"""Waiting for resources, for a limited time. A waiting placement group wakes the autoscaler."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raytune_llm.cluster.bundles import amounts, total
from raytune_llm.errors import UserError, first_line
from raytune_llm.nodes import Resources

log = logging.getLogger(__name__)

_QUIET_SECONDS, _SECONDS_BETWEEN_NOTES = 3, 20


class NoRoom(UserError):
    pass


@contextmanager
def reserved(bundles: Sequence[Resources], timeout: float) -> Iterator[None]:
    if not bundles:
        yield
        return
    group = _ask_for(bundles)
    try:
        _wait(group, total(bundles), timeout)
        yield
    finally:
        remove_placement_group(group)


def wait_until_free(bundles: Sequence[Resources], timeout: float) -> None:
    with reserved(bundles, timeout):
        pass


class Spares:
    """Standing requests for more workers, each granted by itself."""

    def __init__(self, bundles: Sequence[Resources], count: int) -> None:
        self._groups = [_ask_for(bundles) for _ in range(count)]

    def granted(self) -> int:
        states = (ray.util.placement_group_table(group)["state"] for group in self._groups)
        return sum(state == "CREATED" for state in states)

    def wait(self, seconds: float) -> None:
        """Until all are granted, or for that long."""
        deadline = time.monotonic() + seconds
        while self.granted() < len(self._groups) and time.monotonic() < deadline:
            time.sleep(0.1)

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def _ask_for(bundles: Sequence[Resources]) -> PlacementGroup:
    return placement_group([dict(bundle) for bundle in bundles])


def _wait(group: PlacementGroup, needed: Resources, timeout: float) -> None:
    started, due = time.monotonic(), float(_QUIET_SECONDS)
    while not group.wait(1):  # briefly, since Ctrl-C does not end it
        waited = time.monotonic() - started
        if waited >= timeout:
            raise NoRoom(
                f"The job needs {amounts(needed)}, and after {timeout:g} s the cluster has "
                f"{_state(needed)}. Stop what holds the rest, add nodes, or raise "
                "`resource_timeout`."
            )
        if waited >= due:
            due += _SECONDS_BETWEEN_NOTES
            log.info(
                "Waiting for %s (%.0f of %g s). The cluster has %s.",
                *(amounts(needed), waited, timeout, _state(needed)),
            )


def _state(needed: Resources) -> str:
    available = ray.available_resources()
    notes = [amounts({name: available.get(name, 0) for name in needed}) + " free"]
    with suppress(ray.exceptions.RayError):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        if coming := len(status.pending_nodes) + sum(r.count for r in status.pending_launches):
            notes.append(f"{coming} node(s) starting")
        for launch in status.failed_launches[-1:]:
            cause = first_line(Exception(launch.details))
            notes.append(f"failed to start a {launch.ray_node_type_name} node ({cause})")
    return ", and ".join(notes)
