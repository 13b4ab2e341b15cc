"""What a model's name stands for, found out without loading any weights."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import transformers

from raytune_llm.config.model import ModelSettings, TuningSettings
from raytune_llm.config.model_checks import require_package
from raytune_llm.config.option import changed
from raytune_llm.config.preference import ReferenceSettings
from raytune_llm.data.chat.tokenizer import TokenizerSource, cause_of
from raytune_llm.errors import UserError
from raytune_llm.hub.catalogue import look_up
from raytune_llm.hub.repo import Repo, find_repo
from raytune_llm.models.lineage import (
    ADAPTER_CONFIG,
    Adapter,
    fingerprint,
    read_adapter,
    require_same_base,
    stacked,
)
from raytune_llm.models.origin import (
    ORIGIN_FILE,
    RESULTS_FILE,
    RUN_FILE,
    Origin,
    read_versioned,
)

log = logging.getLogger(__name__)

_PACKAGES = {"gptq": ("gptqmodel", "optimum"), "awq": ("gptqmodel",)}


class Quantization(NamedTuple):
    """How bitsandbytes is to hold the base."""

    bits: int
    type: str
    double: bool


@dataclass(frozen=True)
class ModelSource:
    name: str  # an absolute path or a hub id
    settings: ModelSettings
    base: Repo  # where the full weights are
    base_config: dict[str, Any]  # of its decoder
    base_labels: int | None
    stored_quantization: str | None  # the method, if the base's own files are quantised
    adapters: tuple[Adapter, ...]
    tokenizer: TokenizerSource
    stage: str | None  # the stage that made it, if one of ours did
    config_changes: dict[str, Any]
    quantization: Quantization | None
    value_head: tuple[Repo, str] | None = None  # the file that makes it a reward model

    @property
    def labels(self) -> int | None:
        """Its number of outputs, if it is a sequence classifier."""
        return self.base_labels or (
            1 if self.value_head or any(a.scores for a in self.adapters) else None
        )

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.stored_quantization)

    @property
    def stored_dtype(self) -> str:
        return self.base_config.get("dtype") or "float32"

    @cached_property
    def positions(self) -> int | None:
        """The longest sequence that it takes. Dynamic RoPE keeps the unscaled one in its config."""
        config = self.base_config | self.config_changes
        rope, positions = config.get("rope_parameters") or {}, config.get("max_position_embeddings")
        rope = rope.get("full_attention") or rope
        is_dynamic = positions and rope.get("rope_type") == "dynamic"
        return int(positions * rope["factor"]) if is_dynamic else positions

    def continues_adapter(self, tuning: TuningSettings) -> bool:
        return bool(self.adapters) and tuning.makes_adapter and not tuning.create_new_adapter

    def load_config(self) -> Any:
        config = _load_config(self.base, self.settings)
        config.get_text_config().update(self.config_changes)
        return config

    def as_origin(self, stage: str | None, merged_adapters: int) -> Origin:
        base = {"name": self.base.name, "hub": self.base.hub, "revision": self.base.revision}
        base["fingerprint"] = fingerprint(self.base)
        quantization = self.quantization._asdict() if self.quantization else None
        return Origin(stage, base, merged_adapters, self.config_changes, quantization)


def find_model(settings: ModelSettings) -> ModelSource:
    source = _open(find_repo(settings.model_name_or_path, settings), settings)
    for name in settings.adapter_name_or_path:
        source = with_adapter_named(source, name)
    source = _with_quantization(source, settings)
    if source.is_quantized and len(source.adapters) > 1:
        raise UserError(
            f"A quantised base takes one adapter, and {source.name} has {len(source.adapters)}. "
            "Merge the earlier ones with `raytune-llm export`."
        )
    return source


def with_adapter_named(source: ModelSource, name: str) -> ModelSource:
    repo = find_repo(name, replace(source.settings, model_revision=None))
    if (adapter := read_adapter(repo)) is None:
        raise UserError(f"{repo} is not an adapter: it has no {ADAPTER_CONFIG} that we can read.")
    return _with_adapter(source, adapter)


def find_reference_model(given: ReferenceSettings, policy: ModelSource) -> ModelSource:
    """Without `ref_model`, its adapters go on the policy's base."""
    name, revision = (
        (given.ref_model, None) if given.ref_model else (policy.base.name, policy.base.revision)
    )
    revision, bits = given.ref_model_revision or revision, given.ref_model_quantization_bit
    settings = policy.settings.of_another(name, given.ref_model_adapters, revision, bits)
    return find_language_model(settings)


def find_language_model(settings: ModelSettings) -> ModelSource:
    source = find_model(settings)
    if source.labels is not None:
        raise UserError(
            f"{source.name} is a classifier, and cannot write text. Give a language model."
        )
    return source


