"""`raytune-llm export`: merge adapters into a plain transformers model, and check its logits."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from raytune_llm.config.commands import ExportConfig
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Upload
from raytune_llm.models.base import find_fp32, load_base
from raytune_llm.models.find import find_model, with_rope_scaling
from raytune_llm.models.hardware import Hardware, cast, fp32_weights, keep_in_fp32, tolerance
from raytune_llm.models.loading import with_adapters
from raytune_llm.models.origin import MARKS_OF_A_MODEL, ORIGIN_FILE, Origin, model_card
from raytune_llm.models.quantization import dequantize
from raytune_llm.models.saving import Saver
from raytune_llm.models.source import ModelSource
from raytune_llm.models.unused import set_aside_unused
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_MAX_ROUNDING_LOSS = 0.03  # of the update's effect on the logits, for the base's dtype to be kept
_CONVERSATION = [
    {"role": "user", "content": "Who are you, and what is 17 + 25?"},
    {"role": "assistant", "content": "I am a language model. The sum is 42."},
]


class _Merge(NamedTuple):
    """What the saved model is checked against."""

    expected: Tensor  # the logits of the base with its adapters
    effect: float  # how far those adapters move them
    update: float  # the smaller of that and how far the last adapter alone moves them
    dtype: torch.dtype
    is_upcast: bool  # whether it was saved in float32, which the base is not stored in


def export_model(config: ExportConfig) -> dict[str, float]:
    transformers.logging.disable_progress_bar()
    settings, folder = config.export, Location.of(config.export.export_dir)
    trained = with_rope_scaling(find_model(config.model))
    if trained.stored_quantization not in (None, "bitsandbytes"):
        raise UserError(
            f"{trained.base} is stored as {trained.stored_quantization}, and cannot be merged "
            "into. Use the adapter beside it."
        )
    source = trained.for_merging()
    template = load_template(source.tokenizer, config.chat)
    gguf = None
    if settings.export_gguf:
        from raytune_llm.models.gguf.export import GgufExport  # it needs an extra

        gguf = GgufExport(settings.export_gguf.lower(), settings.llama_cpp_dir, source, template)

    with _staged(folder) as staging:
        upload = None
        if settings.push_to_hub and settings.hub_model_id:
            upload = Upload(
                settings.hub_model_id, settings.hub_private_repo, config.model.hf_hub_token
            )
        ids = _probe(template, source)
        besides = gguf.bytes_per_weight if gguf else 0
        merge = _merge(source, template, ids, staging, settings.export_size, besides)
        saved = partial(_load, find_model(config.model.of_another(str(staging))), merge.dtype)
        found = _logits(saved(), ids)
        gaps = {"gap": _gap(found, merge.expected), "adapter_effect": merge.effect}
        _check_logits(found, merge)
        if trained.quantization:
            model = with_adapters(_load(trained, merge.dtype), trained.adapters, keep_last=True)
            gaps["gap_to_quantized"] = _gap(found, _logits(model, ids))
            del model
        text = _describe(source, gaps, merge)
        if gguf:
            model = saved()
            report, figures = gguf.write(model, partial(_logits, model), staging, folder.last_part)
            text, gaps = f"{text}\n{report}", gaps | figures
        card = model_card(
            folder.last_part, source.base, "transformers", filter(None, [source.stage]), text, gaps
        )
        (staging / "README.md").write_text(card, encoding="utf-8")
    log.info("%s\nSaved to %s.", text, folder)
    if upload:
        upload.send(Path(folder.name))
        log.info("Uploaded to %s.", upload.url)
    return gaps


def _probe(template: ChatTemplate, source: ModelSource) -> Tensor:
    """A short conversation, and the vocabulary's last token, which is where a new one would be."""
    last = template.tokenizer.get_vocab_size() - 1
    known = source.base_config["vocab_size"] > last or source.tokenizer.repo != source.base
    return torch.tensor([[last] * known + template.encode(template.render(_CONVERSATION))[-63:]])


def _load(source: ModelSource, dtype: torch.dtype) -> Any:
    return load_base(source, source.labels, dtype, _CPU)


