"""The deployments that live as long as a job."""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from raytune_llm.cluster.janitor import delete, removed_if_killed
from raytune_llm.config.settings import Deployment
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


@contextmanager
def deployed(job: Job, roles: dict[str, Deployment]) -> Iterator[tuple[str, Any]]:
    """Each role is an application named `<prefix>-<role>`. Gives the prefix and the store."""
    prefix = f"{job.config.stage}-{uuid.uuid4().hex[:8]}"
    store = WeightStore.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]

    applications = {}
    for role, resources in roles.items():
        load, dtype = partial(_load, role, job), job.config.model.torch_dtype
        recipe = Recipe(load, dtype, resources, overlaps=job.config.overlaps)
        applications[f"{prefix}-{role}"] = bind(
            role, _REPLICAS[role], recipe, *[store] * (role == "policy")
        )
    # The job needs no HTTP. On a shared cluster, though, the first to start Serve decides for all.
    serve.start(proxy_location="Disabled" if is_embedded() else None)
    try:
        with running(applications, job.config.cluster.resource_timeout):
            yield prefix, store
    finally:
        ray.kill(store)


@contextmanager
def running(
    applications: dict[str, serve.Application], timeout: float, route: str | None = None
) -> Iterator[None]:
    # Serve's applications outlive the job that made them, unless the cluster ends with it.
    with nullcontext() if is_embedded() else removed_if_killed(list(applications)):
        try:
            _run(applications, route, timeout)
            yield
        finally:
            delete(list(applications))


def _load(role: str, job: Job, hardware: "Hardware") -> Any:
    with never_collected():
        from raytune_llm.training.services import LOADERS

    return LOADERS[role](job, hardware)


def _run(applications: dict[str, serve.Application], route: str | None, timeout: float) -> None:
    """Serve itself would wait for ever for room that has gone since it was reserved."""
    targets = [serve.RunTarget(app, name, route) for name, app in applications.items()]
    serve.run_many(targets, wait_for_applications_running=False)
    deadline = time.monotonic() + timeout
    while True:
        found = [app for name, app in serve.status().applications.items() if name in applications]
        if all(app.status == "RUNNING" for app in found):
            return
        # Serve passes on a replica's failure only as the text of its traceback.
        causes = "\n".join(each.message for app in found for each in app.deployments.values())
        if any(app.status == "DEPLOY_FAILED" for app in found):
            mistake = re.search(rf"{UserError.__module__}\.{UserError.__name__}: (.+)", causes)
            raise UserError(mistake[1]) if mistake else RuntimeError(f"Serve failed.\n{causes}")
        if "to be scheduled" in causes and time.monotonic() > deadline:
            raise UserError(f"After {timeout:g} s a replica still has no room.\n{causes.strip()}")
        time.sleep(0.5)
