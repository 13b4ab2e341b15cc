"""Joining a Ray cluster, or starting one that is private to this machine."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import parameter, ray_constants, services

from raytune_llm.environment import environment
from raytune_llm.errors import UserError, first_line
from raytune_llm.signals import handled, sigterm_as_ctrl_c

_EMBEDDED_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray bind to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or any of Ray's idle processes could push a model off its core
    # Each time that Serve's controller wakes, it holds up all threads of a model on the same cores.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


@contextmanager
def connected(*, dashboard: bool, num_cpus: int | None = None) -> Iterator[None]:
    """Use the connection that there is, else the job's cluster or RAY_ADDRESS, else a new cluster.

    `dashboard` and `num_cpus` are for a new one. `serve status` and `ray job` need the dashboard,
    and it takes seconds to start.
    """
    with sigterm_as_ctrl_c(), ExitStack() as cleanup:
        if ray.is_initialized():
            pass
        elif address := _cluster_of_this_job() or os.environ.get("RAY_ADDRESS"):
            cleanup.enter_context(environment({"RAY_ADDRESS": address}))
            cleanup.callback(ray.shutdown)
            _join(address)
        else:
            home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raytune-llm-"))
            cleanup.enter_context(environment(_EMBEDDED_ENV))
            cleanup.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            cleanup.callback(ray.shutdown)
            # At its usual port, only the machine's first cluster could take Ray jobs.
            any_port = partial(parameter.RayParams, dashboard_agent_listen_port=0)
            # A signal to our process group, as from `timeout`, must leave us the cluster to stop.
            own_session = partial(services.ConsolePopen, start_new_session=True)
            with (
                _without_metadata_probe(Path(home)),
                mock.patch.object(services, "ConsolePopen", own_session),
                mock.patch.object(parameter, "RayParams", any_port),
            ):
                _init(address="local", include_dashboard=dashboard, num_cpus=num_cpus)
        yield


def _init(**options: Any) -> None:
    """Ray sets a handler of its own for SIGTERM, which ends the cluster under the running work."""
    with handled(signal.SIGTERM, signal.getsignal(signal.SIGTERM)):
        ray.init(**options)


def _cluster_of_this_job() -> str | None:
    """The address that the raylet which started this Ray job was given.

    The job's RAY_ADDRESS is only Ray's guess, among all the clusters on the machine.
    """
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return None
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            for word in parent.cmdline() if parent.name() == "raylet" else ():
                if word.startswith("--gcs-address="):
                    return word.partition("=")[2]
    return None


def _join(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, and training cannot be driven from outside the cluster. "
            "Submit it with `ray job submit`, or unset RAY_ADDRESS."
        )
    try:
        _init(address=address)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}\n"
            "Start it, or unset RAY_ADDRESS to train on this machine."
        ) from None


@contextmanager
def _without_metadata_probe(home: Path) -> Iterator[None]:
    """Give Ray's dashboard process a home in which it finds a cluster config.

    Without one it asks the AWS, Azure and GCP metadata addresses which cloud this is, whether or
    not usage statistics are on. Ray has no setting against that.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").symlink_to(Path.home() / ".ray")  # the auth token
    start = environment({"HOME": str(home)})(services.start_api_server)
    with mock.patch.object(services, "start_api_server", start):
        yield
