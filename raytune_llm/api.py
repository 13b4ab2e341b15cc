"""The Python API."""

import json
import logging
import tempfile
from contextlib import AbstractContextManager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from raytune_llm.config.benchmark import EvalConfig
from raytune_llm.config.commands import ExportConfig
from raytune_llm.config.inputs import Keys, read_file
from raytune_llm.config.load import (
    load_eval_configs,
    load_export_config,
    load_infer_config,
    load_train_config,
    merged_keys,
)
from raytune_llm.config.objects import current_objects, objects_named
from raytune_llm.config.option import warn_of_unused
from raytune_llm.config.parse import parse
from raytune_llm.config.paths import output_path
from raytune_llm.config.serve import InferConfig, ServeConfig
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepConfig, SweepSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.console import divert_output, show_messages, shows_colour
from raytune_llm.process import without_collection
from raytune_llm.search.space import Space, check_keys, read_space

log = logging.getLogger(__name__)


def train(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, float]:
    """Run a training stage, and return its final metrics.

    `config` is a YAML or JSON file, and `keys` win over it. A mistake in either, or in the data,
    raises `UserError`. Datasets and functions may be given as objects.
    """
    show_messages()
    with objects_named(keys) as keys:
        return run_config(_load(config, keys))


def check(
    config: str | PathLike[str] | None = None,
    /,
    *,
    dump: str | PathLike[str] | None = None,
    cluster: str | PathLike[str] | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Show what `train` would train on, and return the statistics. It needs no Ray and no weights.

    `dump` names a file for the token ids, with a JSON line for each group. `cluster` is the one to
    place the run on, in place of this machine: GPUs such as "2x8x80", or a cluster's file.
    """
    show_messages()
    with objects_named(keys) as keys:
        return preview_config(_load(config, keys), dump, fspath(cluster) if cluster else None)


def sweep(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, Any]:
    """Search for good settings. It takes the keys of `train`, and a `sweep` section.

    Returns the best `trial`, its metric, its `config` and its `run_folder`.
    """
    show_messages()
    with objects_named(keys) as keys:
        best = sweep_keys(read_file(config), keys, config_file=fspath(config or ""))
        return current_objects().restored(best)


def evaluate(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, Any]:
    """Score a model, or a list of them, on a `task` or on its responses to `eval_dataset`.

    Returns, by model and then by subject or metric, the `mean`, its `stderr` and its `count`. From
    the second model on, the `difference` from the first comes with a 95% interval, `low` to `high`.
    """
    show_messages()
    with objects_named(keys) as keys:
        return evaluate_configs(load_eval_configs(read_file(config), keys))


def export(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, float]:
    """Merge a model's adapters into one folder that plain transformers loads.

    Returns how far its logits are from those of the base with the adapters, and with
    `export_gguf` how far that file is from it in llama.cpp.
    """
    show_messages()
    return export_config(load_export_config(read_file(config), keys))


def infer(config: str | PathLike[str] | None = None, /, **keys: Any) -> dict[str, int]:
    """Generate a response to each row of `dataset`, as JSON lines in `output_file`, in order.

    Returns the number of `rows`, and of those that `failed`.
    """
    show_messages()
    with objects_named(keys) as keys:
        return infer_config(load_infer_config(read_file(config), keys))


def _load(config: str | PathLike[str] | None, keys: dict[str, Any]) -> TrainConfig:
    return load_train_config(read_file(config), keys)


def preview_config(
    config: TrainConfig, dump: str | PathLike[str] | None, cluster: str | None = None
) -> dict[str, Any]:
    from raytune_llm.preview import check_data

    file = Path(output_path("dump", fspath(dump))) if dump else None
    return check_data(config, file, shows_colour(), cluster)


def export_config(config: ExportConfig) -> dict[str, float]:
    from raytune_llm.models.export import export_model

    return export_model(config)


def infer_config(config: InferConfig) -> dict[str, int]:
    from raytune_llm.serving.batch import prepare_infer

    work, output = prepare_infer(config)
    with output_in_a_temporary_log():
        from raytune_llm.cluster.infer import infer_on_ray

        return infer_on_ray(work, output, config.infer)


def evaluate_configs(configs: list[EvalConfig]) -> dict[str, Any]:
    from raytune_llm.evaluation.comparison import Comparison

    comparison = Comparison.prepare(configs)
    with output_in_a_temporary_log():
        from raytune_llm.cluster.infer import evaluate_on_ray

        return evaluate_on_ray(comparison, configs[0].replicas)


def serve_config(config: ServeConfig) -> None:
    with without_collection():
        from raytune_llm.serving.registry import ModelSources

    sources = ModelSources.find(config)
    with output_in_a_temporary_log():
        from raytune_llm.cluster.serve import serve_until_stopped

        serve_until_stopped(sources)


def output_in_a_temporary_log() -> AbstractContextManager[None]:
    with tempfile.NamedTemporaryFile(prefix="raytune-llm-", suffix=".log", delete=False) as file:
        log.info("Starting. Ray's own output goes to %s.", file.name)
    return divert_output(Path(file.name))


def run_config(config: TrainConfig) -> dict[str, float]:
    # Each import is slower than the checks before it, so a mistake shows as early as it can.
    with without_collection():
        from raytune_llm.storage.lock import locked
        from raytune_llm.training.job import prepare_job
        from raytune_llm.training.run import Run
        from raytune_llm.training.run_folder import RAY_LOG

        job = prepare_job(config)
    with locked(job.folder) as token:
        run = Run(job)
        with (job.folder / RAY_LOG).as_log() as file, divert_output(file):
            from raytune_llm.cluster.launch import train_on_ray

            return train_on_ray(run, token)


def read_sweep(*layers: Keys) -> tuple[Keys, SweepSettings, Space]:
    keys = merged_keys(layers)
    settings = parse(SweepConfig, {"sweep": keys.pop("sweep", None) or {}}).own.sweep
    space = read_space(json.loads(json.dumps(settings.space, default=str)))  # as it will be stored
    if stage := STAGES.get(str(keys.get("stage", "sft"))):
        check_keys(space, stage)
    if keys.pop("predict_with_generate", None):
        warn_of_unused({"predict_with_generate": "give the best trial's folder to `eval`"})
    return keys, settings, space


def sweep_keys(*layers: Keys, config_file: str = "") -> dict[str, Any]:
    keys, settings, space = read_sweep(*layers)

    from raytune_llm.search.sweep import Sweep
    from raytune_llm.storage.lock import locked
    from raytune_llm.training.run_folder import RAY_LOG

    found = Sweep.prepare(keys, settings, space, config_file)
    with locked(found.folder) as token:
        found.state.open(found.job.config.run.overwrite_output_dir)
        with (found.folder / RAY_LOG).as_log() as file, divert_output(file):
            from raytune_llm.cluster.sweep import sweep_on_ray

            return sweep_on_ray(found, token)
