"""The config of the HTTP API."""

from dataclasses import dataclass

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.option import option
from raytune_llm.config.settings import DeploymentSettings, TemplateSettings


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    reward_model: str | None = option(
        None, help="The model behind /v1/score/evaluation.", min_length=1
    )
    max_new_tokens: int = option(1024, help="The limit of a request that names none.", ge=1)


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    model: ModelSettings
    chat: TemplateSettings
    api: ApiSettings
    serving: DeploymentSettings
