"""`raytune-llm export`: a folder that plain transformers loads, compared with its source."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from raytune_llm.config.export import ExportConfig
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError
from raytune_llm.hub.upload import Upload
from raytune_llm.models.base import load_base
from raytune_llm.models.card import model_card
from raytune_llm.models.find import find_model
from raytune_llm.models.loading import with_adapters
from raytune_llm.models.origin import MARKS_OF_A_MODEL
from raytune_llm.models.rope import with_rope_scaling
from raytune_llm.models.saving import Saver
from raytune_llm.models.source import ModelSource
from raytune_llm.models.trunk import tolerance
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_TALK = [
    {"role": "user", "content": "Who are you, and what is 17 + 25?"},
    {"role": "assistant", "content": "I am a language model. The sum is 42."},
]


def export_model(config: ExportConfig) -> dict[str, float]:
    transformers.logging.disable_progress_bar()
    settings, folder = config.export, Location.of(config.export.export_dir)
    trained = with_rope_scaling(find_model(config.model))
    if trained.stored_quantization not in (None, "bitsandbytes"):
        raise UserError(
            f"{trained.base} is stored as {trained.stored_quantization}, and cannot be merged "
            "into. Use the adapter beside it."
        )
    # What a run folder says of its training does not lower the precision of the export.
    source = trained if config.model.quantization_bit else replace(trained, quantization=None)
    template = load_template(source.tokenizer, config.chat)

    with _appearing_whole(folder) as draft:
        upload = None
        if settings.push_to_hub and settings.hub_model_id:
            upload = Upload(
                settings.hub_model_id, settings.hub_private_repo, config.model.hf_hub_token
            )
        ids = _probe(template, source)
        before, expected, dtype = _merge(source, template, ids, draft, settings.export_size)
        found = _reloaded_logits(draft, source, ids)
        gaps = {"gap": _gap(found, expected), "adapter_effect": _gap(expected, before)}
        _judge(gaps, float((found - expected).norm() / expected.norm()), dtype)
        if trained != source:
            model = with_adapters(_load(trained), trained.adapters, keep_last=True)
            gaps["gap_to_quantized"] = _gap(found, _logits(model, ids))
        text = _describe(source, gaps)
        card = model_card(
            folder.last_part, source, "transformers", filter(None, [source.stage]), text, gaps
        )
        (draft / "README.md").write_text(card, encoding="utf-8")
    log.info("%s\nSaved to %s.", text, folder)
    if upload:
        upload.send(Path(folder.name))
        log.info("Uploaded to %s.", upload.url)
    return gaps


def _probe(template: ChatTemplate, source: ModelSource) -> Tensor:
    """A short talk, and the vocabulary's last token, which is where a new one would be."""
    last = template.tokenizer.get_vocab_size() - 1
    known = source.base_config["vocab_size"] > last or source.tokenizer.repo != source.base
    return torch.tensor([[last] * known + template.encode(template.render(_TALK))[-63:]])


def _load(source: ModelSource) -> Any:
    name = source.settings.torch_dtype
    return load_base(
        source, source.labels, getattr(torch, source.stored_dtype if name == "auto" else name), _CPU
    )


def _merge(
    source: ModelSource, template: ChatTemplate, ids: Tensor, folder: Path, shard_gb: float
) -> tuple[Tensor, Tensor, torch.dtype]:
    """Saves the merged model. Gives the logits without and with the adapters, and its dtype."""
    model = _load(source)
    if source.is_quantized:
        model = model.dequantize()
    before = _logits(model, ids)
    model = with_adapters(model, source.adapters, keep_last=True)
    expected = _logits(model, ids)
    if source.adapters:
        model = model.merge_and_unload()
    saver = Saver(model.requires_grad_(False), source, template, source.stage)
    saver.save(saver.frozen_weights(), folder, max_shard_size=int(shard_gb * 1e9))
    return before, expected, model.dtype


def _reloaded_logits(folder: Path, source: ModelSource, ids: Tensor) -> Tensor:
    return _logits(_load(find_model(source.settings.of_another(str(folder)))), ids)


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    """In fp32 arithmetic, so that only the weights can differ. A layer is widened while it runs."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    inside = {id(weight) for layer in layers for weight in layer.parameters()}
    with ExitStack() as running, ExitStack() as stack:
        stack.enter_context(_widened([w for w in model.parameters() if id(w) not in inside]))

        def widen(layer: Any, _: Any) -> None:
            running.enter_context(_widened(list(layer.parameters())))

        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(widen))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close()))
        return model.eval()(input_ids=ids).logits


@contextmanager
def _widened(weights: list[Tensor]) -> Iterator[None]:
    narrow = [(weight, weight.data) for weight in weights if weight.is_floating_point()]
    for weight, stored in narrow:
        weight.data = stored.float()
    yield
    for weight, stored in narrow:
        weight.data = stored


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def _judge(gaps: dict[str, float], relative: float, dtype: torch.dtype) -> None:
    # A reward can lie near 0, where a relative gap says nothing.
    if not (relative <= tolerance(dtype) or gaps["gap"] <= tolerance(dtype)):
        raise UserError(
            f"The merged model's logits are up to {gaps['gap']:.3g} away from those of the base "
            "with its adapter, so nothing was written. Try `torch_dtype: float32`."
        )
    if gaps["gap"] > gaps["adapter_effect"] / 2 > 0:
        log.warning("Rounding has changed much of the update. `torch_dtype: float32` keeps it.")


def _describe(source: ModelSource, gaps: dict[str, float]) -> str:
    kind = "dequantised" if source.is_quantized else "original"
    count = len(source.adapters)
    lines = [f"`{source.name}` has no adapter, so its weights are as they were."]
    if count:
        lines = [
            f"Merged {count} adapter(s) into the {kind} weights of `{source.base}`.",
            f"On a short conversation, the logits are within {gaps['gap']:.2g} of the base with "
            f"the adapter, which moves them by up to {gaps['adapter_effect']:.2g}.",
        ]
    if "gap_to_quantized" in gaps:
        lines.append(
            f"It was trained on a quantised base, and is up to {gaps['gap_to_quantized']:.2g} away "
            "from that. To merge into those weights, set `quantization_bit` as in training."
        )
    return "\n".join(lines)


@contextmanager
def _appearing_whole(folder: Location) -> Iterator[Path]:
    if folder.names() or folder.read(0, 1):
        raise UserError(f"`export_dir` {folder} is not empty. Choose a new folder.")
    target = Location(str(Path(folder.name).resolve())) if folder.is_local else folder
    with target.creating(last=MARKS_OF_A_MODEL) as draft:
        yield draft
