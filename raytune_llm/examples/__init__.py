"""The configs and data of the demo and of `jobs/ppo.py`. The data is model-written."""

from pathlib import Path

from raytune_llm.config.inputs import Keys, read_file

SERVE_FILE = "serve.yaml"

_FOLDER = Path(__file__).parent


def read_example(name: str) -> Keys:
    keys = read_file(_FOLDER / f"{name}.yaml")
    return keys | {"dataset": [str(_FOLDER / keys["dataset"])]}


def serve_config() -> Path:
    """The models of the last demo in this folder or, before any, those that examples start from."""
    return max(Path("saves").glob(f"demo-*/{SERVE_FILE}"), default=_FOLDER / SERVE_FILE)
