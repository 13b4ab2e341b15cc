"""Loading a network, to run or to train: the base, its adapters in order, then the tuner."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError
from raytune_llm.models.adapters import (
    Network,
    apply_oft_dropout,
    attach,
    keep_activation_dtype,
    unwrap,
)
from raytune_llm.models.base import (
    DIRECT,
    BaseModelCache,
    WeightAccess,
    find_fp32,
    leaves_base_unchanged,
    load_base,
    load_meta_model,
)
from raytune_llm.models.expert_kernel import check_experts
from raytune_llm.models.hardware import Hardware, cast, keep_in_fp32
from raytune_llm.models.kernels import choose_kernels
from raytune_llm.models.lineage import Adapter
from raytune_llm.models.lora import fuse_lora, only_adds, unload_without_rounding
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import apply_freezing, tune
from raytune_llm.models.unused import release_towers, set_aside_unused
from raytune_llm.models.vision import attach_tower

log = logging.getLogger(__name__)


def load_frozen(source: ModelSource, hardware: Hardware, *, merge: bool = False) -> Network:
    """A model for inference.

    Its last adapter stays unmerged unless `merge` is set: added to 16-bit weights, most of a small
    update would be rounded away.
    """
    dtype = torch.float32 if merge and source.adapters else hardware.dtype
    # A model that has yet to be rounded would take twice its room, so `cast` spreads that one.
    is_final = source.is_quantized or (dtype == hardware.dtype and not source.dequantized)
    devices = hardware.spread_over if is_final else []
    model = load_base(source, source.labels, dtype, hardware.device, devices)
    keep_in_fp32(model, find_fp32(source, source.labels, hardware.dtype))
    network = with_adapters(model, source.adapters, keep_last=not merge, unrounded=True)
    release_towers(unwrap(network), source)
    choose_kernels(unwrap(network), source.settings, hardware)
    check_experts(unwrap(network), hardware)
    fuse_lora(network)
    keep_activation_dtype(network)
    attach_tower(unwrap(network.requires_grad_(False)), source)
    return cast(network, hardware).eval()


def load_trainable(
    source: ModelSource,
    tuning: TuningSettings,
    hardware: Hardware,
    *,
    labels: int | None = None,
    access: WeightAccess = DIRECT,
    cache: BaseModelCache | None = None,
) -> Network:
    """A model for an engine to cast and move. Its weights may be in fp32 until then."""
    dtype = hardware.dtype
    # Base weights that are trained load in fp32, so that the masters start unrounded.
    if not tuning.makes_adapter and (
        source.adapters or getattr(torch, source.stored_dtype) != dtype
    ):
        dtype = torch.float32
    if (
        tuning.finetuning_type in ("freeze", "llamapro")
        and dtype == torch.float32 != hardware.dtype
    ):
        log.warning(
            "The frozen weights are saved as they are computed with, in %s.", hardware.dtype
        )
    in_fp32 = find_fp32(source, labels, hardware.dtype)
    if cache and not (access.is_direct and leaves_base_unchanged(source, tuning)):
        cache.forget()
        cache = None
    with access.loading(dtype, in_fp32, _needs_values_to(source, tuning)) as dtype:
        # How much randomness loading uses depends on the engine. The adapter's start must not.
        with torch.random.fork_rng():
            if cache:
                model = cache.load(source, labels, dtype, hardware.device)
            else:
                devices = hardware.spread_over if source.is_quantized else []
                model = load_base(source, labels, dtype, hardware.device, devices, access)
        keep_in_fp32(model, in_fp32)
        network = apply_freezing(_tuned(model, source, tuning, access), source, tuning)
    # Only now, since a tuner must see the towers to leave them out of its targets.
    with torch.random.fork_rng():
        (release_towers if tuning.makes_adapter else set_aside_unused)(unwrap(network), source)
    choose_kernels(unwrap(network), source.settings, hardware)
    check_experts(unwrap(network), hardware, access)
    fuse_lora(network, access)
    keep_activation_dtype(network)
    apply_oft_dropout(network)
    attach_tower(unwrap(network), source, is_sharded=not access.is_direct)
    return network


def tuned_meta_model(source: ModelSource, tuning: TuningSettings, labels: int | None) -> Network:
    """What `load_trainable` would give, on the meta device and not quantised.

    It finds a target or an adapter that does not fit, before any weights are read.
    """
    attached = [attach(load_meta_model(source, labels), each) for each in source.adapters]
    if source.continues_adapter(tuning):
        network = _continued(attached[-1], source)
    else:
        network = tune(load_meta_model(source, labels), source, tuning)
    apply_freezing(network, source, tuning)
    release_towers(unwrap(network), source)
    return network


def with_adapters(
    model: Any,
    adapters: Sequence[Adapter],
    *,
    keep_last: bool,
    unrounded: bool = False,
    access: WeightAccess = DIRECT,
) -> Network:
    """Merge the adapters into the model in order. With `keep_last`, the last stays an adapter.

    `unrounded` keeps LoRAs beside 16-bit weights. It suits a model that is only run, or is given a
    plain LoRA: see `unload_without_rounding`.
    """
    for number, adapter in enumerate(adapters, 1):
        model = attach(model, adapter, access)
        if keep_last and number == len(adapters):
            break
        stays_unmerged = unrounded and all(map(only_adds, adapters[number:]))
        model = unload_without_rounding(model) if stays_unmerged else model.merge_and_unload()
    return model


def _tuned(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess
) -> Network:
    continues = source.continues_adapter(tuning)
    unrounded = continues or only_adds(tuning)
    network = with_adapters(
        model, source.adapters, keep_last=continues, unrounded=unrounded, access=access
    )
    return _continued(network, source) if continues else tune(network, source, tuning, access)


def _continued(network: Network, source: ModelSource) -> Network:
    if getattr(network, "changes_base", False):
        raise UserError(
            f"{source.name} also holds the base's embeddings or head, which a continued adapter "
            "would lose. Set `create_new_adapter`."
        )
    return network


def _needs_values_to(source: ModelSource, tuning: TuningSettings) -> str | None:
    """The step of loading that reads the base's weights, if any. It completes "to ..."."""
    continues = source.continues_adapter(tuning)
    kept = source.adapters[-1].config if continues else {}
    init = str(kept.get("init_lora_weights", tuning.init_lora_weights))
    reasons = {
        "merge adapters": len(source.adapters) > continues,
        f"dequantise {source.dequantized_format}": source.dequantized_format,
        "train new tokens": tuning.add_tokens or kept.get("trainable_token_indices"),
        f"start {tuning.finetuning_type}": tuning.finetuning_type not in ("lora", "freeze", "full"),
        "read a value head": source.value_head,
        "start DoRA": kept.get("use_dora", tuning.use_dora),
        f"start {init}": init.startswith(("pissa", "olora", "mica")),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
