"""Resolving a model's name and settings to a `ModelSource`. No weights are read."""

import logging
import math
from dataclasses import replace
from typing import Any

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import changed
from raytune_llm.config.preference import ReferenceSettings
from raytune_llm.data.chat.tokenizer import TokenizerSource
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.processor_files import stored_settings
from raytune_llm.data.images.processor_options import with_options
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo, find_repo, look_up
from raytune_llm.models.lineage import (
    ADAPTER_CONFIG,
    Adapter,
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
from raytune_llm.models.source import ModelSource, Quantization, load_config
from raytune_llm.models.stored_formats import DEQUANTIZED, require_support, stored_method

log = logging.getLogger(__name__)

_OF_THE_WHOLE = ("dtype", "quantization_config", "tie_word_embeddings")


def find_model(settings: ModelSettings) -> ModelSource:
    source = _open(find_repo(settings.model_name_or_path, settings), settings)
    for name in settings.adapter_name_or_path:
        source = with_adapter_named(source, name)
    source = _with_processor(source, with_options(source.tokenizer.processor, settings))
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
    """Without `ref_model`, `ref_model_adapters` go on the policy's base."""
    name, revision = (
        (given.ref_model, None) if given.ref_model else (policy.base.name, policy.base.revision)
    )
    revision, bits = given.ref_model_revision or revision, given.ref_model_quantization_bit
    settings = policy.settings.of_another(name, given.ref_model_adapters, revision, bits)
    return find_language_model(settings)


def _with_processor(source: ModelSource, processor: ProcessorSource | None) -> ModelSource:
    return replace(source, tokenizer=replace(source.tokenizer, processor=processor))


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
    """Use LLaMA-Factory's value head, if there is one.

    Call this only where a reward model is wanted: its PPO leaves such a file in a policy too.
    """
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
    origin = _origin(repo)
    config = load_config(repo, settings)
    classifies = any(a.endswith("ForSequenceClassification") for a in config.architectures or [])
    method = stored_method(config)
    entry = look_up(repo.name)
    placeholder = getattr(config, "image_token_id", None)
    processor = None
    if placeholder is not None:
        processor = ProcessorSource(
            repo, placeholder, settings.trust_remote_code, stored_settings(repo)
        )
    return ModelSource(
        name=repo.name,
        settings=settings,
        base=repo,
        base_config=_decoder_config(config),
        base_labels=config.num_labels if classifies else None,
        stored_quantization=None if method in DEQUANTIZED else method,
        dequantized_format=method if method in DEQUANTIZED else None,
        adapters=(),
        tokenizer=TokenizerSource(
            repo, settings.trust_remote_code, entry.template if entry else "", processor=processor
        ),
        stage=origin.stage,
        holds_fine_update=origin.holds_fine_update,
        config_changes={},
        quantization=None,
    )


def _decoder_config(config: Any) -> dict[str, Any]:
    """The text config, with what a multimodal config says of the whole checkpoint."""
    decoder = config.get_text_config()
    whole = {key: value for key, value in config.to_dict().items() if key in _OF_THE_WHOLE}
    found = decoder.to_dict() | {key: getattr(decoder, key) for key in decoder.attribute_map}
    return found | {key: value for key, value in whole.items() if value is not None}


def _with_adapter(source: ModelSource, adapter: Adapter) -> ModelSource:
    repo, origin = adapter.repo, _origin(adapter.repo)
    require_same_base(source.base, adapter, origin)
    has_tokenizer = repo.file("tokenizer_config.json") is not None
    if (processor := source.tokenizer.processor) and (trained_with := stored_settings(repo)):
        source = _with_processor(source, replace(processor, settings=trained_with))
    recorded = dict(origin.quantization or {})
    was_dequantized = recorded.pop("dequantized", False)
    quantization = Quantization(**recorded) if recorded else None
    # An adapter of ours that was trained on the earlier ones knows how they were merged.
    is_foreign = source.adapters and not (origin.merged_adapters or quantization)
    inherited = source.for_merging().dequantized if is_foreign else None
    return replace(
        source,
        name=repo.name,
        adapters=stacked(source.adapters, adapter, origin),
        tokenizer=replace(source.tokenizer, repo=repo) if has_tokenizer else source.tokenizer,
        stage=origin.stage,
        config_changes=origin.config_changes or source.config_changes,
        quantization=None if was_dequantized else quantization,
        dequantized=quantization if was_dequantized else inherited,
    )


def _with_quantization(source: ModelSource, settings: ModelSettings) -> ModelSource:
    bits = settings.quantization_bit
    if method := source.stored_quantization or source.dequantized_format:
        advice = " `raytune-llm export` writes a copy that can be quantised."
        if bits:
            log.warning(
                "`quantization_bit` has no effect: %s is stored as %s.%s",
                *(source.base, method, advice if source.dequantized_format else ""),
            )
        return replace(source, quantization=None)
    has_format = changed(settings, "quantization_type") + changed(settings, "double_quantization")
    if bits is None or (
        source.quantization and source.quantization.bits == bits and not has_format
    ):
        return source
    asked = Quantization(bits, settings.quantization_type, settings.double_quantization)
    if source.quantization and asked.format == source.quantization.format:
        return source
    return replace(source, quantization=asked if bits else None)


def require_packages(source: ModelSource) -> None:
    """Refuse a quantised model that cannot be loaded with what is installed, or at all."""
    if method := source.stored_quantization or source.dequantized_format:
        require_support(method, source.base)
    elif source.quantization or source.dequantized:
        require_support("bitsandbytes", source.base)


def _origin(repo: Repo) -> Origin:
    if repo.hub in (None, "uri") and (run := repo.file(RUN_FILE)):
        read_versioned(run)
        if not repo.file(RESULTS_FILE):
            raise UserError(
                f"The run in {repo} has not finished. Run it again to resume it, or name one of "
                "its checkpoints."
            )
    return Origin.read(repo.file(ORIGIN_FILE))


def with_rope_scaling(source: ModelSource, length: int | None = None) -> ModelSource:
    """Apply `rope_scaling` as changes to the config, so that the model takes `length` tokens.

    Inference gives no `length`. A model then keeps any scaling that it has, or else doubles.
    """
    if (kind := source.settings.rope_scaling) is None:
        return source
    stored = source.base_config.get("rope_parameters") or {}
    # A model with sliding layers has an entry for each kind, and only the full layers see far.
    own = stored.get("full_attention") or stored
    if "rope_theta" not in own or not source.positions:
        return _unchanged(source, "the model has no rotary positions")
    if length is None and (source.config_changes or own["rope_type"] != "default"):
        return _unchanged(source, "the model keeps the scaling that it was trained with")
    if length is not None and length <= source.positions:
        return _unchanged(source, f"the model takes {source.positions} tokens as it is")
    if own["rope_type"] != "default":
        raise UserError(
            f"{source.base} is scaled already ({own['rope_type']}). Leave `rope_scaling` out, and "
            f"keep `cutoff_len` within {source.positions}."
        )

    original = source.base_config["max_position_embeddings"]
    factor = math.ceil(length / original) if length else 2
    scaled: dict[str, Any] = own | {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        scaled["original_max_position_embeddings"] = original
    if kind == "llama3":
        scaled |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    log.info("RoPE is scaled by %d (%s), to %d positions.", factor, kind, factor * original)
    changes = {
        "rope_parameters": scaled if own is stored else stored | {"full_attention": scaled},
        "max_position_embeddings": original if kind == "dynamic" else factor * original,
    }
    return replace(source, config_changes=changes)


def _unchanged(source: ModelSource, reason: str) -> ModelSource:
    log.warning("`rope_scaling` has no effect, because %s.", reason)
    return source
