"""The deployments that live as long as an online job."""

import re
import uuid
from collections.abc import Iterator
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
from raytune_llm.training.services import Services, load_policy, load_reference, load_reward


@contextmanager
def deployed(job: Job, roles: dict[str, Deployment]) -> Iterator[tuple[str, Any]]:
    """Each role is an application named `<prefix>-<role>`. Gives the prefix and the store."""
    prefix = f"{job.config.stage}-{uuid.uuid4().hex[:8]}"
    store = WeightStore.remote()  # type: ignore[attr-defined]

    def recipe(role: str, load: Any) -> Recipe:
        return Recipe(partial(load, job), job.config.model.torch_dtype, roles[role])

    applications = {
        f"{prefix}-policy": bind(Policy, recipe("policy", load_policy), store),
        f"{prefix}-reward": bind(Reward, recipe("reward", load_reward)),
        f"{prefix}-reference": bind(Reference, recipe("reference", load_reference)),
    }
    # The job needs no HTTP. On a shared cluster, though, the first to start Serve decides for all.
    serve.start(proxy_location="Disabled" if is_embedded() else None)
    try:
        _run(applications)
        yield prefix, store
    finally:
        for name in applications:
            serve.delete(name, _blocking=False)
        for name in applications:
            serve.delete(name)
        ray.kill(store)


def connect_services(prefix: str, store: Any) -> Services:
    return Services(
        RemoteSampler(f"{prefix}-policy", store),
        RemoteScorer(f"{prefix}-reward"),
        RemoteReference(f"{prefix}-reference"),
    )


def _run(applications: dict[str, serve.Application]) -> None:
    try:
        serve.run_many([serve.RunTarget(app, name, None) for name, app in applications.items()])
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
