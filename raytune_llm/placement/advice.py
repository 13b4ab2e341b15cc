"""The changes of a run's config that save memory, from the smallest up."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.train_config import check_training
from raytune_llm.errors import UserError
from raytune_llm.memory.sizes import BITS_OF_ROLES, Keys, RunSizes

ALTERS_RESULT = 100  # a change that costs this much trains another model


class Change(NamedTuple):
    """A key with the value None is one that the user has set, and the planner should choose."""

    cost: int  # in speed or in quality, only for ranking
    keys: Keys


def changes(sizes: RunSizes, can_quantize: bool) -> Iterator[tuple[Change, RunSizes]]:
    """Each valid combination, the empty one first, with the sizes that it gives."""
    alternatives = ([Change(0, {}), *each] for each in _alternatives(sizes, can_quantize))
    for parts in sorted(product(*alternatives), key=lambda parts: sum(p.cost for p in parts)):
        keys = {key: value for part in parts for key, value in part.keys.items()}
        with suppress(UserError):
            check_training((other := sizes.changed(keys)).config)
            yield Change(sum(part.cost for part in parts), keys), other


def lean_sampler(settings: SamplerSettings, longest: int) -> Keys:
    """Smaller batches and a smaller cache, which give the same samples more slowly."""
    keys = {"max_num_seqs": 16, "prefill_chunk_size": 1024}
    if settings.infer_backend != "vllm":
        keys["kv_cache_tokens"] = max(longest, 4096)
    return {key: n for key, n in keys.items() if n < (getattr(settings, key) or math.inf)}


def as_flags(keys: Keys) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in keys.items())


def _alternatives(sizes: RunSizes, can_quantize: bool) -> Iterator[list[Change]]:
    """A combination takes at most one change from each list."""
    config, estimate = sizes.config, sizes.estimate
    cluster, is_gpu = config.cluster, estimate.device.is_gpu
    if config.batch.max_tokens_per_pass:
        yield [Change(1, {"max_tokens_per_pass": None})]
    if not estimate.uses_checkpointing:
        yield [Change(2, {"gradient_checkpointing": True})]

    presets = {"zero2": 3, "zero3": 5} | (
        {"zero2_offload": 9, "zero3_offload": 12} if is_gpu else {}
    )
    yield [Change(cost, {"deepspeed": name}) for name, cost in presets.items()]

    lighter: Keys = {} if config.tuning.makes_adapter else {"finetuning_type": "lora"}
    if config.tuning.lisa_activated_layers:
        lighter["lisa_activated_layers"] = 0
    tunings = [Change(ALTERS_RESULT + 50, lighter)] * bool(lighter)
    if can_quantize and not (estimate.quantized and estimate.quantized.bits == 4):
        cost = ALTERS_RESULT + 10 + sum(each.cost for each in tunings)
        tunings.append(Change(cost, lighter | {"quantization_bit": 4}))
    yield tunings
    if is_gpu:
        yield from _for_other_models(sizes)
        if estimate.device.dtype == "float32":  # by default only on a GPU that lacks bfloat16
            narrow = "float16" if config.model.torch_dtype == "auto" else "bfloat16"
            yield [Change(ALTERS_RESULT, {"torch_dtype": narrow})]
        if cluster.num_workers:
            yield [Change(3, {"num_workers": None})]
        if cluster.resources_per_worker.get("GPU") and (cluster.most_workers or 1) == 1:
            yield [Change(2, {"resources_per_worker.GPU": None})]


def _for_other_models(sizes: RunSizes) -> Iterator[list[Change]]:
    config, others = sizes.config, sizes.estimate.others
    if isinstance(config, OnlineConfig) and config.samplers:
        lean = lean_sampler(config.sampler, config.max_sequence_tokens)
        unset = [Change(1, {"kv_cache_tokens": None})] * bool(config.sampler.kv_cache_tokens)
        yield [*unset, Change(10, lean)]
    if isinstance(config, OnlineConfig) and config.samplers and not config.overlaps:
        asleep: Keys = {} if config.offloading.sampler.frees_weights else {"sleep_level": 1}
        away = asleep | {"offload_model": True}
        away |= {} if config.tuning.makes_adapter else {"offload_optimizer": True}
        yield [Change(4, asleep), Change(7, away)]
    if "teacher" in config.roles and not config.teacher.is_offloaded:
        yield [Change(4, {"offload_teacher_model": True})]
    for role, given in config.deployed.items():
        if given.num_gpus == 0:
            continue
        key, own = f"deployments.{role}", []
        if given.num_gpus:
            own.append(Change(1, {f"{key}.num_gpus": None}))
        if given.fewest > 1:
            own += [Change(3 + c.cost, c.keys | {f"{key}.num_replicas": 1}) for c in own]
            own.append(Change(3, {f"{key}.num_replicas": 1}))
        # The initial policy is in the worker already. Other models save only their own process.
        is_free = role == "reference" and not others[role]
        yield [*own, Change(2 if is_free else 6, {f"{key}.local": True})]
    if not isinstance(config, OnlineConfig) and config.roles and not config.deployed:
        yield [Change(3, {"deployments.reference.local": False})]
    for role in ("reward", "reference"):
        if any(not model.quantized for model in others.get(role, ())):
            yield [Change(ALTERS_RESULT, {BITS_OF_ROLES[role]: 4})]
