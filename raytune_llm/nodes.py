"""The nodes that a Ray cluster has or can add, and running a process on one of them."""

import ipaddress
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytune_llm.hub.repo import endpoint_variables
from raytune_llm.placement.bundles import Resources
from raytune_llm.placement.capacity import Capacity, accelerator_type, autoscaler_nodes
from raytune_llm.placement.cards import Card, cards_here, smallest
from raytune_llm.ray_compat import bind_replica_to_loopback, is_embedded
from raytune_llm.storage.copies import DriverNode

_SECONDS_TO_MEASURE = 30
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


def model_runtime_env() -> dict[str, Any]:
    """For a process that loads a model. It is given our hub token, so it must use our hub."""
    return {"env_vars": MODEL_PROCESS_ENV | endpoint_variables()}


def find_capacity() -> Capacity:
    alive = [node for node in ray.nodes() if node["Alive"]]
    up = [node["Resources"] for node in alive]
    measured = _measure_cards([node for node in alive if node["Resources"].get("GPU")])
    if is_embedded():
        return Capacity(up, up, measured)
    addable = ray.get(ray.remote(_addable_nodes).options(**ON_HEAD).remote())
    if addable is None:
        return Capacity(up, None, measured)
    at_most = [node for node in up if _HEAD in node] + addable if addable else up
    return Capacity(up, at_most, measured)


def _measure_cards(nodes: Sequence[Mapping[str, Any]]) -> dict[str, Card]:
    """The smallest card of each accelerator type. Ray knows the type, and not the memory."""
    found: dict[str, list[Card]] = {}
    if is_embedded():
        found = {accelerator_type(node["Resources"]): cards_here() for node in nodes}
    else:  # Ray may hide the GPUs from a task that holds none
        ask = partial(cards_here, only_visible=False)
        asked = [_call.options(**on_node(node["NodeID"])).remote(ask) for node in nodes]
        ray.wait(asked, num_returns=len(asked), timeout=_SECONDS_TO_MEASURE)
        for node, answer in zip(nodes, asked, strict=True):
            with suppress(ray.exceptions.RayError):  # the node has gone, or is too slow
                cards = ray.get(answer, timeout=0)
                found.setdefault(accelerator_type(node["Resources"]), []).extend(cards)
    return {kind: smallest(cards) for kind, cards in found.items() if cards}


def _addable_nodes() -> list[Resources] | None:
    """`ray up` leaves its config on the head. Ray has no call that gives the autoscaler's."""
    if "RAY_CLUSTER_NAME" in os.environ:  # KubeRay, whose config only Kubernetes has
        return None
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = (yaml.safe_load(path.read_text()) if path.exists() else None) or {}
    return autoscaler_nodes(config)[1] if config.get("available_node_types") else []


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
