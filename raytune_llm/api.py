"""The Python API."""

from os import PathLike, fspath
from typing import Any

from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_train_config
from raytune_llm.config.stages import TrainConfig
from raytune_llm.console import divert_output, show_messages


def train(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, float]:
    """Run a training stage, and return its final metrics.

    `config` is a YAML or JSON file, and `keys` win over it. A mistake in either, or in the data,
    raises `UserError`.
    """
    show_messages()
    return run_config(load_train_config(read_file(fspath(config)) if config else {}, keys))


def run_config(config: TrainConfig) -> dict[str, float]:
    # Each import is slower than the checks before it, so a mistake shows as early as it can.
    from raytune_llm.training.job import prepare_job
    from raytune_llm.training.run import Run

    run = Run(prepare_job(config))
    with run.folder.locked() as ray_log, divert_output(ray_log):
        from raytune_llm.cluster.train import train_on_ray

        return train_on_ray(run)
