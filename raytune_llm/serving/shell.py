"""The shell in which `serve run` was given.

For a config file such as serve/app.py, that command sends the cluster only the file's contents.
The builder then runs in one of the cluster's processes, with the cluster's variables and folder.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
import ray


class Shell(NamedTuple):
    variables: Mapping[str, str]
    folder: Path


def find_shell() -> Shell | None:
    """None if the command has ended, is on another machine, or was not `serve run`."""
    if ray._private.worker.global_worker.mode != ray.WORKER_MODE:
        return Shell(os.environ, Path.cwd())
    jobs = [job for job in ray._private.state.jobs() if "serve run " in job["Entrypoint"]]
    last = max(jobs, key=lambda job: job["StartTime"], default=None)
    if not last or last["IsDead"] or last["DriverIPAddress"] != ray.util.get_node_ip_address():
        return None
    has_own_folder = ray.get_runtime_context().runtime_env.get("working_dir")
    try:
        command = psutil.Process(last["DriverPid"])
        return Shell(command.environ(), Path.cwd() if has_own_folder else Path(command.cwd()))
    except psutil.Error:
        return None
