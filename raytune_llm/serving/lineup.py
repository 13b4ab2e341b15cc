"""The models that a serving config names, and the adapters that may join them."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import ServeConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.mixed_lora import pack, read_factors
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
from raytune_llm.serving.speaker import Speaker
from raytune_llm.storage.location import Location

Store = Callable[[bytes], Callable[[], bytes]]  # puts weights where the samplers can fetch them


def in_memory(packed: bytes) -> Callable[[], bytes]:
    return partial(bytes, packed)


@dataclass(frozen=True)
class Lineup:
    config: ServeConfig
    policy: ModelSource | None
    reward: ModelSource | None
    reference: ModelSource | None

    @classmethod
    def find(cls, config: ServeConfig) -> "Lineup":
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

    def speakers(self, store: Store) -> dict[str, Speaker]:
        """Those of the policy's replicas, with the default one first."""
        if not self.policy:
            return {}
        name = self.config.served.served_model_name or public_name(self.policy)
        own = Speaker.of(name, self.policy, self.config)
        if self.policy.adapters != self.base.adapters:
            own = own.with_adapter(_served(self.policy, store))
        if name in self.config.served.adapters:
            raise UserError(f"`adapters` has {name}, which is the model's own name. Rename one.")
        given = self.config.served.adapters.items()
        return {name: own} | {name: self.adapter(name, folder, store) for name, folder in given}

    def adapter(self, name: str, folder: str, store: Store) -> Speaker:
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
        return Speaker.of(name, source, self.config).with_adapter(_served(source, store))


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
