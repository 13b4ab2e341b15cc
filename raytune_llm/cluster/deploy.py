"""The deployments that live as long as a job."""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray import serve

from raytune_llm.cluster.connect import is_embedded
from raytune_llm.config.settings import Deployment
from raytune_llm.errors import UserError
from raytune_llm.serving.clients import RemoteReference, RemoteSampler, RemoteScorer
from raytune_llm.serving.deployments import Policy, Recipe, Reference, Reward, bind
from raytune_llm.serving.weights import WeightStore
from raytune_llm.training.job import Job
from raytune_llm.training.services import LOADERS, Services

_REPLICAS = {"policy": Policy, "reward": Reward, "reference": Reference}


@contextmanager
def deployed(job: Job, roles: dict[str, Deployment]) -> Iterator[tuple[str, Any]]:
    """Each role is an application named `<prefix>-<role>`. Gives the prefix and the store."""
    prefix = f"{job.config.stage}-{uuid.uuid4().hex[:8]}"
    store = WeightStore.remote()  # type: ignore[attr-defined]

    applications = {}
    for role, resources in roles.items():
        recipe = Recipe(partial(LOADERS[role], job), job.config.model.torch_dtype, resources)
        applications[f"{prefix}-{role}"] = bind(
            role, _REPLICAS[role], recipe, *[store] * (role == "policy")
        )
    # The job needs no HTTP. On a shared cluster, though, the first to start Serve decides for all.
    serve.start(proxy_location="Disabled" if is_embedded() else None)
    try:
        with running(applications):
            yield prefix, store
    finally:
        ray.kill(store)


@contextmanager
def running(applications: dict[str, serve.Application], route: str | None = None) -> Iterator[None]:
    try:
        _run(applications, route)
        yield
    finally:
        for name in applications:
            serve.delete(name, _blocking=False)
        for name in applications:
            serve.delete(name)


def connect_services(roles: Iterable[str], prefix: str, store: Any) -> Services:
    clients: dict[str, Any] = {
        "policy": partial(RemoteSampler, store=store),
        "reward": RemoteScorer,
        "reference": RemoteReference,
    }
    return Services(**{role: clients[role](f"{prefix}-{role}") for role in roles})


def _run(applications: dict[str, serve.Application], route: str | None) -> None:
    try:
        serve.run_many([serve.RunTarget(app, name, route) for name, app in applications.items()])
    except RuntimeError as error:
        # Serve passes on a replica's failure only as the text of its traceback.
        statuses = [
            app for name, app in serve.status().applications.items() if name in applications
        ]
        causes = "\n".join(found.message for app in statuses for found in app.deployments.values())
        if mistake := re.search(rf"{UserError.__module__}\.{UserError.__name__}: (.+)", causes):
            raise UserError(mistake[1]) from None
        error.add_note(causes)
        raise
