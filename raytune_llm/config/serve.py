"""The configs of the commands that use a model: `serve`, `chat` and `infer`."""

from dataclasses import dataclass

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import option
from raytune_llm.config.preference import ReferenceSettings
from raytune_llm.config.rewards import RewardModelSettings
from raytune_llm.config.sampling import GenerationSettings, SamplerSettings
from raytune_llm.config.settings import DeploymentSettings, TemplateSettings

API_KEY_VARIABLE = "RAYTUNE_LLM_API_KEY"


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    served_model_name: str | None = option(
        None, help="The model's name in requests (default: its id, or its folder's name)."
    )
    adapters: dict[str, str] = option({}, help="More LoRAs on the same base, as name: folder.")


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    host: str = option("127.0.0.1", help="The address to listen on.", min_length=1)
    port: int = option(8000, help="Its port.", ge=1, le=65535)
    api_key: str | None = option(
        None,
        help="The bearer token for every route but /health. Needed on any address but loopback "
        f"(default: {API_KEY_VARIABLE}).",
        secret=True,
    )
    allowed_origins: tuple[str, ...] = option((), help="Web origins that may call the API.")
    adapter_dir: str | None = option(
        None, help="The folder from which adapters may be loaded while serving."
    )
    max_queued_requests: int = option(
        256, help="Requests that may be running or waiting; more get status 429.", ge=1
    )
    max_body_bytes: int = option(2**22, help="A larger request gets status 413.", ge=1)


@dataclass(frozen=True, kw_only=True)
class CopySettings:
    seed: int = option(42, help="Seeds the sampling, and a benchmark's shots.", ge=0, lt=2**32)
    num_workers: int | None = option(
        None, help="Copies of the model (default: one per GPU, or one on all the cores).", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class InferSettings(CopySettings):
    output_file: str = option(help="The JSONL file to write.", min_length=1)
    overwrite_output_file: bool = option(False, help="Replace it if it exists.")


@dataclass(frozen=True, kw_only=True)
class SpeakingConfig:
    model: ModelSettings
    chat: TemplateSettings
    generation: GenerationSettings
    sampler: SamplerSettings


@dataclass(frozen=True, kw_only=True)
class ServeConfig(SpeakingConfig):
    served: AdapterSettings
    reward: RewardModelSettings
    ref: ReferenceSettings
    api: ApiSettings
    serving: DeploymentSettings


@dataclass(frozen=True, kw_only=True)
class InferConfig(SpeakingConfig):
    data: SourceSettings
    infer: InferSettings
