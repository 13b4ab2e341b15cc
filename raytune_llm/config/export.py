"""The config of `raytune-llm export`."""

from dataclasses import dataclass

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import option
from raytune_llm.config.settings import TemplateSettings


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
