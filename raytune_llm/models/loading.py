"""Loading a network, to run or to train: the base, its adapters in order, then the tuner."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError
from raytune_llm.models.adapters import Network, attach, keep_activation_dtype, unwrap
from raytune_llm.models.base import (
    BaseModelCache,
    find_fp32,
    leaves_base_alone,
    load_base,
    load_meta_model,
)
from raytune_llm.models.hardware import Hardware, cast, keep_in_fp32
from raytune_llm.models.kernels import choose_kernels
from raytune_llm.models.lineage import Adapter
from raytune_llm.models.lora import fuse_lora, only_adds, unload_unrounded
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import tune

log = logging.getLogger(__name__)

# While its context is open, transformers spreads each weight over the workers as it reads it.
# It takes the dtype that is wanted and what stays in fp32, and gives the dtype to load in.
Sharding = Callable[[torch.dtype, Mapping[str, Tensor]], AbstractContextManager[torch.dtype]]


def load_frozen(source: ModelSource, hardware: Hardware, *, merge: bool = False) -> Network:
    """A model for inference.

    Its last adapter stays apart unless `merge` is set: added to 16-bit weights, most of a small
    update would be rounded away.
    """
    dtype = torch.float32 if merge and source.adapters else hardware.dtype
    model = load_base(source, source.labels, dtype, hardware.device, hardware.gpus > 1)
    keep_in_fp32(model, find_fp32(source, source.labels, hardware.dtype))
    network = with_adapters(model, source.adapters, keep_last=not merge, unrounded=True)
    choose_kernels(unwrap(network), source.settings, hardware)
    fuse_lora(network)
    keep_activation_dtype(network)
    return cast(network.requires_grad_(False), hardware).eval()


def load_trainable(
    source: ModelSource,
    tuning: TuningSettings,
    hardware: Hardware,
    *,
    labels: int | None = None,
    sharding: Sharding | None = None,
    kept: BaseModelCache | None = None,
) -> Network:
    """A model for an engine to place. Its trainable weights may be wider than the arithmetic."""
    dtype = hardware.dtype
    load = kept.load if kept and not sharding and leaves_base_alone(source, tuning) else load_base
    if kept and load is load_base:
        kept.forget()
    if sharding and (reason := _needs_whole_weights(source, tuning)):
        log.warning("Each worker loads the whole model before it is sharded, to %s.", reason)
        sharding = None
    # Weights that are trained themselves keep all the precision that they have.
    if not tuning.makes_adapter and (
        source.adapters or getattr(torch, source.stored_dtype) != dtype
    ):
        dtype = torch.float32
    if tuning.finetuning_type == "freeze" and dtype == torch.float32 != hardware.dtype:
        log.warning(
            "The frozen weights are saved as they are computed with, in %s.", hardware.dtype
        )
    in_fp32 = find_fp32(source, labels, hardware.dtype)
    with sharding(dtype, in_fp32) if sharding else nullcontext(dtype) as dtype:
        # How much randomness loading takes depends on the sharding. The adapter must not.
        with torch.random.fork_rng():
            model = load(source, labels, dtype, hardware.device)
        keep_in_fp32(model, in_fp32)
        network = _tuned(model, source, tuning)
    choose_kernels(unwrap(network), source.settings, hardware)
    fuse_lora(network)
    keep_activation_dtype(network)
    return network


def check_on_meta_model(source: ModelSource, tuning: TuningSettings, labels: int | None) -> None:
    """Find a target or an adapter that does not fit, before any weights are read."""
    for adapter in source.adapters:
        attach(load_meta_model(source, labels), adapter)
    if not source.continues_adapter(tuning):
        tune(load_meta_model(source, labels), source, replace(tuning, init_lora_weights="default"))


def with_adapters(
    model: Any, adapters: Sequence[Adapter], *, keep_last: bool, unrounded: bool = False
) -> Network:
    """Merged in order, but for a last one that is kept.

    `unrounded` is for a model that is only run, or given a plain LoRA: see `unload_unrounded`.
    """
    for number, adapter in enumerate(adapters, 1):
        model = attach(model, adapter)
        if keep_last and number == len(adapters):
            break
        stays_apart = unrounded and all(map(only_adds, adapters[number:]))
        model = unload_unrounded(model) if stays_apart else model.merge_and_unload()
    return model


def _tuned(model: Any, source: ModelSource, tuning: TuningSettings) -> Network:
    continues = source.continues_adapter(tuning)
    unrounded = continues or only_adds(tuning)
    network = with_adapters(model, source.adapters, keep_last=continues, unrounded=unrounded)
    if continues and getattr(network, "changes_base", False):
        raise UserError(
            f"{source.name} also holds the base's embeddings or head, which a continued adapter "
            "would lose. Set `create_new_adapter`."
        )
    return network if continues else tune(network, source, tuning)


def _needs_whole_weights(source: ModelSource, tuning: TuningSettings) -> str | None:
    continues = source.continues_adapter(tuning)
    kept = source.adapters[-1].config if continues else {}
    init = str(kept.get("init_lora_weights", tuning.init_lora_weights))
    reasons = {
        "merge adapters": len(source.adapters) > continues,
        "train new tokens": tuning.add_tokens or kept.get("trainable_token_indices"),
        f"start {tuning.finetuning_type}": tuning.finetuning_type not in ("lora", "freeze", "full"),
        "read a value head": source.value_head,
        "start DoRA": kept.get("use_dora", tuning.use_dora),
        f"start {init}": init.startswith(("pissa", "olora", "mica")),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
