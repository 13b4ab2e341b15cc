"""The nodes that a Ray cluster has or can add, and running a process on one of them."""

import ipaddress
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytune_llm.ray_compat import bind_replica_to_loopback, is_embedded
from raytune_llm.storage.copies import DriverNode

Resources = Mapping[str, float]

_HEAD = "node:__internal_head__"
ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {_HEAD: 0.001}}

# By default glibc returns large blocks to the kernel, and each step then faults them in again.
MODEL_PROCESS_ENV = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    # Its caches of small blocks would pin the gaps between freed tensors, and fragment the heap.
    # Huge pages spare the address translations of streaming through the weights.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Capacity:
    """The resources of each of a cluster's nodes."""

    up: Sequence[Resources]
    at_most: Sequence[Resources] | None  # with all that the autoscaler may add; None if unknown

    @property
    def can_grow(self) -> bool:
        return self.at_most != self.up

    @property
    def may_have_gpus(self) -> bool:
        return any(node.get("GPU") for node in (*self.up, *(self.at_most or ())))


def find_capacity() -> Capacity:
    up = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if is_embedded():
        return Capacity(up, up)
    addable = ray.get(ray.remote(_addable_nodes).options(**ON_HEAD).remote())
    if addable is None:
        return Capacity(up, None)
    return Capacity(up, [node for node in up if _HEAD in node] + addable if addable else up)


def _addable_nodes() -> list[Resources] | None:
    """`ray up` leaves its config on the head. Ray has no call that gives the autoscaler's."""
    if "RAY_CLUSTER_NAME" in os.environ:  # KubeRay, whose config only Kubernetes has
        return None
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = (yaml.safe_load(path.read_text()) if path.exists() else None) or {}
    return [
        kind.get("resources", {})
        for name, kind in config.get("available_node_types", {}).items()
        if name != config["head_node_type"]
        for _ in range(kind.get("max_workers", config["max_workers"]))
    ]


def this_node() -> str | None:
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


def on_node(node: str | None) -> dict[str, Any]:
    """Ray's options for a task or an actor that runs on that node and reserves no CPU."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(str(node), False)}


def read_paths_from(node: str | None) -> None:
    """Make this process copy the folders that it lacks from that node, the driver's."""
    DriverNode.call = partial(_call_on, node) if node not in (None, this_node()) else None


def _call_on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return ray.get(_call.options(**on_node(node)).remote(function, *arguments))
    except ray.exceptions.TaskUnschedulableError:  # it has gone, and a shared disk would still do
        return function(*arguments)


@ray.remote
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def is_loopback_cluster() -> bool:
    return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback


def keep_replica_on_loopback() -> None:
    """For a Serve deployment's constructor."""
    if is_loopback_cluster():
        bind_replica_to_loopback()


def use_cores(reserved: float, sharers: int = 1) -> None:
    """Use the reserved CPUs or, if none were asked for, 1/`sharers` of the node's cores.

    Ray would limit torch to one thread.
    """
    import torch

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    cores = min(
        node["Resources"].get("CPU", 1),
        len(os.sched_getaffinity(0)),
        torch.cpu.get_capabilities()["num_physical_cores"],
    )
    torch.set_num_threads(max(int(reserved or cores // sharers), 1))
