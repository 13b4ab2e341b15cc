"""The Ray Serve application behind `serve run serve/app.py`."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import transformers
from ray import serve

from raytune_llm import examples
from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_serve_config
from raytune_llm.config.serve import ServeConfig
from raytune_llm.config.settings import Deployment
from raytune_llm.data.chat.load import load_template
from raytune_llm.generation.protocol import Request
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.models.adapters import unwrap
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.kernels import use_flash_for_sampling
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.rope import with_rope_scaling
from raytune_llm.models.source import ModelSource, find_language_model, find_reward_model
from raytune_llm.rewards.scorer import load_scorer
from raytune_llm.serving.deployments import Policy, Recipe, Reward, bind
from raytune_llm.serving.http import Served, make_routes
from raytune_llm.serving.process import keep_replica_on_loopback


def app(args: dict[str, str]) -> serve.Application:
    """Serve's builder. `args` are keys of the config, and `config` among them names its file."""
    flags = dict(args)
    path = flags.pop("config", None) or os.environ.get("RAYTUNE_LLM_CONFIG")
    if path or not flags:
        return build_app(load_serve_config(read_file(path or examples.serve_config()), flags))
    return build_app(load_serve_config(flags))


def build_app(config: ServeConfig) -> serve.Application:
    model = with_rope_scaling(find_language_model(config.model))
    template = load_template(model.tokenizer, config.chat)
    roles, dtype = config.serving.deployments, config.model.torch_dtype
    load_policy = partial(_load_sampler, model, template.stop_ids)
    policy = bind(Policy, Recipe(load_policy, dtype, _with_gpus(roles.policy)))

    reward, reward_name = None, None
    if config.api.reward_model:
        source = find_reward_model(config.model.of_another(config.api.reward_model))
        reward = bind(Reward, Recipe(partial(load_scorer, source), dtype, _with_gpus(roles.reward)))
        reward_name = _public_name(source)
    defaults = _own_sampling(model, config.api.max_new_tokens)
    served = Served(_public_name(model), reward_name, template, model.positions, defaults)
    return Api.bind(served, policy, reward)  # type: ignore[attr-defined]


@serve.deployment(name="api", max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class Api:
    def __init__(self, served: Served, policy: Any, reward: Any) -> None:
        keep_replica_on_loopback()
        self._routes = make_routes(served, policy, reward)

    def __serve_build_asgi_app__(self) -> Any:
        return self._routes


def _load_sampler(
    model: ModelSource, stop_ids: tuple[int, ...], hardware: Hardware
) -> LocalSampler:
    network = load_frozen(model, hardware)
    use_flash_for_sampling(unwrap(network), model.settings, hardware)
    return LocalSampler(network, stop_ids, model.positions)


def _with_gpus(role: Deployment) -> Deployment:
    """Unless the config says otherwise, each role's replicas share half a GPU."""
    if role.num_gpus is not None:
        return role
    has_gpu = (
        ray.cluster_resources().get("GPU") if ray.is_initialized() else Hardware.detect().is_gpu
    )
    return replace(role, num_gpus=math.floor(50 / role.num_replicas) / 100 if has_gpu else 0)


def _public_name(model: ModelSource) -> str:
    return Path(model.name).name if Path(model.name).is_absolute() else model.name


def _own_sampling(model: ModelSource, max_new_tokens: int) -> Request:
    """The model's generation config: a run folder's, else its base's."""
    for repo in (model.tokenizer.repo, model.base):
        with suppress(OSError):
            own = transformers.GenerationConfig.from_pretrained(repo.location(), **repo.options)
            if own.do_sample:
                temperature = 1.0 if own.temperature is None else own.temperature
                return Request([], max_new_tokens, temperature, own.top_p or 1.0, own.top_k or 0)
            break
    return Request([], max_new_tokens, temperature=0.0)
