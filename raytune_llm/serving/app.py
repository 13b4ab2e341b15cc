"""The Ray Serve application: the HTTP routes, in front of a deployment for each model."""

import logging
import os
from collections.abc import Mapping
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray import serve

from raytune_llm import examples, ray_compat
from raytune_llm.config.cluster import Deployment
from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_serve_config
from raytune_llm.config.option import changed, warn_of_unused
from raytune_llm.config.serve import ApiSettings, ServeConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.sampler import load_sampler
from raytune_llm.nodes import (
    ON_HEAD,
    find_capacity,
    keep_replica_on_loopback,
    read_paths_from,
    this_node,
)
from raytune_llm.openai_api.open_requests import max_uploads
from raytune_llm.placement.bundles import largest_first
from raytune_llm.placement.capacity import Capacity, this_machine
from raytune_llm.placement.describe import describe_layout
from raytune_llm.placement.replicas import place_models
from raytune_llm.rewards.scorer import load_scorer
from raytune_llm.serving.clients import RemoteBackend
from raytune_llm.serving.deployments import (
    GRACEFUL_SHUTDOWN_SECONDS,
    Policy,
    ReplicaSpec,
    Reward,
    bind,
)
from raytune_llm.serving.http import make_routes
from raytune_llm.serving.network import require_api_key, with_api_key
from raytune_llm.serving.registry import Backend, ModelRegistry, ModelSources

log = logging.getLogger(__name__)

# Our middleware refuses or drops what is over its limits, so Serve must let extra ones through.
_QUEUE_HEADROOM = 1024


class CallerEnvironment(NamedTuple):
    """The variables and the working folder of the `serve run` command.

    For a config file such as serve/app.py, that command sends the cluster only the file's contents.
    The builder then runs in one of the cluster's processes, with the cluster's variables and
    folder.
    """

    variables: Mapping[str, str]
    folder: Path


def find_caller() -> CallerEnvironment | None:
    """None if the command has ended, is on another machine, or was not `serve run`."""
    if not ray_compat.is_ray_worker():
        return CallerEnvironment(os.environ, Path.cwd())
    jobs = [job for job in ray_compat.list_jobs() if "serve run " in job["Entrypoint"]]
    last = max(jobs, key=lambda job: job["StartTime"], default=None)
    if not last or last["IsDead"] or last["DriverIPAddress"] != ray.util.get_node_ip_address():
        return None
    has_own_folder = ray.get_runtime_context().runtime_env.get("working_dir")
    try:
        command = psutil.Process(last["DriverPid"])
        return CallerEnvironment(
            command.environ(), Path.cwd() if has_own_folder else Path(command.cwd())
        )
    except psutil.Error:
        return None


def app(args: dict[str, str]) -> serve.Application:
    """Serve's application builder. `args` are config keys, and `config` among them names a file."""
    caller = find_caller()
    with chdir(caller.folder) if caller else nullcontext():
        config = _read_config(dict(args), caller)
        if ray.is_initialized():
            _require_key_where_serve_listens(config.api)
        sources = ModelSources.find(config)
        capacity = find_capacity() if ray.is_initialized() else this_machine()
        return build_app(sources, roles_of(sources, capacity))


def _read_config(flags: dict[str, str], caller: CallerEnvironment | None) -> ServeConfig:
    variables = {**os.environ, **(caller.variables if caller else {})}
    path = flags.pop("config", None) or variables.get("RAYTUNE_LLM_CONFIG")
    if not (path or "model_name_or_path" in flags):
        if not caller:  # the unseen shell may have named a config, with an API key
            raise UserError(
                "No config has reached the cluster. Name it in the arguments, as in "
                "`serve run serve.app:app config=serve.yaml`."
            )
        path = str(examples.serve_config())
        log.warning("No model was named, so this is %s.", path)
    config = with_api_key(load_serve_config(read_file(path) if path else {}, flags), variables)
    address = changed(config.api, "host") + changed(config.api, "port")
    warn_of_unused(dict.fromkeys(address, "`serve run` has its own; use `raytune-llm serve`"))
    return config


def _require_key_where_serve_listens(api: ApiSettings) -> None:
    """The first to start Serve in a cluster has chosen the address, whatever `host` says."""
    options = ray_compat.serve_http_options()
    if options and options.host:
        require_api_key(options.host, api.api_key)


def roles_of(sources: ModelSources, capacity: Capacity) -> dict[str, Deployment]:
    """Each deployment's resources. Unless the config sets them, its GPUs follow from its memory."""
    config = sources.config
    given = vars(config.serving.deployments)
    roles = {name: role for name, role in given.items() if getattr(sources, name, None)}
    models = {name: [getattr(sources, name)] for name in roles}
    placement = place_models(roles, models, sources.sampler, capacity, config.device.device_memory)
    if placement.layout:
        log.info("%s", "\n".join(describe_layout(placement.layout)))
    return largest_first(placement.roles)  # Serve asks Ray for the replicas in this order


def build_app(sources: ModelSources, roles: dict[str, Deployment]) -> serve.Application:
    config, dtype, models = sources.config, sources.config.model.torch_dtype, {}
    for name, resources in roles.items():
        source = sources.base if name == "policy" else getattr(sources, name)
        if name == "reward":
            spec = ReplicaSpec(partial(load_scorer, source), dtype, resources)
            models[name] = bind(name, Reward, spec)
        else:
            load = partial(load_sampler, source, sources.sampler, expects_grammars=True)
            calls = 2 * config.sampler.sequences(bool(resources.num_gpus))
            models[name] = bind(
                name, Policy, ReplicaSpec(load, dtype, resources, max_ongoing_requests=calls)
            )
    max_ongoing = config.api.max_queued_requests + max_uploads(config.api) + _QUEUE_HEADROOM
    api = Api.options(max_ongoing_requests=max_ongoing)  # type: ignore[attr-defined]
    return api.bind(sources, models, this_node(), Path.cwd())


@serve.deployment(
    name="api",
    max_constructor_retry_count=2,
    graceful_shutdown_wait_loop_s=0.1,
    graceful_shutdown_timeout_s=GRACEFUL_SHUTDOWN_SECONDS,
    ray_actor_options=ON_HEAD,
)
@serve.ingress()
class Api:
    """The ingress. Its one replica holds the model registry and counts the open requests."""

    def __init__(
        self, sources: ModelSources, models: dict[str, Any], driver_node: str | None, folder: Path
    ) -> None:
        """The config was read on `driver_node`, and its relative paths start at `folder`."""
        _require_key_where_serve_listens(sources.config.api)  # the builder may run before Serve
        keep_replica_on_loopback()
        read_paths_from(driver_node)
        if folder.is_dir():
            os.chdir(folder)
        backends: dict[str, Backend] = {
            name: RemoteBackend(name, each) for name, each in models.items()
        }
        registry = ModelRegistry(
            sources, backends, lambda packed: partial(ray.get, ray.put(packed))
        )
        find_down = partial(_without_replica, serve.get_replica_context().app_name)
        self._routes = make_routes(registry, sources.config.api, find_down)

    def __serve_build_asgi_app__(self) -> Any:
        return self._routes

    async def drain(self) -> None:
        await self._routes.state.open_requests.drain()


def _without_replica(application: str) -> list[str]:
    deployments = serve.status().applications[application].deployments
    return [name for name, each in deployments.items() if not each.replica_states.get("RUNNING")]
