"""Loading a network: a transformers model, inside PEFT if it has an adapter."""

from collections.abc import Iterable
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError, first_line
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.source import ModelSource

Network = Any


def load_frozen(source: ModelSource, hardware: Hardware, *, merge: bool = False) -> Network:
    """A model for inference.

    An adapter stays apart unless `merge` is set: added to 16-bit weights, most of a small update
    would be rounded away.
    """
    network = _load(source, source.labels, hardware.dtype, merge)
    return cast(network.requires_grad_(False), hardware).eval()


def load_trainable(
    source: ModelSource, tuning: TuningSettings, dtype: torch.dtype, *, reward_head: bool = False
) -> Network:
    """A model to train, on the CPU. Its trainable weights may be wider than `dtype`.

    With LoRA, an adapter that the source has is continued. The result then still loads on the
    original base with plain PEFT.
    """
    labels = 1 if reward_head else None
    if tuning.finetuning_type == "full":
        stored = dtype if dtype == torch.float32 else "auto"
        return _load(source, labels, stored, merge=True).requires_grad_(True)
    network = _load(source, labels, dtype, merge=False)
    return network if source.adapter else _add_lora(network, tuning, labels)


def cast(module: Any, hardware: Hardware) -> Any:
    """Unlike `module.to(dtype)`, this leaves buffers alone: RoPE's frequencies need fp32."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(hardware.dtype)
    return module.to(hardware.device)


def unwrap(network: Network) -> Any:
    """The transformers model. An adapter's layers are inside it, and still apply."""
    return network.get_base_model() if isinstance(network, peft.PeftModel) else network


def _load(source: ModelSource, labels: int | None, dtype: Any, merge: bool) -> Network:
    if source.adapter is None:
        return _load_base(source, labels, dtype)
    network = _attach(_load_base(source, labels, torch.float32 if merge else dtype), source, labels)
    return network.merge_and_unload() if merge else network


def _load_base(source: ModelSource, labels: int | None, dtype: Any) -> Any:
    loader, options = transformers.AutoModelForCausalLM, {}
    if labels is not None:
        loader, options = transformers.AutoModelForSequenceClassification, {"num_labels": labels}
    try:
        model, report = loader.from_pretrained(
            source.base,
            dtype=dtype,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load the model {source.base}: {first_line(error)}") from None

    missing = set(report["missing_keys"])
    if "score.weight" in missing and (source.labels is None or source.adapter):
        # A new head starts at zero, so the first scores are not noise. An adapter may replace it.
        torch.nn.init.zeros_(model.score.weight)
        missing.remove("score.weight")
    if missing:
        raise UserError(f"{source.base} lacks weights that its config needs: {_some(missing)}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA cannot cap its scores
    return model


def _task(labels: int | None) -> str:
    return "CAUSAL_LM" if labels is None else "SEQ_CLS"


def _add_lora(model: Any, tuning: TuningSettings, labels: int | None) -> Network:
    config = peft.LoraConfig(
        task_type=_task(labels),
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        lora_dropout=tuning.lora_dropout,
        target_modules=_targets(model, tuning.lora_target),
    )
    return peft.get_peft_model(model, config)


def _targets(model: Any, wanted: tuple[str, ...]) -> str | list[str]:
    if wanted in (("all",), ("all-linear",)):
        return "all-linear"
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D)
        and name.startswith(f"{model.base_model_prefix}.")
    ]
    # PEFT is content if any one target matches.
    unmatched = [t for t in wanted if not any(f".{name}".endswith(f".{t}") for name in layers)]
    if unmatched:
        known = sorted({name.rpartition(".")[2] for name in layers})
        raise UserError(
            f"`lora_target` {', '.join(unmatched)} matches no layer. "
            f"Use `all`, or some of: {', '.join(known)}."
        )
    return list(wanted)


def _attach(model: Any, source: ModelSource, labels: int | None) -> Network:
    """Load the source's adapter, and insist on every key, where PEFT would only warn."""
    try:
        config = peft.PeftConfig.from_pretrained(source.adapter)
        config.task_type, config.inference_mode = _task(labels), False
        network = peft.get_peft_model(model, config)
        stored = peft.load_peft_weights(source.adapter, device="cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load the adapter {source.adapter}: {first_line(error)}") from None

    expected = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
    if source.labels is None:  # a reward model starts from this language model, with a new head
        stored |= {key: value for key, value in expected.items() if key.endswith(".score.weight")}
    shapes = [{key: value.shape for key, value in keys.items()} for keys in (expected, stored)]
    if unmatched := {key for key, _ in shapes[0].items() ^ shapes[1].items()}:
        raise UserError(
            f"The adapter {source.adapter} does not fit {source.base}. These weights are missing, "
            f"unknown or of another shape: {_some(unmatched)}."
        )
    peft.set_peft_model_state_dict(network, stored)
    return network


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