def find_reward_model(settings: ModelSettings) -> ModelSource:
    source = with_value_head(find_model(settings))
    if source.labels is None:
        raise UserError(
            f"{source.name} has no reward head. `reward_model` must be the run folder of an rm "
            "stage, or a sequence classifier."
        )
    if source.labels > 2:
        raise UserError(f"{source.name} has {source.labels} labels. A reward model has one or two.")
    return source


def with_value_head(source: ModelSource) -> ModelSource:
    """Only where a reward model is wanted: LLaMA-Factory's PPO leaves one in a policy too."""
    if source.labels:
        return source
    repo = source.adapters[-1].repo if source.adapters else source.base
    names = ["value_head.safetensors", "value_head.bin"]
    if source.adapters:  # its early versions saved the head as if it were the model
        names += ["model.safetensors", "pytorch_model.bin"]
    name = next((name for name in names if repo.file(name)), None)
    return replace(source, value_head=(repo, name), stage="rm") if name else source


def _open(repo: Repo, settings: ModelSettings) -> ModelSource:
    if (adapter := read_adapter(repo)) is None:
        return _whole_model(repo, settings)
    named = _origin(repo).base or {
        "name": str(adapter.config.get("base_model_name_or_path")),
        "revision": adapter.config.get("revision"),
    }
    at_revision = replace(settings, model_revision=named["revision"])
    base = find_repo(named["name"], at_revision, named.get("hub"))
    return _with_adapter(_whole_model(base, settings), adapter)


def _whole_model(repo: Repo, settings: ModelSettings) -> ModelSource:
    stage = _origin(repo).stage
    config = _load_config(repo, settings)
    classifies = any(a.endswith("ForSequenceClassification") for a in config.architectures or [])
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    decoder, entry = config.get_text_config(), look_up(repo.name)
    return ModelSource(
        name=repo.name,
        settings=settings,
        base=repo,
        base_config=decoder.to_dict()
        | {key: getattr(decoder, key) for key in decoder.attribute_map},
        base_labels=config.num_labels if classifies else None,
        stored_quantization=method,
        adapters=(),
        tokenizer=TokenizerSource(
            repo, settings.trust_remote_code, entry.template if entry else ""
        ),
        stage=stage,
        config_changes={},
        quantization=None,
    )


def _with_adapter(source: ModelSource, adapter: Adapter) -> ModelSource:
    repo, origin = adapter.repo, _origin(adapter.repo)
    require_same_base(source.base, adapter, origin)
    has_tokenizer = repo.file("tokenizer_config.json") is not None
    return replace(
        source,
        name=repo.name,
        adapters=stacked(source.adapters, adapter, origin),
        tokenizer=replace(source.tokenizer, repo=repo) if has_tokenizer else source.tokenizer,
        stage=origin.stage,
        config_changes=origin.config_changes or source.config_changes,
        quantization=Quantization(**origin.quantization) if origin.quantization else None,
    )


def _with_quantization(source: ModelSource, settings: ModelSettings) -> ModelSource:
    bits = settings.quantization_bit
    if method := source.stored_quantization:
        if bits:
            log.warning(
                "`quantization_bit` has no effect: %s is stored as %s.", source.base, method
            )
        return replace(source, quantization=None)
    has_format = changed(settings, "quantization_type") + changed(settings, "double_quantization")
    if bits is None or (
        source.quantization and source.quantization.bits == bits and not has_format
    ):
        return source
    asked = Quantization(bits, settings.quantization_type, settings.double_quantization)
    return replace(source, quantization=asked if bits else None)


def require_packages(source: ModelSource) -> None:
    method = source.stored_quantization or ""
    for module in _PACKAGES.get(method, ()):
        require_package(module, f"The {method.upper()} model {source.base}", "gptq")


def _origin(repo: Repo) -> Origin:
    if repo.hub in (None, "uri") and (run := repo.file(RUN_FILE)):
        read_versioned(run)
        if not repo.file(RESULTS_FILE):
            raise UserError(
                f"The run in {repo} has not finished. Run it again to resume it, or name one of "
                "its checkpoints."
            )
    return Origin.read(repo.file(ORIGIN_FILE))


def _load_config(repo: Repo, settings: ModelSettings) -> Any:
    location = repo.location()
    try:
        return transformers.AutoConfig.from_pretrained(
            location, trust_remote_code=settings.trust_remote_code, **repo.options
        )
    except Exception as error:  # a damaged file can raise nearly anything
        advice = "Give a folder that holds config.json, or an id that you can download"
        if "gated" in str(error):
            advice = "It is gated: accept its terms on the hub, and set `hf_hub_token` or HF_TOKEN"
        raise UserError(f"Cannot open the model {repo}. {advice}.\n  {cause_of(error)}") from None
