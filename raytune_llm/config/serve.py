"""Configs of the commands that generate with a model: `serve`, `chat` and `infer`."""

from dataclasses import dataclass
from typing import Any

from raytune_llm.config.cluster import DeploymentSettings
from raytune_llm.config.data import SourceSettings, TemplateSettings
from raytune_llm.config.model import ModelSettings, check_bits, check_model
from raytune_llm.config.option import Unused, changed, option, warn_of_unused
from raytune_llm.config.paths import output_path, user_path
from raytune_llm.config.preference import ReferenceSettings
from raytune_llm.config.rewards import RewardModelSettings
from raytune_llm.config.sampling import (
    GenerationSettings,
    SamplerSettings,
    check_generation,
    check_sampler,
)
from raytune_llm.errors import UserError

API_KEY_VARIABLE = "RAYTUNE_LLM_API_KEY"


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    served_model_name: str | None = option(
        None, help="Name of the model in API requests (default: its id, or its folder's name)."
    )
    adapters: dict[str, str] = option(
        {}, help="Further LoRA adapters to serve on the same base model, as name: folder."
    )


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    host: str = option("127.0.0.1", help="Address that the API listens on.", min_length=1)
    port: int = option(8000, help="Port that the API listens on.", ge=1, le=65535)
    api_key: str | None = option(
        None,
        help="Bearer token for every route but /health. Required on any address but loopback "
        f"(default: {API_KEY_VARIABLE}).",
        secret=True,
    )
    allowed_origins: tuple[str, ...] = option((), help="Web origins that may call the API (CORS).")
    adapter_dir: str | None = option(
        None, help="Folder from which adapters may be loaded while serving."
    )
    max_queued_requests: int = option(
        256, help="Maximum requests running or waiting; further ones get status 429.", ge=1
    )
    shutdown_timeout: float = option(
        60.0,
        help="Seconds that running requests get after Ctrl-C or SIGTERM; then they end with "
        "status 503.",
        ge=0,
    )
    max_body_bytes: int = option(
        2**22,
        help="Maximum size of a request's body, apart from images; a larger one gets status 413.",
        ge=1,
    )
    max_image_bytes: int = option(
        2**25, help="Further bytes that a request's body may have for its images' data URIs.", ge=0
    )
    max_request_pixels: int = option(
        64_000_000, help="Maximum pixels of all of a request's images, before resizing.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device_memory: float | None = option(
        None,
        help="Memory of each GPU, in GiB, that the placement is chosen for (default: the "
        "device's own).",
        gt=0,
    )


@dataclass(frozen=True, kw_only=True)
class ReplicaSettings(DeviceSettings):
    seed: int = option(
        42, help="Random seed of sampling, and of a benchmark's few-shot examples.", ge=0, lt=2**32
    )
    num_workers: int | None = option(
        None,
        help="Number of model replicas (default: as many as the GPUs hold and the rows keep busy, "
        "or one on all the cores).",
        ge=1,
    )


@dataclass(frozen=True, kw_only=True)
class InferSettings(ReplicaSettings):
    output_file: str = option(help="JSONL file that the completions are written to.", min_length=1)
    overwrite_output_file: bool = option(False, help="Replace `output_file` if it exists.")
    response_format: dict[str, Any] = option(
        {}, help="JSON that each answer must be, as the API's `response_format`."
    )
    structured_outputs: dict[str, Any] = option(
        {}, help="What each answer must fit: one of `json` (a schema), `regex` and `choice`."
    )


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig:
    """The sections needed to load a model and generate with it."""

    model: ModelSettings
    chat: TemplateSettings
    generation: GenerationSettings
    sampler: SamplerSettings


@dataclass(frozen=True, kw_only=True)
class ServeConfig(GeneratorConfig):
    served: AdapterSettings
    reward: RewardModelSettings
    ref: ReferenceSettings
    api: ApiSettings
    serving: DeploymentSettings
    device: DeviceSettings


@dataclass(frozen=True, kw_only=True)
class InferConfig(GeneratorConfig):
    data: SourceSettings
    infer: InferSettings


def check_generator(config: GeneratorConfig) -> None:
    check_bits(config)
    if config.generation.num_beams > 1 and config.sampler.infer_backend == "vllm":
        raise UserError("`num_beams` cannot be used with vLLM.")
    unused = check_model(config.model) | check_sampler(config.sampler)
    warn_of_unused(unused | check_generation(config.generation))


def check_infer(config: InferConfig) -> None:
    if not config.data.dataset:
        raise UserError("`dataset` is required: the rows to generate responses to.")
    if "://" in config.infer.output_file:
        raise UserError("`output_file` cannot be a URI. Give a path on a disk.")
    output_path("output_file", config.infer.output_file)
    check_generator(config)


def check_serving(config: ServeConfig) -> None:
    check_generator(config)
    if (folder := config.api.adapter_dir) and not user_path(folder).is_dir():
        raise UserError(f"`adapter_dir` {user_path(folder)} is not a folder.")
    unused: Unused = {}
    if not config.reward.reward_model:
        keys = changed(config.reward) + changed(config.serving.deployments, "reward")
        unused |= dict.fromkeys(keys, "`reward_model` is not set")
    if not config.ref.is_own_model:
        keys = changed(config.ref) + changed(config.serving.deployments, "reference")
        unused |= dict.fromkeys(keys, "`ref_model` is not set")
    for name, role in vars(config.serving.deployments).items():
        if name in ("teacher", "functions") and changed(role):
            raise UserError(f"`deployments.{name}` is for training.")
        if role.local:
            raise UserError(f"`deployments.{name}.local` is for training. A server has no workers.")
        if role.fewest == role.most and changed(role, "target_"):
            unused[f"deployments.{name}.target_requests"] = "`num_replicas` is not a range"
    warn_of_unused(unused)
