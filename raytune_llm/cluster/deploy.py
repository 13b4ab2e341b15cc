"""The deployments that live as long as a job."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray import serve

from raytune_llm.cluster.applications import has_room, is_running, started, wait_until
from raytune_llm.cluster.placement import Placement, replica_bundles, reserved, wait_until_free
from raytune_llm.nodes import on_node, this_node
from raytune_llm.process import never_collected
from raytune_llm.ray_compat import is_embedded
from raytune_llm.serving import deployments
from raytune_llm.serving.deployments import ReplicaSpec, WeightStore, bind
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
        applications, loading = {}, len(placement.roles) + 1
        for role, resources in placement.roles.items():
            load, dtype = partial(_load, role, job, before_loading), job.config.model.torch_dtype
            recipe = ReplicaSpec(
                load, dtype, resources, overlaps=job.config.overlaps, loading=loading
            )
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
            stack.enter_context(started(applications))
            if held:
                wait_until(has_room, names, timeout)
        yield Deployments((prefix, store), partial(wait_until, is_running, names, timeout))


def _load(role: str, job: Job, before_loading: Callable[[], object], hardware: "Hardware") -> Any:
    with never_collected():
        from raytune_llm.training.services import LOADERS

    before_loading()
    return LOADERS[role](job, hardware)
