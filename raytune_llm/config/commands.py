"""The config of each command that does not train."""

from dataclasses import dataclass
from typing import Any

from raytune_llm.config.benchmark import EvalConfig, Language
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import option
from raytune_llm.config.serve import InferConfig, ServeConfig

LAUNCH_VARIABLE = "RAYTUNE_LLM_LAUNCH"  # how a process that the UI starts gets its keys


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    export_dir: str = option(
        help="The folder to write, as a path or a URI. It must be new or empty.", min_length=1
    )
    export_size: float = option(5.0, help="The largest shard, in GB.", ge=1e-6)
    push_to_hub: bool = option(False, help="Upload the folder to `hub_model_id`.")
    hub_model_id: str | None = option(None, help="The repository, as owner/name.")
    hub_private_repo: bool = option(True, help="Whether a new repository is private.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    model: ModelSettings
    chat: TemplateSettings
    export: ExportSettings


@dataclass(frozen=True, kw_only=True)
class UiSettings:
    host: str = option("127.0.0.1", help="The address to listen on.", min_length=1)
    port: int = option(7860, help="Its port.", ge=1, le=65535)
    username: str = option("admin", help="The name to log in with.", min_length=1)
    password: str | None = option(
        None,
        help="Needed on any address but loopback (default: RAYTUNE_LLM_UI_PASSWORD).",
        secret=True,
    )
    lang: Language = option("en", help="The language that a page starts in.")
    address: str | None = option(
        None,
        help="The dashboard of the Ray cluster that runs the jobs, such as http://127.0.0.1:8265 "
        "(default: RAY_API_SERVER_ADDRESS or RAY_ADDRESS, else a cluster of its own).",
    )
    saves_dir: str | None = option(
        None,
        help="The folder or URI that holds the runs (default: RAYTUNE_LLM_SAVES, else saves).",
        min_length=1,
    )
    data_dir: str = option("data", help="The folder whose files may be read as data.", min_length=1)
    demo_mode: bool = option(False, help="Read-only: nothing can be started, stopped or loaded.")
    demo_model: str | None = option(None, help="The model that the chat has in `demo_mode`.")


@dataclass(frozen=True, kw_only=True)
class UiConfig:
    ui: UiSettings


COMMANDS: dict[str, Any] = {
    "eval": EvalConfig,
    "export": ExportConfig,
    "serve": ServeConfig,
    "infer": InferConfig,
    "ui": UiConfig,
}