def _merge(
    source: ModelSource,
    template: ChatTemplate,
    ids: Tensor,
    folder: Path,
    shard_gb: float,
    besides: float,
) -> _Merge:
    """Saves the merged model: unless a dtype is set, in the base's own if that keeps the update.

    `besides` is how many bytes for each weight other files will take on the disk.
    """
    is_auto = source.settings.torch_dtype == "auto"
    dtype = getattr(torch, source.stored_dtype if is_auto else source.settings.torch_dtype)
    chooses = is_auto and bool(source.adapters)
    model = _load(source, torch.float32 if chooses else dtype)
    if source.stored_quantization:
        model = dequantize(model)
    keep_in_fp32(model, find_fp32(source, source.labels, dtype))
    _require_disk_space(model, dtype.itemsize + besides, folder)

    before = before_last = _logits(model, ids)
    if earlier := source.adapters[:-1]:
        before_last = _logits(model := with_adapters(model, earlier, keep_last=False), ids)
    expected = _logits(model := with_adapters(model, source.adapters[-1:], keep_last=True), ids)
    if source.adapters:
        model = model.merge_and_unload()
    effect = _gap(expected, before)
    update = min(effect, _gap(expected, before_last))  # a short last stage counts by itself
    loses_update = (
        chooses and _gap(_logits(model, ids, dtype), expected) > _MAX_ROUNDING_LOSS * update
    )
    upcasts = loses_update and dtype != torch.float32
    dtype = torch.float32 if upcasts else dtype

    model = cast(model.requires_grad_(False), Hardware(_CPU, dtype))
    set_aside_unused(model, source)
    saver = Saver(model, source, template, source.stage)
    saver.save(saver.frozen_weights(), folder, max_shard_size=int(shard_gb * 1e9))
    keeps = upcasts or (source.holds_fine_update and dtype == torch.float32)
    Origin(source.stage, holds_fine_update=keeps).write(folder)
    return _Merge(expected, effect, update, dtype, upcasts)


def _require_disk_space(model: Any, bytes_per_weight: float, folder: Path) -> None:
    """Fail early if the disk cannot hold even the weights."""
    needed, free = model.num_parameters() * bytes_per_weight, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The export needs {needed / 1e9:.3g} GB, and the disk of {folder.parent} has "
            f"{free / 1e9:.3g} GB left. Free some space, or choose another `export_dir`."
        )


@torch.no_grad()
def _logits(model: Any, ids: Tensor, rounded_to: torch.dtype | None = None) -> Tensor:
    """Computed in fp32, so that only the weights can differ. A layer is upcast while it runs."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    inside = {id(weight) for layer in layers for weight in layer.parameters()}
    kept = set(map(id, fp32_weights(model).values()))

    @contextmanager
    def upcast(weights: Iterable[Tensor]) -> Iterator[None]:
        narrow = [(weight, weight.data) for weight in weights if weight.is_floating_point()]
        for weight, stored in narrow:
            is_rounded = rounded_to is not None and id(weight) not in kept
            weight.data = (stored.to(rounded_to) if is_rounded else stored).float()
        yield
        for weight, stored in narrow:
            weight.data = stored

    with ExitStack() as running, ExitStack() as stack:
        stack.enter_context(upcast(w for w in model.parameters() if id(w) not in inside))

        def upcast_layer(layer: Any, _: Any) -> None:
            running.enter_context(upcast(layer.parameters()))

        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(upcast_layer))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close()))
        return model.eval()(input_ids=ids, use_cache=False).logits


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def _check_logits(found: Tensor, merge: _Merge) -> None:
    gap = _gap(found, merge.expected)
    relative = float((found - merge.expected).norm() / merge.expected.norm())
    # A reward can lie near 0, where a relative gap says nothing.
    if not (relative <= tolerance(merge.dtype) or gap <= tolerance(merge.dtype)):
        raise UserError(
            f"The merged model's logits are up to {gap:.3g} away from those of the base "
            "with its adapter, so nothing was written. Try `torch_dtype: float32`."
        )
    if merge.dtype != torch.float32 and gap > merge.update / 2 > 0:
        log.warning("Rounding has changed much of the update. Leave `torch_dtype` out to keep it.")


def _describe(source: ModelSource, gaps: dict[str, float], merge: _Merge) -> str:
    was_quantized = source.dequantized or source.is_quantized or source.dequantized_format
    kind = "dequantised" if was_quantized else "original"
    count = len(source.adapters)
    state = "only dequantised" if was_quantized else "as they were"
    lines = [f"`{source.name}` has no adapter, so its weights are {state}."]
    if count:
        lines = [
            f"Merged {count} adapter(s) into the {kind} weights of `{source.base}`.",
            f"On a short conversation, the logits are within {gaps['gap']:.2g} of the base with "
            f"the adapter, which moves them by up to {gaps['adapter_effect']:.2g}.",
        ]
    if "gap_to_quantized" in gaps:
        lines.append(f"They are within {gaps['gap_to_quantized']:.2g} of the quantised model's.")
    if merge.is_upcast:
        lines.append(
            f"The weights are in float32, because {source.stored_dtype} would round away part of "
            "the update. Load them as they are."
        )
    if source.value_head:
        lines.append("A classifier's head has no bias, so all scores lack the value head's.")
    return "\n".join(lines)


@contextmanager
def _staged(folder: Location) -> Iterator[Path]:
    """A staging folder that becomes `folder` at the end. An unwritable target fails on entering."""
    if folder.contents() or folder.read(0, 1):
        raise UserError(f"`export_dir` {folder} is not empty. Choose a new folder.")
    if not folder.is_local:  # its staging folder is on this disk
        (folder / ORIGIN_FILE).write(b"")
        (folder / ORIGIN_FILE).remove()
    target = Location(str(Path(folder.name).resolve())) if folder.is_local else folder
    with target.creating(last=MARKS_OF_A_MODEL) as staging:
        yield staging
