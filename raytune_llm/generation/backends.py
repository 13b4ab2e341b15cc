"""Making a sampler, on the engine that `infer_backend` names."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.protocol import Engine
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.generation.vllm_engine import VllmEngine
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.kernels import use_flash_for_sampling
from raytune_llm.models.loading import load_frozen, load_trainable
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)


def load_sampler(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None = None,
    at_least: int = 0,
) -> LocalSampler:
    """With `tuning` it is built as the trainer's network is, so that it can be sent its weights.

    `at_least` is the longest sequence that it must be able to hold.
    """
    is_export = source.holds_fine_update and not (tuning or source.adapters)
    if is_export and source.settings.torch_dtype == "auto":
        log.info("%s runs in float32, since 16 bits would lose part of its update.", source.name)
        hardware = replace(hardware, dtype=torch.float32)
    load = VllmEngine if settings.infer_backend == "vllm" else _load_own
    # OpenMP keeps a team for each thread that has computed. Beside a second one, the sampler's
    # would sleep between operations.
    with ThreadPoolExecutor(1) as brief:
        engine = brief.submit(load, source, settings, hardware, tuning, at_least).result()
    return LocalSampler(engine, source.tokenizer.load().backend_tokenizer)


def _load_own(
    source: ModelSource,
    settings: SamplerSettings,
    hardware: Hardware,
    tuning: TuningSettings | None,
    at_least: int,
) -> Engine:
    if tuning:
        network = cast(load_trainable(source, tuning, hardware).requires_grad_(False), hardware)
    else:
        network = load_frozen(source, hardware)
    engine = BatchingEngine(network, settings, source.positions, at_least, hardware.gpus or 1)
    use_flash_for_sampling(engine.runner.model, source.settings, hardware, engine.runner.is_flat)
    return engine
