"""The config of `raytune-llm ui`."""

from dataclasses import dataclass

from raytune_llm.config.benchmark import Language
from raytune_llm.config.option import option

LAUNCH_VARIABLE = "RAYTUNE_LLM_LAUNCH"  # how a process that the UI starts gets its keys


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
