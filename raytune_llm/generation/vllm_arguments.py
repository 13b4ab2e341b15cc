"""What vLLM can take, and the arguments that it starts with."""

import logging
from typing import Any

import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import UserError
from raytune_llm.memory.estimate import (
    USABLE,
    Device,
    ModelSize,
    Sampling,
    cache_bytes,
    weight_bytes,
)
from raytune_llm.memory.need import GIB, PROCESS, USUAL_REQUEST
from raytune_llm.memory.shape import ModelShape
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.parts import is_composite
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import typed

log = logging.getLogger(__name__)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has kernels for
_SERVED_SLOTS, _SERVED_RANK = 8, 64  # for adapters that come with requests
_WHAT_FITS = -1  # as `max_model_len`: the model's context, or less if the cache holds less
_PAGE_SLACK = 1024  # tokens; vLLM fills whole pages, which in a hybrid model are large
_STATES_OF_A_SEQUENCE = 4  # in a hybrid model: its own, snapshots, and vLLM's empty page


def check_for_vllm(source: ModelSource, tuning: TuningSettings | None, min_length: int) -> None:
    if source.quantization or source.dequantized:
        raise UserError(
            "vLLM cannot use bitsandbytes' weights. Leave `quantization_bit` out, and merge "
            "an adapter that was trained on them with `raytune-llm export`."
        )
    if tuning and (tuning.finetuning_type not in ("lora", "full") or tuning.add_tokens):
        raise UserError("vLLM samples only for lora or full tuning, without `add_tokens`.")
    if tuning and not tuning.makes_adapter and source.dequantized_format:
        raise UserError(
            f"vLLM keeps {source.base} as {source.dequantized_format}, and so cannot take "
            "trained weights. Start from the copy that `raytune-llm export` writes."
        )
    if min_length > (unscaled := unscaled_length(source) or min_length):
        raise UserError(
            f"This model's RoPE changes for sequences of over {unscaled} tokens, and vLLM does not "
            f"follow that. A prompt with its completion may have {min_length}. Shorten them, or "
            "use the default `infer_backend`."
        )


def engine_arguments(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None,
    min_length: int,
    rank: int,
) -> dict[str, Any]:
    """`rank` is that of the model's own adapters together, and 0 if it has none."""
    given, sequences = typed(settings.vllm_config), settings.sequences(hardware.is_gpu)
    arguments: dict[str, Any] = {
        "model": source.base.folder(),  # vLLM's own download of weights sends no token
        "config_format": "hf",  # Mistral's repositories have a second one
        "hf_overrides": source.config_changes,
        "trust_remote_code": source.settings.trust_remote_code,
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # each request has all of its settings
        "max_model_len": min_length or unscaled_length(source) or _WHAT_FITS,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": max(settings.chunk(hardware.is_gpu), sequences),
        "max_logprobs": 128,
        "logprobs_mode": "raw_logprobs",
        "disable_log_stats": True,
        "worker_extension_cls": "raytune_llm.generation.vllm_worker.WorkerExtension",
    }
    if tuning and not tuning.makes_adapter:
        arguments["weight_transfer_config"] = {"backend": "raytune_llm"}
    if is_composite(config := source.load_config()):
        # The towers' processors would need the tokenizer, and the trainer sends no tower's weights.
        overrides = _at_text_config(config, source.config_changes)
        arguments |= {"language_model_only": True, "hf_overrides": overrides}
    arguments |= _lora_arguments(rank, serves_adapters=not tuning and "enable_lora" in given)
    model = ModelSize.of(source)
    if "enable_lora" in arguments and model.shape.total("experts"):
        arguments["max_expert_lora_rank"] = _LORA_RANKS[0]  # we send no adapter of experts
    if hardware.is_gpu:
        arguments |= _gpu_arguments(model, settings, hardware, arguments | given)
    return arguments | given


