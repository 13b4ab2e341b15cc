"""Running the workers with Ray Train, and showing what they report."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import ray.data
import ray.train
from ray.exceptions import RayActorError
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from raytune_llm.cluster.data import in_order
from raytune_llm.cluster.placement import Placement
from raytune_llm.cluster.process_group import torch_config
from raytune_llm.cluster.worker import Assignment, train_on_worker
from raytune_llm.console import Progress
from raytune_llm.serving.process import MODEL_PROCESS_ENV
from raytune_llm.training.run_folder import Record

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

    def fit(self) -> None:
        try:
            super().fit()
        except (KeyboardInterrupt, SystemExit):
            if self._controller:
                with suppress(RayActorError):  # it exits as it aborts
                    ray.get(self._controller.abort.remote())
            raise


def fit(assignment: Assignment, placement: Placement, rows: dict[str, ray.data.Dataset]) -> None:
    # No split: Ray Train would drop the rows that do not divide among the workers. The first
    # worker reads the one ordered stream, and the workers deal each step among themselves.
    one_stream = ray.train.DataConfig(datasets_to_split=[], execution_options=in_order())
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, _CONTROLLER_ENV):
        trainer = _Trainer(
            partial(train_on_worker, assignment),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=assignment.uses_gpu,
                resources_per_worker=placement.per_worker,
            ),
            torch_config=torch_config(scratch),
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                worker_runtime_env={"env_vars": MODEL_PROCESS_ENV},
                failure_config=ray.train.FailureConfig(controller_failure_limit=2),
            ),
            datasets=rows,
            dataset_config=one_stream,
        )
        trainer.fit()


@contextmanager
def shown(stage: str, report: Callable[[Record], None]) -> Iterator[Queue]:
    """A queue for the first worker's log records and steps, which a thread here displays."""
    events = Queue(actor_options={"num_cpus": 0})

    def display() -> None:
        with closing(Progress(stage)) as progress, suppress(RayActorError):
            while (event := events.get()) is not None:
                if isinstance(event, logging.LogRecord):
                    logging.getLogger(event.name).handle(event)
                else:
                    progress.show(event)
                    report(event)

    thread = threading.Thread(target=display, daemon=True)
    thread.start()
    try:
        yield events
    finally:
        with suppress(RayActorError):
            events.put(None)
        thread.join()
        events.shutdown(force=True)
