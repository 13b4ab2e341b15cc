"""Running one group of workers with Ray Train."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray.train
from ray.exceptions import GetTimeoutError, RayActorError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController

from raytune_llm.cluster.placement import Placement
from raytune_llm.cluster.process_group import torch_config
from raytune_llm.nodes import on_node, this_node
from raytune_llm.serving.process import MODEL_PROCESS_ENV

_SECONDS_TO_ABORT = 60
_CONTROLLER_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # at the default, the end is noticed 2 s late
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, which nothing uses
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # as Ray Train sets it
}
# Each starts a process. The cleaner needs the dashboard, and the supervisor does its job. Datasets
# would have to exist before any worker does, and the workers are handed theirs later.
_NOT_NEEDED = PlacementGroupCleanerCallback, DatasetsCallback


class _Trainer(TorchTrainer):
    """The driver does `meanwhile` as the workers start.

    An error there, Ctrl-C and SIGTERM stop the workers, and then go on up as the exceptions that
    they are. Ray Train's own handler would hide the cause, and stay installed after the run.
    """

    meanwhile: Callable[[], None]

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if not isinstance(each, _NOT_NEEDED)]

    def _initialize_and_run_controller(self, **arguments: Any) -> ray.train.Result:
        env = {"env_vars": get_env_vars_to_propagate() | _CONTROLLER_ENV}
        kind = ray.remote(TrainController).options(**on_node(this_node()), runtime_env=env)
        controller: Any = kind.remote(**arguments)
        try:
            running = controller.run.remote()
            self.meanwhile()
            ray.get(running)
            return ray.get(controller.get_result.remote())
        except BaseException:
            with suppress(RayActorError, GetTimeoutError):  # it exits as it aborts
                ray.get(controller.abort.remote(), timeout=_SECONDS_TO_ABORT)
            raise
        finally:
            ray.kill(controller)  # or it would live as long as a traceback that has its handle


def fit(
    work: Callable[[], bool],
    meanwhile: Callable[[], None],
    workers: int,
    placement: Placement,
    stall_timeout: float,
) -> bool:
    """What the first worker's `work` returns."""
    with tempfile.TemporaryDirectory() as scratch:
        trainer = _Trainer(
            work,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu="GPU" in placement.per_worker,
                resources_per_worker=placement.per_worker,
            ),
            torch_config=torch_config(scratch, stall_timeout),
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                worker_runtime_env={"env_vars": MODEL_PROCESS_ENV},
                failure_config=ray.train.FailureConfig(
                    controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        trainer.meanwhile = meanwhile
        return bool(trainer.fit().return_value)
