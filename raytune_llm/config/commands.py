"""The table of commands that do not train, and the configs of `export` and `ui`."""

import re
from dataclasses import dataclass
from typing import Any

from raytune_llm.config.benchmark import EvalConfig, Language
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.model import ModelSettings, check_bits, check_model
from raytune_llm.config.option import changed, option, require_package, warn_of_unused
from raytune_llm.config.paths import output_path, user_folder
from raytune_llm.config.serve import InferConfig, ServeConfig
from raytune_llm.errors import UserError

LAUNCH_VARIABLE = "RAYTUNE_LLM_LAUNCH"  # passes the config to a job that the UI starts
# llama-quantize makes these GGUF types only from an importance matrix.
_NEEDS_IMATRIX = re.compile(r"iq[12]_\w+|iq3_xx?s|q2_k_s")


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    export_dir: str = option(
        help="Folder to write the merged model to, as a path or a URI. It must be new or empty.",
        min_length=1,
    )
    export_size: float = option(5.0, help="Maximum size of a weight shard, in GB.", ge=1e-6)
    export_gguf: str | None = option(
        None,
        help="Also write a GGUF file of this llama.cpp type, such as f16, q8_0 or q4_k_m, and an "
        "Ollama Modelfile.",
        min_length=1,
    )
    llama_cpp_dir: str | None = option(
        None,
        help="A checkout or an installation of llama.cpp, whose programs convert, quantise and "
        "check the GGUF (default: those on PATH).",
        min_length=1,
    )
    push_to_hub: bool = option(
        False, help="Upload the exported folder to `hub_model_id` on Hugging Face."
    )
    hub_model_id: str | None = option(
        None, help="Hugging Face repository to upload to, as owner/name."
    )
    hub_private_repo: bool = option(True, help="Whether a newly created repository is private.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    model: ModelSettings
    chat: TemplateSettings
    export: ExportSettings


def check_export(config: ExportConfig) -> None:
    check_bits(config)
    export, unused = config.export, check_model(config.model)
    if export.push_to_hub and (export.hub_model_id or "").count("/") != 1:
        raise UserError("`push_to_hub` needs `hub_model_id`, written as owner/name.")
    if export.push_to_hub and "://" in user_folder(export.export_dir):
        raise UserError("`push_to_hub` uploads from a disk, and `export_dir` is a URI.")
    if not export.push_to_hub:
        output_path("export_dir", export.export_dir)
        unused |= dict.fromkeys(changed(export, "hub_"), "`push_to_hub` is off")
    if export.export_gguf:
        _check_gguf(export.export_gguf.lower())
    else:
        unused |= dict.fromkeys(changed(export, "llama_cpp_dir"), "`export_gguf` is not set")
    keys = changed(config.model, "flash_attn", "upcast_layernorm")
    unused |= dict.fromkeys(keys, "an export holds only weights")
    warn_of_unused(unused)


def _check_gguf(kind: str) -> None:
    if not re.fullmatch(r"b?f\d+|([it]?q|[a-z]+fp)\d\w*", kind):
        raise UserError(
            f"`export_gguf` is a llama.cpp type such as f16, q8_0 or q4_k_m, not {kind}."
        )
    if _NEEDS_IMATRIX.fullmatch(kind):
        raise UserError(
            f"{kind} needs an importance matrix. Export as f16, and run llama-imatrix and "
            "llama-quantize on that file."
        )
    require_package("gguf", "`export_gguf`", "gguf")


@dataclass(frozen=True, kw_only=True)
class UiSettings:
    host: str = option("127.0.0.1", help="Address that the UI listens on.", min_length=1)
    port: int = option(7860, help="Port that the UI listens on.", ge=1, le=65535)
    username: str = option("admin", help="User name for logging in to the UI.", min_length=1)
    password: str | None = option(
        None,
        help="Password for logging in to the UI. Required on any address but loopback (default: "
        "RAYTUNE_LLM_UI_PASSWORD).",
        secret=True,
    )
    lang: Language = option("en", help="Language that the UI starts in.")
    address: str | None = option(
        None,
        help="Dashboard URL of the Ray cluster that runs the jobs, such as http://127.0.0.1:8265 "
        "(default: RAY_API_SERVER_ADDRESS or RAY_ADDRESS, else a cluster of its own).",
    )
    saves_dir: str | None = option(
        None,
        help="Folder or URI that holds the runs (default: RAYTUNE_LLM_SAVES, else saves).",
        min_length=1,
    )
    data_dir: str = option("data", help="Folder whose files the UI may read as data.", min_length=1)
    demo_mode: bool = option(
        False, help="Make the UI read-only: nothing can be started, stopped or loaded."
    )
    demo_model: str | None = option(None, help="Model to chat with in `demo_mode`.")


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
