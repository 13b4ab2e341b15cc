"""The served models, by name.

`ModelSources` is what the config names. It is resolved on the driver, loads no weights, and is sent
to the cluster. `ModelRegistry` is built from it in the API's replica, and changes as adapters are
loaded and unloaded.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from raytune_llm.config.option import changed
from raytune_llm.config.paths import user_path
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import ServeConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.lora import pack, read_factors
from raytune_llm.generation.protocol import ServedAdapter
from raytune_llm.models.find import (
    find_model,
    find_reference_model,
    find_reward_model,
    require_packages,
    with_adapter_named,
    with_rope_scaling,
)
from raytune_llm.models.source import ModelSource
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.images import adapters_image_refusal, image_refusal, with_towers
from raytune_llm.openai_api.input_processor import InputProcessor
from raytune_llm.openai_api.responses import SamplingBackend
from raytune_llm.openai_api.routes import unknown_model
from raytune_llm.openai_api.schema import LoadRequest
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

MAX_ADAPTERS = 256
REFERENCE = "reference"

# Puts packed weights where the samplers can reach them, and returns the function that fetches them.
AdapterStore = Callable[[bytes], Callable[[], bytes]]


def in_memory(packed: bytes) -> Callable[[], bytes]:
    return partial(bytes, packed)


@dataclass(frozen=True)
class ModelSources:
    config: ServeConfig
    policy: ModelSource | None
    reward: ModelSource | None
    reference: ModelSource | None

    @classmethod
    def find(cls, config: ServeConfig) -> "ModelSources":
        """If the named model is a reward model, there is no policy and the server only scores."""
        model, reward, reference = with_rope_scaling(find_model(config.model)), None, None
        if model.labels and (config.reward.reward_model or _shares_base(config)):
            raise UserError(f"{model.name} is a classifier, and cannot write text.")
        if model.labels or config.reward.reward_model:
            name = config.reward.reward_model
            given = config.reward.model_beside(config.model, name) if name else config.model
            reward = with_towers(find_reward_model(given))
        if config.ref.is_own_model:
            reference = with_towers(find_reference_model(config.ref, model), config.sampler)
        for source in filter(None, (model, reward, reference)):
            require_packages(source)
        policy = None if model.labels else with_towers(model, config.sampler)
        return cls(config, policy, reward, reference)

    @property
    def base(self) -> ModelSource:
        """What the policy's replicas load. If adapters share it, the policy's is one of them."""
        assert self.policy
        return replace(self.policy, adapters=()) if _shares_base(self.config) else self.policy

    @property
    def sampler(self) -> SamplerSettings:
        """The sampler's settings. vLLM must know at start-up that adapters will come."""
        given = self.config.sampler
        more = {"enable_lora": True} if _shares_base(self.config) else {}
        return replace(given, vllm_config=more | given.vllm_config)

    @property
    def reward_image_refusal(self) -> str | None:
        return image_refusal(self.reward) if self.reward else None

    def processors(self, store: AdapterStore) -> dict[str, InputProcessor]:
        """By name, the policy and then each of `adapters`."""
        if not self.policy:
            return {}
        name = self.config.served.served_model_name or public_name(self.policy)
        default = InputProcessor.build(name, self.policy, self.config)
        if self.policy.adapters != self.base.adapters:
            default = self._on_base(default, self.policy, store)
        if name in self.config.served.adapters:
            raise UserError(f"`adapters` has {name}, which is the model's own name. Rename one.")
        given = self.config.served.adapters.items()
        return {name: default} | {name: self.adapter(name, folder, store) for name, folder in given}

    def adapter(self, name: str, folder: str, store: AdapterStore) -> InputProcessor:
        """Checks that it fits the base. It keeps its own template and generation config."""
        base, source = self.base, with_adapter_named(self.base, folder)
        if source.labels:
            raise UserError(f"{source.name} is a reward model. Give it as `reward_model`.")
        if source.config_changes != base.config_changes:
            raise UserError(f"{source.name} was trained with another RoPE scaling than is served.")
        if source.tokenizer.load().get_vocab() != base.tokenizer.load().get_vocab():
            raise UserError(f"{source.name} has other tokens than the base. Serve it by itself.")
        is_alike = _quantization_format(source) == _quantization_format(base)
        if self.config.model.quantization_bit is None and not is_alike:
            raise UserError(
                f"{source.name} was trained on a base that is quantised otherwise than the served "
                "one. Serve it by itself, or set `quantization_bit` as it was trained."
            )
        if changed(self.config.model, "image_"):  # they win over the sizes that it was trained on
            source = source.seeing_with(base.tokenizer.processor)
        return self._on_base(InputProcessor.build(name, source, self.config), source, store)

    def _on_base(
        self, processor: InputProcessor, source: ModelSource, store: AdapterStore
    ) -> InputProcessor:
        """The processor of a model whose adapters go with each request to the shared base."""
        refusal = processor.image_refusal or image_refusal(self.base, self.config.sampler)
        if not refusal and (refusal := adapters_image_refusal(source, self.base)):
            log.warning("%s: %s", processor.name, refusal)
        return replace(processor, image_refusal=refusal).with_adapter(_pack_adapter(source, store))


