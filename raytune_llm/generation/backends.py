"""Making a sampler, on the engine that `infer_backend` names."""

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.generation.vllm_engine import VllmEngine
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.kernels import use_flash_for_sampling
from raytune_llm.models.loading import cast, load_frozen, load_trainable
from raytune_llm.models.source import ModelSource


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
    tokenizer = source.tokenizer.load().backend_tokenizer
    if settings.infer_backend == "vllm":
        return LocalSampler(VllmEngine(source, settings, hardware, tuning, at_least), tokenizer)
    if tuning:
        network = cast(load_trainable(source, tuning, hardware).requires_grad_(False), hardware)
    else:
        network = load_frozen(source, hardware)
    engine = BatchingEngine(network, settings, source.positions, at_least, hardware.gpus or 1)
    use_flash_for_sampling(engine.runner.model, source.settings, hardware, engine.runner.is_flat)
    return LocalSampler(engine, tokenizer)
