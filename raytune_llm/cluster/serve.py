"""`raytune-llm serve`: runs the Serve application for as long as the command runs."""

import logging
import threading
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from raytune_llm import ray_compat
from raytune_llm.cluster.applications import running
from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.reservations import wait_until_free
from raytune_llm.config.cluster import ClusterSettings
from raytune_llm.config.serve import ApiSettings
from raytune_llm.errors import UserError
from raytune_llm.nodes import find_capacity
from raytune_llm.placement.bundles import replica_bundles
from raytune_llm.ray_compat import is_embedded
from raytune_llm.serving.app import build_app, roles_of
from raytune_llm.serving.network import as_in_url, require_free_port
from raytune_llm.serving.registry import ModelSources, in_memory

log = logging.getLogger(__name__)

_NAME = "llm"  # as in serve/app.py
_DRAIN_MARGIN_SECONDS = 5


def serve_until_stopped(sources: ModelSources) -> None:
    """Blocks until a signal. Templates and adapters are checked before Ray starts."""
    api, names = sources.config.api, list(sources.processors(in_memory))
    with connected(dashboard=True):
        if is_embedded():
            require_free_port(api.host, api.port)
        roles = roles_of(sources, find_capacity())
        wait_until_free(replica_bundles(roles), ClusterSettings.resource_timeout)
        _start_proxy(api)
        with running({_NAME: build_app(sources, roles)}, ClusterSettings.resource_timeout, "/"):
            host = as_in_url(api.host)
            models = ", ".join(names) or "scores"
            ingress = serve.get_app_handle(_NAME)
            try:
                log.info("Serving %s at http://%s:%d/v1. Ctrl-C stops it.", models, host, api.port)
                threading.Event().wait()
            finally:
                _drain(ingress, api)


def _drain(ingress: Any, api: ApiSettings) -> None:
    """Before the application is deleted, which would stop the models under waiting requests."""
    with suppress(TimeoutError, RayError, RayServeException):  # it is stopped all the same
        ingress.drain.remote().result(timeout_s=api.shutdown_timeout + _DRAIN_MARGIN_SECONDS)


def _start_proxy(api: ApiSettings) -> None:
    """A cluster has one set of HTTP options, which the first to start Serve has chosen."""
    serve.start(http_options={"host": api.host, "port": api.port})
    chosen = ray_compat.serve_http_options()
    if (chosen.host, chosen.port) != (api.host, api.port):
        raise UserError(
            f"Serve is set to {chosen.host}:{chosen.port} in this cluster. Give that as `host` "
            "and `port`, or end it with `serve shutdown`."
        )
    if _NAME in serve.status().applications:
        raise UserError(f"This cluster serves `{_NAME}` already. Stop that one first.")