def public_name(model: ModelSource) -> str:
    """A Hub id as it is, and of a path or a URI only the last part."""
    is_folder = "://" in model.name or Path(model.name).is_absolute()
    return Location(model.name).last_part if is_folder else model.name


def _shares_base(config: ServeConfig) -> bool:
    return bool(config.served.adapters or config.api.adapter_dir)


def _quantization_format(model: ModelSource) -> tuple[object, ...] | None:
    used = model.quantization or model.dequantized
    return used and used.format


def _pack_adapter(source: ModelSource, store: AdapterStore) -> ServedAdapter:
    packed = pack(read_factors(source, adapter) for adapter in source.adapters)
    return ServedAdapter(uuid.uuid4().hex, store(packed))


class Backend(SamplingBackend, Protocol):
    """The client of a deployment. A policy samples and streams, and a reward model scores."""

    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]: ...


class ServedModel(NamedTuple):
    processor: InputProcessor
    backend: Backend


class ModelRegistry:
    def __init__(
        self, sources: ModelSources, backends: dict[str, Backend], store: AdapterStore
    ) -> None:
        self._sources, self._store, self.backends = sources, store, backends
        processors = sources.processors(store)
        self._models = {
            name: ServedModel(each, backends["policy"]) for name, each in processors.items()
        }
        self._permanent = set(processors) - set(sources.config.served.adapters)
        if sources.reference:
            if REFERENCE in processors:
                raise UserError(f"`ref_model` is served as {REFERENCE}, so no other model can be.")
            processor = InputProcessor.build(REFERENCE, sources.reference, sources.config)
            self._models[REFERENCE] = ServedModel(processor, backends[REFERENCE])
            self._permanent.add(REFERENCE)
        self.reward_name = public_name(sources.reward) if sources.reward else None
        self.reward_image_refusal = sources.reward_image_refusal
        models = filter(None, (sources.policy, sources.reward, sources.reference))
        self.has_vision_model = any(each.tokenizer.processor for each in models)
        self._load_lock = asyncio.Lock()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self._models, self.reward_name])))

    def find(self, name: str | None) -> ServedModel:
        """Without a name, the policy."""
        if found := self._models.get(name or self.names[0]):
            return found
        if name in (None, self.reward_name):
            raise ApiError(405, f"{self.reward_name} only scores. Use /v1/score/evaluation.")
        raise self.unknown(name or "")

    def unknown(self, name: str) -> ApiError:
        return unknown_model(name, self.names)

    async def load(self, body: LoadRequest) -> None:
        name = body.lora_name
        folder = self._allowed_folder(body.lora_path or name)
        async with self._load_lock:
            if name in self._permanent or (name in self.names and not body.load_inplace):
                raise ApiError(400, f"The name {name} is taken.", param="lora_name")
            if name not in self._models and len(self._models) >= MAX_ADAPTERS:
                raise ApiError(400, f"{MAX_ADAPTERS} models are served already. Unload one.")
            processor = await asyncio.to_thread(self._sources.adapter, name, folder, self._store)
            self._models[name] = ServedModel(processor, self.backends["policy"])

    def unload(self, name: str) -> None:
        """Requests that have started keep their adapter."""
        self._allowed_root()
        if name in self._permanent:
            raise ApiError(400, f"{name} is not an adapter, and stays.", param="lora_name")
        if not self._models.pop(name, None):
            raise self.unknown(name)

    def _allowed_root(self) -> str:
        if not (root := self._sources.config.api.adapter_dir):
            raise ApiError(403, "Adapters cannot be changed, because `adapter_dir` is not set.")
        return root

    def _allowed_folder(self, given: str) -> str:
        root = user_path(self._allowed_root()).resolve()
        try:
            folder = (root / given).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            folder = root
        # The same error for any path outside the root, so that none is shown to exist.
        if root not in folder.parents or not folder.is_dir():
            raise ApiError(404, f"`adapter_dir` holds no folder `{given:.200}`.", param="lora_path")
        return str(folder)
