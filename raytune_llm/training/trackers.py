"""`report_to`: sending the logged steps to experiment trackers, from the driver."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from raytune_llm.config.paths import is_temporary_copy, user_path
from raytune_llm.errors import UserError, first_line, redact, without_secrets
from raytune_llm.process import environment
from raytune_llm.training.job import Job
from raytune_llm.training.run_folder import TENSORBOARD, Record

log = logging.getLogger(__name__)

Send = Callable[[dict[str, float], int], Any]

_PROJECT = "raytune-llm"


@dataclass
class _Run:
    job: Job
    id: str
    outcome: Literal["finished", "stopped", "failed"] = "failed"

    @property
    def name(self) -> str:
        return without_secrets(self.job.config.reports.run_name or self.job.folder.last_part)

    @property
    def config(self) -> dict[str, Any]:
        return without_secrets(self.job.config.flat())

    def arguments(self, project_variable: str) -> dict[str, Any]:
        """The arguments of `init`, which Weights & Biases and SwanLab share."""
        place = {"project": os.environ.get(project_variable, _PROJECT), "id": self.id}
        return place | {"name": self.name, "resume": "allow", "config": self.config}


@contextmanager
def _tensorboard(run: _Run) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    with (
        (run.job.folder / TENSORBOARD / run.id).logging() as path,
        SummaryWriter(str(path)) as writer,
    ):
        yield lambda metrics, step: [writer.add_scalar(*each, step) for each in metrics.items()]


@contextmanager
def _wandb(run: _Run) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would call a host of its own
    import wandb

    # Its metadata has the command line, with any token. Its system monitor can ask a cloud
    # metadata address.
    quiet = wandb.Settings(
        x_disable_meta=True, x_disable_machine_info=True, x_disable_stats=True, disable_git=True
    )
    entry = wandb.init(**run.arguments("WANDB_PROJECT"), settings=quiet, reinit="create_new")
    try:
        yield lambda metrics, step: entry.log(metrics, step=step)
    finally:
        entry.finish(exit_code=int(run.outcome == "failed"))


@contextmanager
def _mlflow(run: _Run) -> Iterator[Send]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    def send(metrics: dict[str, float], step: int) -> None:
        """One name with a character that MLflow bans, such as pass@1, would fail the batch."""
        named = {re.sub(r"[^/\w.\- :]", "_", name): value for name, value in metrics.items()}
        mlflow.log_metrics(named, step=step)

    earlier = mlflow.search_runs(filter_string=f"tags.run_id = '{run.id}'", output_format="list")
    id = earlier[0].info.run_id if earlier else None
    mlflow.start_run(id, run_name=run.name, tags={"run_id": run.id})
    try:
        if not earlier:
            mlflow.log_params(run.config)
        yield send
    finally:
        mlflow.end_run(
            {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[run.outcome]
        )


@contextmanager
def _swanlab(run: _Run) -> Iterator[Send]:
    import swanlab

    # Both the command line and git's remote URL may hold a token.
    quiet = swanlab.Settings(probe=swanlab.Settings.Probe(runtime=False, git=False))
    entry = swanlab.init(**run.arguments("SWANLAB_PROJECT_NAME"), settings=quiet)
    try:
        yield lambda metrics, step: entry.log(metrics, step=step)
    finally:
        state = {"finished": "success", "stopped": "aborted", "failed": "crashed"}[run.outcome]
        entry.finish(state=state, error="See the run's log." if state == "crashed" else None)


_TRACKERS: dict[str, Callable[[_Run], AbstractContextManager[Send]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
    "swanlab": _swanlab,
}


@dataclass(frozen=True)
class TrackerEnvironment:
    """What tells a tracker where to report, for a process that reports in this one's place."""

    folder: Path = field(default_factory=Path.cwd)
    variables: dict[str, str] = field(default_factory=os.environ.copy, repr=False)

    def adopt(self) -> None:
        os.chdir(self.folder)
        prefixes = tuple(f"{name.upper()}_" for name in _TRACKERS)
        os.environ.update({k: v for k, v in self.variables.items() if k.startswith(prefixes)})


@contextmanager
def tracked(
    job: Job, run_id: str, is_stop: Callable[[BaseException], Any] = lambda error: False
) -> Iterator[Callable[[Record], None]]:
    """Start the run's trackers, and yield a function that sends them a step's record.

    A tracker that cannot start is an error. One that fails later does not stop the training.
    `is_stop` recognises the errors that end a run on purpose, besides Ctrl-C and SIGTERM.
    """
    run = _Run(job, run_id)
    senders: dict[str, Send] = {}
    sent: set[int] = set()
    # A run starts, logs and ends on different threads, and MLflow has an active run for each.
    # Off the main thread, SwanLab also leaves Ctrl-C to us.
    thread = ThreadPoolExecutor(1, "trackers")

    def report(record: Record) -> None:
        if not record["logged"] or record["current_steps"] in sent:  # a restart repeats steps
            return
        sent.add(record["current_steps"])
        numbers = {
            k: v for k, v in record.items() if type(v) in (int, float) and k != "loop_seconds"
        }
        metrics = {_metric_name(key): float(value) for key, value in numbers.items()}
        for name, send in list(senders.items()):
            try:
                thread.submit(send, metrics, record["current_steps"]).result()
            except Exception as error:  # the clients raise many kinds, with no common base
                log.warning("%s failed, and is sent no more steps: %s", name, _cause(error))
                del senders[name]

    def finish(name: str, tracker: ExitStack) -> None:
        try:
            thread.submit(tracker.close).result()
        except Exception as error:
            log.warning("%s failed as the run ended: %s", name, _cause(error))

    with thread, ExitStack() as stack:
        if job.config.reports.trackers and is_temporary_copy("."):
            stack.enter_context(environment(_lasting_stores()))
        for name in job.config.reports.trackers:
            stack.callback(finish, name, tracker := ExitStack())
            try:
                senders[name] = thread.submit(tracker.enter_context, _TRACKERS[name](run)).result()
            except Exception as error:
                raise UserError(f"Cannot start reporting to {name}: {_cause(error)}") from None
        try:
            yield report
        except BaseException as error:
            if not isinstance(error, Exception) or is_stop(error):
                run.outcome = "stopped"
            raise
        run.outcome = "finished"


def _lasting_stores() -> dict[str, str]:
    """Where trackers store local data. Their default, the working folder, ends with a Ray job."""
    home = user_path("~/raytune-llm")
    home.mkdir(exist_ok=True)
    stores = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{home / 'mlflow.db'}",
        "WANDB_DIR": str(home),
        "SWANLAB_LOG_DIR": str(home / "swanlog"),
    }
    return {name: place for name, place in stores.items() if name not in os.environ}


def _cause(error: Exception) -> str:
    return redact(first_line(error))


def _metric_name(key: str) -> str:
    """The metric's name in transformers' Trainer."""
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"
