"""`report_to`: sending the logged steps to experiment trackers, from the driver."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from raytune_llm.errors import UserError, first_line
from raytune_llm.training.job import Job
from raytune_llm.training.run_folder import TENSORBOARD, Record

log = logging.getLogger(__name__)

Send = Callable[[dict[str, float], int], Any]

_PROJECT = "raytune-llm"


def _name(job: Job) -> str:
    return job.config.reports.run_name or job.folder.last_part


def _entry(job: Job, id: str, project_variable: str) -> dict[str, Any]:
    """Weights & Biases and SwanLab take the same arguments."""
    project = os.environ.get(project_variable, _PROJECT)
    config = job.config.flat()
    return {"project": project, "name": _name(job), "id": id, "resume": "allow", "config": config}


@contextmanager
def _tensorboard(job: Job, id: str) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    with (job.folder / TENSORBOARD / id).logging() as path, SummaryWriter(str(path)) as writer:
        yield lambda figures, step: [writer.add_scalar(*each, step) for each in figures.items()]


@contextmanager
def _wandb(job: Job, id: str) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would call a host of its own
    import wandb

    # Its metadata has the command line, with any token. Its system monitor can ask a cloud
    # metadata address.
    quiet = wandb.Settings(x_disable_meta=True, x_disable_machine_info=True, x_disable_stats=True)
    with wandb.init(**_entry(job, id, "WANDB_PROJECT"), settings=quiet) as run:
        yield lambda figures, step: run.log(figures, step=step)


@contextmanager
def _mlflow(job: Job, id: str) -> Iterator[Send]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    earlier = mlflow.search_runs(filter_string=f"tags.run_id = '{id}'", output_format="list")
    with mlflow.start_run(
        earlier[0].info.run_id if earlier else None, run_name=_name(job), tags={"run_id": id}
    ):
        if not earlier:
            mlflow.log_params(job.config.flat())
        yield lambda figures, step: mlflow.log_metrics(figures, step=step)


@contextmanager
def _swanlab(job: Job, id: str) -> Iterator[Send]:
    import swanlab

    quiet = swanlab.Settings(probe=swanlab.Settings.Probe(runtime=False))  # the command line
    with _ctrl_c_kept():
        swanlab.init(**_entry(job, id, "SWANLAB_PROJECT_NAME"), settings=quiet)
    try:
        yield lambda figures, step: swanlab.log(figures, step=step)
    finally:
        with _ctrl_c_kept():
            swanlab.finish()


@contextmanager
def _ctrl_c_kept() -> Iterator[None]:
    """SwanLab's handler would end its run before the last step. Later it restores a stale one."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


_TRACKERS: dict[str, Callable[[Job, str], AbstractContextManager[Send]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
    "swanlab": _swanlab,
}


@contextmanager
def tracked(job: Job, run_id: str) -> Iterator[Callable[[Record], None]]:
    """A tracker that cannot start is an error. One that fails later does not stop the training."""
    senders: dict[str, Send] = {}
    sent: set[int] = set()

    def report(record: Record) -> None:
        if not record["logged"] or record["current_steps"] in sent:  # a restart repeats steps
            return
        sent.add(record["current_steps"])
        numbers = {
            k: v for k, v in record.items() if type(v) in (int, float) and k != "loop_seconds"
        }
        figures = {_title(key): float(value) for key, value in numbers.items()}
        for name, send in list(senders.items()):
            try:
                send(figures, record["current_steps"])
            except Exception as error:  # the clients raise many kinds, with no common base
                log.warning("%s failed, and is sent no more steps: %s", name, first_line(error))
                del senders[name]

    def finish(name: str, tracker: Any, *outcome: Any) -> None:
        try:
            tracker.__exit__(*outcome)
        except Exception as error:
            log.warning("%s failed as the run ended: %s", name, first_line(error))

    with ExitStack() as stack:
        for name in job.config.reports.trackers:
            try:
                tracker = _TRACKERS[name](job, run_id)
                senders[name] = tracker.__enter__()
                stack.push(partial(finish, name, tracker))
            except Exception as error:
                raise UserError(f"Cannot start reporting to {name}: {first_line(error)}") from None
        yield report


def _title(key: str) -> str:
    """As transformers' Trainer names them."""
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"
