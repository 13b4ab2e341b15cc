"""Adds a node to a cluster on 127.0.0.1, which `ray start` refuses: ADDRESS RESOURCES."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    resources = json.loads(sys.argv[2])
    settings = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=resources.pop("CPU"),
        resources=resources,
        object_store_memory=200_000_000,
        dashboard_agent_listen_port=0,
    )
    node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    signal.pause()
