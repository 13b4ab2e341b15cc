"""Which model answers to which name, as adapters are loaded and unloaded."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from raytune_llm.config.paths import user_path
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import ServeConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.lora import pack, read_factors
from raytune_llm.generation.protocol import Request, Sample, ServedAdapter
from raytune_llm.models.find import (
    find_model,
    find_reference_model,
    find_reward_model,
    require_packages,
    with_adapter_named,
    with_rope_scaling,
)
from raytune_llm.models.source import ModelSource
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.errors import ApiError
from raytune_llm.serving.input_processor import InputProcessor
from raytune_llm.serving.schema import LoadRequest
from raytune_llm.storage.location import Location

Store = Callable[[bytes], Callable[[], bytes]]  # puts weights where the samplers can fetch them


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
        """A reward model in the place of the policy gives a server that only scores."""
        model, reward, reference = with_rope_scaling(find_model(config.model)), None, None
        if model.labels and (config.reward.reward_model or _shares_base(config)):
            raise UserError(f"{model.name} is a classifier, and cannot write text.")
        if model.labels or config.reward.reward_model:
            name = config.reward.reward_model
            given = config.reward.model_beside(config.model, name) if name else config.model
            reward = find_reward_model(given)
        if config.ref.is_own_model:
            reference = find_reference_model(config.ref, model)
        for source in filter(None, (model, reward, reference)):
            require_packages(source)
        return cls(config, None if model.labels else model, reward, reference)

    @property
    def base(self) -> ModelSource:
        """What the policy's replicas load. Where adapters share it, its own is one of them."""
        assert self.policy
        return replace(self.policy, adapters=()) if _shares_base(self.config) else self.policy

    @property
    def sampler(self) -> SamplerSettings:
        """vLLM must be told at its start that adapters will come."""
        given = self.config.sampler
        more = {"enable_lora": True} if _shares_base(self.config) else {}
        return replace(given, vllm_config=more | given.vllm_config)

    def processors(self, store: Store) -> dict[str, InputProcessor]:
        """Those of the policy's replicas, with the default one first."""
        if not self.policy:
            return {}
        name = self.config.served.served_model_name or public_name(self.policy)
        own = InputProcessor.build(name, self.policy, self.config)
        if self.policy.adapters != self.base.adapters:
            own = own.with_adapter(_served(self.policy, store))
        if name in self.config.served.adapters:
            raise UserError(f"`adapters` has {name}, which is the model's own name. Rename one.")
        given = self.config.served.adapters.items()
        return {name: own} | {name: self.adapter(name, folder, store) for name, folder in given}

    def adapter(self, name: str, folder: str, store: Store) -> InputProcessor:
        """It answers with its own template and generation config."""
        base, source = self.base, with_adapter_named(self.base, folder)
        if source.labels:
            raise UserError(f"{source.name} is a reward model. Give it as `reward_model`.")
        if source.config_changes != base.config_changes:
            raise UserError(f"{source.name} was trained with another RoPE scaling than is served.")
        if source.tokenizer.load().get_vocab() != base.tokenizer.load().get_vocab():
            raise UserError(f"{source.name} has other tokens than the base. Serve it by itself.")
        if self.config.model.quantization_bit is None and _format(source) != _format(base):
            raise UserError(
                f"{source.name} was trained on a base that is quantised otherwise than the served "
                "one. Serve it by itself, or set `quantization_bit` as it was trained."
            )
        return InputProcessor.build(name, source, self.config).with_adapter(_served(source, store))


def public_name(model: ModelSource) -> str:
    is_folder = "://" in model.name or Path(model.name).is_absolute()
    return Location(model.name).last_part if is_folder else model.name


def _shares_base(config: ServeConfig) -> bool:
    return bool(config.served.adapters or config.api.adapter_dir)


def _format(model: ModelSource) -> tuple[object, ...] | None:
    used = model.quantization or model.dequantized
    return used and used.format


def _served(source: ModelSource, store: Store) -> ServedAdapter:
    packed = pack(read_factors(source, adapter) for adapter in source.adapters)
    return ServedAdapter(uuid.uuid4().hex, store(packed))


MAX_ADAPTERS = 256
REFERENCE = "reference"


class Backend(Protocol):
    """A deployment. Each has the methods of its role."""

    async def sample(self, requests: Sequence[Request]) -> list[Sample]: ...

    def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]: ...

    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]: ...


class ServedModel(NamedTuple):
    processor: InputProcessor
    backend: Backend


class ModelRegistry:
    def __init__(self, sources: ModelSources, backends: dict[str, Backend], store: Store) -> None:
        self._sources, self._store, self.backends = sources, store, backends
        processors = sources.processors(store)
        self._served = {
            name: ServedModel(each, backends["policy"]) for name, each in processors.items()
        }
        self._fixed = set(processors) - set(sources.config.served.adapters)
        if sources.reference:
            if REFERENCE in processors:
                raise UserError(f"`ref_model` is served as {REFERENCE}, so no other model can be.")
            processor = InputProcessor.build(REFERENCE, sources.reference, sources.config)
            self._served[REFERENCE] = ServedModel(processor, backends[REFERENCE])
            self._fixed.add(REFERENCE)
        self.reward_name = public_name(sources.reward) if sources.reward else None
        self._one_load = asyncio.Lock()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self._served, self.reward_name])))

    def find(self, name: str | None) -> ServedModel:
        """With no name, the policy."""
        if found := self._served.get(name or self.names[0]):
            return found
        if name in (None, self.reward_name):
            raise ApiError(405, f"{self.reward_name} only scores. Use /v1/score/evaluation.")
        raise self.unknown(name or "")

    def unknown(self, name: str) -> ApiError:
        message = f"There is no model `{name:.200}`. Choose from: {', '.join(self.names)}."
        return ApiError(404, message, code="model_not_found", param="model")

    async def load(self, asked: LoadRequest) -> None:
        name = asked.lora_name
        folder = self._allowed_folder(asked.lora_path or name)
        async with self._one_load:
            if name in self._fixed or (name in self.names and not asked.load_inplace):
                raise ApiError(400, f"The name {name} is taken.", param="lora_name")
            if name not in self._served and len(self._served) >= MAX_ADAPTERS:
                raise ApiError(400, f"{MAX_ADAPTERS} models are served already. Unload one.")
            processor = await asyncio.to_thread(self._sources.adapter, name, folder, self._store)
            self._served[name] = ServedModel(processor, self.backends["policy"])

    def unload(self, name: str) -> None:
        """Requests that have begun keep their adapter."""
        self._allowed_root()
        if name in self._fixed:
            raise ApiError(400, f"{name} is not an adapter, and stays.", param="lora_name")
        if not self._served.pop(name, None):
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
        if root not in folder.parents or not folder.is_dir():  # one answer, whatever lies outside
            raise ApiError(404, f"`adapter_dir` holds no folder `{given:.200}`.", param="lora_path")
        return str(folder)