def unscaled_length(source: ModelSource) -> int | None:
    """The length above which the model's RoPE changes, if it does.

    transformers goes by each sequence's length. vLLM gives every sequence LongRoPE's long factors
    if any may need them, and has dynamic RoPE only up to the unscaled length.
    """
    config = source.load_config().get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    is_dynamic = rope.get("rope_type") == "dynamic" and "alpha" not in rope
    return config.max_position_embeddings if is_dynamic else None


def _at_text_config(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes, nested as the language model's config is in `config`."""
    text = config.get_text_config()
    for name in config.sub_configs if changes and text is not config else ():
        if (part := getattr(config, name)) and part.get_text_config() is text:
            return {name: _at_text_config(part, changes)}
    return changes


def _lora_arguments(rank: int, serves_adapters: bool) -> dict[str, Any]:
    """vLLM allocates every slot at the highest rank when it starts."""
    slots, rank = (_SERVED_SLOTS, max(rank, _SERVED_RANK)) if serves_adapters else (1, rank)
    if not rank:
        return {}
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}, and not {rank}.")
    highest = min(size for size in _LORA_RANKS if size >= rank)
    return {"enable_lora": True, "max_loras": slots, "max_lora_rank": highest}


def _gpu_arguments(
    model: ModelSize, settings: SamplerSettings, hardware: Hardware, arguments: dict[str, Any]
) -> dict[str, Any]:
    total = torch.cuda.get_device_properties(hardware.device).total_memory
    length, device = arguments["max_model_len"], Device(True, arguments["dtype"], 1, None)
    length = length if isinstance(length, int) and length > 0 else USUAL_REQUEST
    # The estimate is the one that placed the replica.
    need = model.need(device, length, Sampling(settings, length, 1, length))
    weights = weight_bytes(model.shape, model.quantized, device)

    placed: dict[str, Any] = {}
    if hardware.gpus > 1:
        # In a placement group, vLLM would ask Ray for the GPUs that this process already holds.
        placed = {"tensor_parallel_size": int(hardware.gpus), "distributed_executor_backend": "mp"}
    elif hardware.device.index:
        # A worker sees the GPUs of all workers on its node, and vLLM would take the first.
        placed = {"device_ids": [hardware.device.index]}
    if hardware.gpus >= 1:
        # The plan may fill more than the usual part. vLLM's fraction must be free when it starts,
        # beside this process and its own.
        planned = need._replace(weights=weights).on_each(int(hardware.gpus)) - PROCESS
        fraction = max(USABLE, min(planned, total - 2 * PROCESS) / total)
        return placed | {"gpu_memory_utilization": fraction}

    # On a shared GPU, vLLM would count what the others allocate meanwhile as its own.
    share = arguments.get("gpu_memory_utilization") or hardware.gpus
    left = share * total - need._replace(cache=0).on_each()
    cache = _size_cache(model.shape, device, length, left, arguments)
    # With the cache's size given, the fraction is only compared with what is free at the start.
    fraction = min((weights + arguments.get("kv_cache_memory_bytes", cache)) / total, 1)
    return placed | {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": fraction}


def _size_cache(
    shape: ModelShape, device: Device, length: int, left: float, arguments: dict[str, Any]
) -> int:
    """What the adapters leave of the bytes `left` in a share, but at least one long sequence."""
    if left < (one := cache_bytes(shape, device, length, 1)):
        log.warning(
            "vLLM's share of the GPU is %.1f GiB too small, so its cache holds only one sequence "
            "of %d tokens. Raise its `num_gpus`.",
            (one - left) / GIB,
            length,
        )
    # In a mixture of experts, nearly all of a slot is theirs.
    rank = arguments.get("max_expert_lora_rank") or arguments.get("max_lora_rank", 0)
    slots = arguments.get("max_loras", 0) * rank * shape.total("sides") * device.itemsize
    least = cache_bytes(shape, device, length + _PAGE_SLACK, _STATES_OF_A_SEQUENCE)
    return int(max(left - slots, least))
