"""Running one group of workers with Ray Train."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import ray.data
import ray.train
from ray.exceptions import RayActorError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from raytune_llm.cluster.data import in_order
from raytune_llm.cluster.placement import Placement
from raytune_llm.cluster.process_group import torch_config
from raytune_llm.cluster.worker import Assignment, train_on_worker
from raytune_llm.serving.process import MODEL_PROCESS_ENV

_CONTROLLER_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # at the default, the end is noticed 2 s late
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, which nothing uses
}


class _Trainer(TorchTrainer):
    """Ctrl-C and SIGTERM stop the workers, and then go on up as the exceptions that they are.

    Ray Train's own handler would hide the cause, and stay installed after the run.
    """

    _controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        self._controller = controller

    def _create_default_callbacks(self) -> list[Any]:
        """Without its cleaner, which needs the dashboard. The supervisor does that job."""
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]

    def fit(self) -> ray.train.Result:
        try:
            return super().fit()
        except (KeyboardInterrupt, SystemExit):
            if self._controller:
                with suppress(RayActorError):  # it exits as it aborts
                    ray.get(self._controller.abort.remote())
            raise


def fit(
    assignment: Assignment,
    desk: Any,
    workers: int,
    placement: Placement,
    rows: dict[str, ray.data.Dataset],
) -> bool:
    """Whether the run finished."""
    # No split: Ray Train would drop the rows that do not divide among the workers. The first
    # worker reads the one ordered stream, and the workers deal each step among themselves.
    one_stream = ray.train.DataConfig(datasets_to_split=[], execution_options=in_order())
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, _CONTROLLER_ENV):
        trainer = _Trainer(
            partial(train_on_worker, assignment, desk),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu=assignment.uses_gpu,
                resources_per_worker=placement.per_worker,
            ),
            torch_config=torch_config(scratch, assignment.job.config.cluster.stall_timeout),
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                worker_runtime_env={"env_vars": MODEL_PROCESS_ENV},
                failure_config=ray.train.FailureConfig(
                    controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
            datasets=rows,
            dataset_config=one_stream,
        )
        return bool(trainer.fit().return_value)
