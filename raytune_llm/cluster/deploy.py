"""The Serve deployments of a training job, which live as long as the job."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray import serve

from raytune_llm.cluster.applications import is_running, is_scheduled, started, wait_until
from raytune_llm.cluster.reservations import reserved, wait_until_free
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.nodes import on_node, this_node
from raytune_llm.placement.bundles import largest_first, replica_bundles, total
from raytune_llm.placement.layout import Placement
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
    address: tuple[str, Any]  # the prefix of the applications `<prefix>-<role>`, and the store
    wait_until_running: Callable[[], None]


@contextmanager
def deployed(
    job: Job, placement: Placement, before_loading: Callable[[], object] = bool
) -> Iterator[Deployments]:
    """Yields when the replicas are scheduled. They are still loading their models then."""
    job = replace(job, config=replicas_config(job.config, placement))
    prefix = f"{job.config.stage}-{uuid.uuid4().hex[:8]}"
    timeout, replicas = job.config.cluster.resource_timeout, replica_bundles(placement.roles)
    wait_until_free(placement.bundles, timeout)  # the autoscaler should see all of it at once
    with ExitStack() as stack:
        store = WeightStore.options(**on_node(this_node())).remote()  # type: ignore[attr-defined]
        stack.callback(ray.kill, store)
        applications, loads = {}, len(placement.roles) + 1
        for role, resources in placement.roles.items():
            load, dtype = partial(_load, role, job, before_loading), job.config.model.torch_dtype
            spec = ReplicaSpec(
                load, dtype, resources, overlaps=job.config.overlaps, concurrent_loads=loads
            )
            spec = replace(spec, has_sessions=role == "policy" and job.config.turns.has_episodes)
            applications[f"{prefix}-{role}"] = bind(
                role, _REPLICAS[role], spec, *[store] * (role == "policy")
            )
        names = list(applications)
        # Reserve the replicas' resources first, and then the workers'. The second reservation stays
        # while Serve places the replicas, or they could take what the workers need.
        with ExitStack() as for_workers:
            with reserved(replicas, timeout):
                for_workers.enter_context(reserved(placement.worker_bundles, timeout))
            # The job needs no HTTP. On a shared cluster, though, the first to start Serve decides.
            serve.start(proxy_location="Disabled" if is_embedded() else None)
            for roles in start_order(placement):
                some = {name: applications[name] for name in (f"{prefix}-{r}" for r in roles)}
                stack.enter_context(started(some))
                if replicas:
                    wait_until(is_scheduled, list(some), timeout)
        yield Deployments((prefix, store), partial(wait_until, is_running, names, timeout))


def replicas_config(config: TrainConfig, placement: Placement) -> TrainConfig:
    """Sleeping costs time, so a sampler stays awake unless the worker needs its memory."""
    has_room = placement.layout and not placement.layout.turns
    if has_room and isinstance(config, OnlineConfig) and config.offload.sleep_level is None:
        return replace(config, offload=replace(config.offload, sleep_level=0))
    return config


def start_order(placement: Placement) -> list[list[str]]:
    """Roles with equal shares start together, and on a single GPU all do."""
    roles = largest_first(placement.roles)
    if total(placement.bundles).get("GPU", 0) <= 1:
        return [list(roles)]
    return [list(names) for _, names in groupby(roles, lambda name: roles[name].num_gpus or 0)]


def _load(role: str, job: Job, before_loading: Callable[[], object], hardware: "Hardware") -> Any:
    with never_collected():
        from raytune_llm.training.services import LOADERS

    before_loading()
    return LOADERS[role](job, hardware)
