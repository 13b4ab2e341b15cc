"""What a job needs of the cluster, and whether the cluster has it."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ray

from raytune_llm.config.settings import Deployment
from raytune_llm.config.stages import TrainConfig
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

Resources = Mapping[str, float]

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Placement:
    workers: int
    per_worker: dict[str, float]
    roles: dict[str, Deployment]

    @property
    def worker_bundles(self) -> list[dict[str, float]]:
        return [self.per_worker] * self.workers

    @property
    def bundles(self) -> list[dict[str, float]]:
        """What each process holds."""
        return self.worker_bundles + _replica_bundles(self.roles)

    def describe(self) -> str:
        parts = [f"{self.workers} x worker ({_amounts(self.per_worker)})"]
        for name, role in self.roles.items():
            held = _amounts(_held_by(role)) or "shared CPUs"
            parts.append(f"{role.fewest} x {name} ({held})")
        return ", ".join(parts)


def place(config: TrainConfig, nodes: Sequence[Resources]) -> Placement:
    """Fill in the defaults for a cluster with these nodes, and refuse what it can never hold.

    Deployments share one GPU and the workers take the rest. If there is just one, all share it.
    """
    gpus = _total(nodes).get("GPU", 0)
    roles = config.deployed
    sharers = sum(role.most for role in roles.values() if role.num_gpus is None)
    left = gpus - sum((role.num_gpus or 0) * role.most for role in roles.values())
    spare, users = (min(left - 1, 1), sharers) if left > 1 else (left, sharers + 1)
    share = _round_down(spare / users) if sharers else 0
    roles = {
        name: r if r.num_gpus is not None else replace(r, num_gpus=share)
        for name, r in roles.items()
    }
    left -= share * sharers

    asked = config.cluster.resources_per_worker
    worker_gpus = asked.get("GPU", (_round_down(min(left, 1)) or 1) if gpus else 0)
    per_worker = _positive({"CPU": 0 if worker_gpus else 1, "GPU": worker_gpus} | asked)
    if not per_worker:
        raise UserError("`resources_per_worker` must hold something, such as {CPU: 0.5}.")
    one_per_gpu = max(math.floor(left + _ROUNDING), 1) if worker_gpus else 1
    placement = Placement(config.cluster.num_workers or one_per_gpu, per_worker, roles)

    if placement.workers > 1 and 0 < worker_gpus < 1:
        raise UserError(
            f"{placement.workers} workers need a whole GPU each, and would get {worker_gpus:g}. "
            f"The cluster has {gpus:g} GPU. Lower `num_workers`, or add GPUs."
        )
    if not _fits(placement.bundles, nodes):
        needed = _total(placement.bundles)
        there = {name: _total(nodes).get(name, 0) for name in needed}
        raise UserError(
            f"The job needs {_amounts(needed)}: {placement.describe()}.\n"
            f"The cluster has {_amounts(there)} on {len(nodes)} node(s). Lower `num_workers`, "
            "`resources_per_worker` or `deployments`, or add nodes."
        )
    return placement


def require_room_for(roles: Mapping[str, Deployment], nodes: Sequence[Resources]) -> None:
    """For the fewest replicas of each. Ray would wait for ever."""
    bundles = _replica_bundles(roles)
    if not _fits(bundles, nodes):
        needed = _total(bundles)
        there = {name: _total(nodes).get(name, 0) for name in needed}
        raise UserError(
            f"The models need {_amounts(needed)}, and the cluster has {_amounts(there)} on "
            f"{len(nodes)} node(s). Ask for fewer copies or smaller shares, or add nodes."
        )


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def wait_until_free(bundles: Sequence[Resources], timeout: float) -> None:
    """Ray would wait for ever for resources that others hold."""
    group = ray.util.placement_group([dict(bundle) for bundle in bundles])
    try:
        if group.wait(min(timeout, 3)):
            return
        needed = _total(bundles)
        log.info("Waiting up to %g s for %s that others hold.", timeout, _amounts(needed))
        if not group.wait(max(timeout - 3, 1)):
            free = {name: ray.available_resources().get(name, 0) for name in needed}
            raise UserError(
                f"The job needs {_amounts(needed)}, and after {timeout:g} s the cluster has "
                f"{_amounts(free)} free. Stop what holds the rest, or raise `resource_timeout`."
            )
    finally:
        ray.util.remove_placement_group(group)


def _fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """First fit, largest first. A share of a GPU must come from one device."""
    free = [(dict(node), [1.0] * int(node.get("GPU", 0))) for node in nodes]
    for bundle in sorted(bundles, key=lambda b: (-b.get("GPU", 0), -b.get("CPU", 0))):
        gpu = bundle.get("GPU", 0)
        for node, devices in free:
            has_room = all(node.get(k, 0) + _ROUNDING >= v for k, v in bundle.items())
            each = min(gpu, 1)
            roomy = [i for i, left in enumerate(devices) if left + _ROUNDING >= each]
            if has_room and len(roomy) >= math.ceil(gpu):
                break
        else:
            return False
        for name, amount in bundle.items():
            node[name] -= amount
        for device in roomy[: math.ceil(gpu)]:
            devices[device] -= each
    return True


def _total(holdings: Sequence[Resources]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for holding in holdings:
        for name, amount in holding.items():
            total[name] += amount
    return dict(total)


def _replica_bundles(roles: Mapping[str, Deployment]) -> list[dict[str, float]]:
    replicas = [_held_by(role) for role in roles.values() for _ in range(role.fewest)]
    return [bundle for bundle in replicas if bundle]


def _held_by(role: Deployment) -> dict[str, float]:
    return _positive({"CPU": role.num_cpus, "GPU": role.num_gpus or 0})


def _round_down(share: float) -> float:
    return max(math.floor(share * 100 + _ROUNDING), 0) / 100


def _positive(resources: Resources) -> dict[str, float]:
    return {name: amount for name, amount in resources.items() if amount > 0}


def _amounts(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())
