"""The config of each command that does not train."""

from typing import Any

from raytune_llm.config.benchmark import EvalConfig
from raytune_llm.config.export import ExportConfig
from raytune_llm.config.serve import InferConfig, ServeConfig
from raytune_llm.config.ui import UiConfig

COMMANDS: dict[str, Any] = {
    "eval": EvalConfig,
    "export": ExportConfig,
    "serve": ServeConfig,
    "infer": InferConfig,
    "ui": UiConfig,
}
