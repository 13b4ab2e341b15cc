"""Starting Ray and commands, and watching them."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from socket import create_server

import psutil
import pytest
import ray
from ray import serve

from raytune_llm.cluster.connect import connected
from raytune_llm.ray_compat import dashboard_url
from tests.support import tiny

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@contextmanager
def embedded_cluster():
    """The embedded cluster, and the environment in which a command joins it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("RAY_worker_niceness", "0")
        patch.chdir(ROOT)
        with connected(dashboard=True, num_cpus=3):
            dashboard = dashboard_url()
            yield os.environ | {
                "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
                "RAY_API_SERVER_ADDRESS": dashboard,
                "RAY_DASHBOARD_ADDRESS": dashboard,
            }
            serve.shutdown()  # or this process would keep its client for the next cluster


def without_cluster(environment):
    """Ray's workers are usually nice, and would give way to the tests that run beside these."""
    own = {key: value for key, value in environment.items() if not key.startswith("RAY_")}
    return own | {"RAY_worker_niceness": "0"}


def flags(keys):
    return [f"--{key}={value}" for key, value in keys.items()]


def wait_for(condition, process=None, seconds=900):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, process.communicate()[0]
        time.sleep(0.1)
    return found


@contextmanager
def started(command, env, cwd=ROOT, output=subprocess.PIPE):
    process = subprocess.Popen(
        command,
        env=env,
        cwd=cwd,
        text=True,
        start_new_session=True,
        # A shell makes its background jobs ignore Ctrl-C, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        stdout=output,
        stderr=subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def applications():
    return set(serve.status().applications)


def free_port():
    with create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def exposed_ports(processes=None):
    exposed = []
    for process in processes or psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                address = ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
                if socket.status == "LISTEN" and not address.is_loopback:
                    exposed.append((process.name(), socket.laddr))
    return exposed


def write_config(folder, keys):
    (folder / "config.yaml").write_text(json.dumps(keys, default=str))
    return str(folder / "config.yaml")


def ray_processes(start, end=""):
    """Those of this test's cluster, by their titles."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(child.cmdline()).split(".")[0].strip()
            if is_alive(child) and title.startswith(start) and title.endswith(end):
                found.append(child)
    return found


def replicas(name):
    return ray_processes("ray::ServeReplica", name)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_same_log(found, expected, keys):
    for record, local in zip(tiny.read_log(found), tiny.read_log(expected), strict=True):
        assert [record[key] for key in keys] == pytest.approx(
            [local[key] for key in keys], abs=1e-4
        )
