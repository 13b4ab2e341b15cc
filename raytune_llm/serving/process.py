"""Setting up a Ray process that runs a model."""

import ipaddress
import os

import ray

# By default glibc returns large blocks to the kernel, and every pass then faults them in again.
MODEL_PROCESS_ENV = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    # Its caches of small blocks would pin the scraps between freed tensors, so none could join up.
    # Huge pages spare the address translations of streaming through the weights.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def is_loopback_cluster() -> bool:
    return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback


def keep_replica_on_loopback() -> None:
    """A Serve replica opens a gRPC port on every interface, even if Ray itself is on 127.0.0.1.

    It does so after the deployment's constructor, which calls this. Serve has no setting for it.
    """
    from ray.serve._private import replica

    if is_loopback_cluster():
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )


def use_cores(reserved: float, sharers: int = 1) -> None:
    """Use the reserved CPUs or, if none were asked for, an equal part of the node's.

    Ray would leave the process one thread.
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
