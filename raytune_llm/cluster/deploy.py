"""The deployments that live as long as a job."""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray import serve

from raytune_llm.cluster.janitor import delete, removed_if_killed
from raytune_llm.cluster.placement import Placement, replica_bundles
from raytune_llm.cluster.reserve import reserved, wait_until_free
from raytune_llm.errors import UserError
from raytune_llm.imports import never_collected
from raytune_llm.nodes import is_embedded, on_node, this_node
from raytune_llm.serving import deployments
from raytune_llm.serving.deployments import Recipe, bind
from raytune_llm.serving.weights import WeightStore
from raytune_llm.training.job import Job

if TYPE_CHECKING:  # the driver has no use for the models' libraries, which are slow to import
    from raytune_llm.models.hardware import Hardware

_REPLICAS: dict[str, Any] = {
    "policy": deployments.Policy,
    "reward": deployments.Reward,
    "reference": deployments.Reference,
    "teacher": deployments.Teacher,
    "functions": deployments.Functions,
}


class Deployments(NamedTuple):
    address: tuple[str, Any]  # each role is an application named `<prefix>-<role>`; the store
    wait_until_running: Callable[[], None]


@contextmanager
def deployed(
    job: Job, placement: Placement, before_loading: Callable[[], object] = bool
) -> Iterator[Deployments]:
    """The replicas have their room by then, and are still starting."""
    prefix = f"{job.config.stage}-{uuid.uuid4().hex[:8]}"
    timeout, held = job.config.cluster.resource_timeout, replica_bundles(placement.roles)
    wait_until_free(placement.bundles, timeout)  # the autoscaler should see all of it at once
    with ExitStack() as stack:
        store = WeightStore.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]
        stack.callback(ray.kill, store)
        applications = {}
        for role, resources in placement.roles.items():
            load, dtype = partial(_load, role, job, before_loading), job.config.model.torch_dtype
            recipe = Recipe(load, dtype, resources, overlaps=job.config.overlaps)
            applications[f"{prefix}-{role}"] = bind(
                role, _REPLICAS[role], recipe, *[store] * (role == "policy")
            )
        names = list(applications)
        # The replicas choose first. Then the workers' room is held, or Serve would spread into it.
        with ExitStack() as for_workers:
            with reserved(held, timeout):
                for_workers.enter_context(reserved(placement.worker_bundles, timeout))
            # The job needs no HTTP. On a shared cluster, though, the first to start Serve decides.
            serve.start(proxy_location="Disabled" if is_embedded() else None)
            stack.enter_context(_started(applications))
            if held:
                _wait(names, timeout, _has_room)
        yield Deployments((prefix, store), partial(_wait, names, timeout, _is_running))


@contextmanager
def running(
    applications: dict[str, serve.Application], timeout: float, route: str
) -> Iterator[None]:
    with _started(applications, route):
        _wait(list(applications), timeout, _is_running)
        yield


@contextmanager
def _started(
    applications: dict[str, serve.Application], route: str | None = None
) -> Iterator[None]:
    targets = [serve.RunTarget(app, name, route) for name, app in applications.items()]
    # Serve's applications outlive the job that made them, unless the cluster ends with it.
    with nullcontext() if is_embedded() else removed_if_killed(list(applications)):
        try:
            serve.run_many(targets, wait_for_applications_running=False)
            yield
        finally:
            delete(list(applications))


def _load(role: str, job: Job, before_loading: Callable[[], object], hardware: "Hardware") -> Any:
    with never_collected():
        from raytune_llm.training.services import LOADERS

    before_loading()
    return LOADERS[role](job, hardware)


def _is_running(application: dict[str, Any]) -> bool:
    return application["status"] == "RUNNING"


def _has_room(application: dict[str, Any]) -> bool:
    return all(
        sum(bool(replica["node_id"]) for replica in each["replicas"]) >= each["target_num_replicas"]
        for each in application["deployments"].values()
    )


def _wait(names: list[str], timeout: float, is_enough: Callable[[dict[str, Any]], bool]) -> None:
    """Serve itself would wait for ever for room that has gone since it was reserved."""
    deadline = time.monotonic() + timeout
    while True:
        every = serve.context._get_global_client().get_serve_details()["applications"]
        found = [every[name] for name in names if name in every]
        # Serve passes on a replica's failure only as the text of its traceback.
        causes = "\n".join(each["message"] for app in found for each in app["deployments"].values())
        if any(app["status"] == "DEPLOY_FAILED" for app in found):
            mistake = re.search(rf"{UserError.__module__}\.{UserError.__name__}: (.+)", causes)
            raise UserError(mistake[1]) if mistake else RuntimeError(f"Serve failed.\n{causes}")
        if all(map(is_enough, found)):
            return
        if "to be scheduled" in causes and time.monotonic() > deadline:
            raise UserError(f"After {timeout:g} s a replica still has no room.\n{causes.strip()}")
        time.sleep(0.5)
