"""The sampler, scorer and reference protocols over Ray Serve, as training workers use them."""

import logging
from collections.abc import Sequence
from typing import Any

import ray
import safetensors.torch
from ray import serve
from ray.exceptions import RayActorError

from raytune_llm.data.groups import Group
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.models.inference import Reading
from raytune_llm.models.model import Weights
from raytune_llm.rewards.scorer import Scorable, Score

log = logging.getLogger(__name__)

_RETRIES = 3


class _Client:
    def __init__(self, application: str) -> None:
        self._application = application
        self._handle = serve.get_app_handle(application)

    def _call(self, method: str, items: Sequence[Any], *arguments: Any) -> Any:
        """Serve does not repeat a call whose replica died. Ours change nothing, so we can."""
        if not items:
            return []
        remote = getattr(self._handle, method).remote
        for _ in range(_RETRIES):
            try:
                return remote(items, *arguments).result()
            except RayActorError:
                log.warning("A replica of %s was lost. Asking again.", self._application)
        return remote(items, *arguments).result()


class RemoteSampler(_Client):
    def __init__(self, application: str, store: Any) -> None:
        super().__init__(application)
        self._store = store

    def publish(self, weights: Weights) -> int:
        reference = ray.put(safetensors.torch.save(dict(weights)))
        return ray.get(self._store.put.remote([reference]))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        return self._call("sample", requests, version)


class RemoteScorer(_Client):
    def score(self, items: Sequence[Scorable], max_length: int | None = None) -> list[Score]:
        return self._call("score", items, max_length)


class RemoteReference(_Client):
    def read(self, groups: Sequence[Group]) -> list[list[Reading]]:
        return self._call("read", groups)
