"""What the UI knows of a run: its folder, and its job if the cluster still has that."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, dataclass, is_dataclass
from functools import cached_property, lru_cache
from typing import Any

from raytune_llm.config.option import options_of
from raytune_llm.config.stages import STAGES
from raytune_llm.errors import StorageOutage, UserError, redact
from raytune_llm.evaluation.comparison import EVAL_REPORT
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.search.state import BEST_FILE, BEST_FOLDER, SWEEP_FILE
from raytune_llm.storage.location import FileStat, Location
from raytune_llm.training.run_folder import (
    PREDICT_FILE,
    PREDICTIONS_FILE,
    RAY_LOG,
    TRAINER_LOG,
    Record,
    RunFolder,
)
from raytune_llm.ui.jobs import RUN_MARKERS, RayJob, folder_stamp
from raytune_llm.ui.submission import TRAINING_COMMANDS, Submission
from raytune_llm.ui.text import as_text

_FINAL_FILES = {RESULTS_FILE, BEST_FILE, EVAL_REPORT}
_TAIL_BYTES = 2**22
_MAX_PREDICTIONS = 16
_MAX_DEPTH = 4
_STEP_KEYS = {"current_steps", "total_steps"}


@contextmanager
def reading_runs() -> Iterator[None]:
    """Raises a UserError for a file that is damaged, another tool's, or out of reach."""
    try:
        yield
    except UserError:
        raise
    except StorageOutage as error:
        raise UserError(str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"A run's file is damaged, or is another tool's ({cause}).") from None


@dataclass(frozen=True)
class RunSnapshot:
    """A run at one moment: its log and its sweep state are read once, and cached."""

    folder: Location
    job: RayJob | None
    owns_folder: bool = True  # or else the folder holds another run, and only the job is shown

    @property
    def name(self) -> str:
        """What `find_run` finds it by."""
        return self.job.id if self.job and not self.owns_folder else self.folder.name

    @property
    def status(self) -> str:
        """The job's status. Without a job (a command-line run): succeeded or unfinished."""
        if self.job and self.job.status != "stopped":
            return self.job.status
        if self._has_ended():  # a stop may come too late
            return "succeeded"
        return "stopped" if self.job else "unfinished"

    @property
    def can_stop(self) -> bool:
        return self.status in ("pending", "running")

    @property
    def can_resume(self) -> bool:
        trains = not self.job or self.job.submission.command in TRAINING_COMMANDS
        return trains and self.owns_folder and self.status in ("stopped", "failed", "unfinished")

    def submission(self) -> Submission:
        if self.job:
            return self.job.submission
        if not (stored := RunFolder(self.folder).stored_run()):
            raise UserError(f"{self.folder} holds no training run, and its job is gone.")
        if stored["config"]["stage"] not in STAGES:
            raise UserError(f"{self.folder} was saved by a TrainingClient, so it has no command.")
        return Submission(
            "train", _non_default_keys(stored["config"]) | {"output_dir": self.folder.name}
        )

    def text(self, name: str) -> str:
        return (self.folder / name).read().decode(errors="replace") if name in self._files else ""

    def results(self) -> Record:
        """The final figures of a training run."""
        with suppress(ValueError, TypeError):  # there are none yet, or the file was edited
            return dict(json.loads(self.text(RESULTS_FILE)))
        return {}

    def ray_log(self) -> str:
        """The end of what Ray and the libraries printed."""
        if (self.folder / RAY_LOG).is_link:  # it could lead out of `saves_dir`
            return ""
        return redact(b"\n".join(self._tail(RAY_LOG)).decode(errors="replace"))

    def checkpoint(self) -> str | None:
        """The name of the last checkpoint that its job has left. The job must have ended."""
        return _last_checkpoint(self.folder, self.job.id) if self.job else None

    @cached_property
    def records(self) -> list[Record]:
        logged = _records(self.text(TRAINER_LOG).split("\n"))
        return [each for each in logged if each.keys() >= _STEP_KEYS]

    @cached_property
    def sweep(self) -> Record:
        return json.loads(self.text(SWEEP_FILE) or "{}")

    def predictions(self) -> list[Record]:
        """A few lines of generated_predictions.jsonl."""
        predicted = _records(self._tail(PREDICTIONS_FILE))[:_MAX_PREDICTIONS]
        return [{key: value for key, value in each.items() if key != "input"} for each in predicted]

    @cached_property
    def _files(self) -> dict[str, FileStat]:
        return self.folder.files(recursive=False) if self.owns_folder else {}

    def _tail(self, name: str) -> list[bytes]:
        """A file's last lines. The final one is empty, or still being written."""
        if not (stat := self._files.get(name)):
            return []
        start = max(stat.size - _TAIL_BYTES, 0)
        return (self.folder / name).read(start).split(b"\n")[bool(start) :]

    def _has_ended(self) -> bool:
        if not (names := self._files):
            return False
        stored = RunFolder(self.folder).stored_run()
        if stored and stored["config"].get("predict_with_generate"):  # written last
            return PREDICT_FILE in names
        return bool(_FINAL_FILES.intersection(names))


def find_run(name: str, jobs: Sequence[RayJob]) -> RunSnapshot:
    """The run of a job's id, or the one that a folder holds."""
    named = next((job for job in jobs if job.id == name), None)
    folder = Location(named.submission.folder if named else name)
    theirs = [job for job in reversed(jobs) if job.submission.folder == folder.name]
    stamp = folder_stamp(folder) if theirs else 0
    owner = next((job for job in theirs if job.owns(stamp)), None)
    if named and named is not owner:
        return RunSnapshot(folder, named, owns_folder=False)
    return RunSnapshot(folder, owner)


def find_runs(saves: Location, jobs: Sequence[RayJob]) -> dict[str, RunSnapshot]:
    """Runs by name: first each folder's last job, from the newest, and then the other folders."""
    last_jobs: dict[str, str] = {}
    for job in reversed(jobs):
        last_jobs.setdefault(job.submission.folder, job.id)
    names = [*last_jobs.values(), *(folder.name for folder in reversed(_folders(saves)))]
    return {run.name: run for run in (find_run(name, jobs) for name in names)}


def trained_models(saves: Location) -> dict[str, Record]:
    """The run.json of each finished run and of each sweep's best, by its folder."""
    found = {}
    for folder in (each for top in _folders(saves) for each in (top, top / BEST_FOLDER)):
        with suppress(UserError), reading_runs():  # such as a run of a later version
            run = (folder / RESULTS_FILE).exists() and RunFolder(folder).stored_run()
            if run and run["config"]["do_train"]:
                found[folder.name] = run
    return found


def _records(lines: Sequence[str | bytes]) -> list[Record]:
    """Leaves out a line that is still being written, or that a crash has damaged."""
    found = []
    for line in lines:
        with suppress(ValueError, TypeError):
            found.append(dict(json.loads(line)))
    return found


@lru_cache  # once for each job, and not for each poll: it checks every file, and warns of damage
def _last_checkpoint(folder: Location, job_id: str) -> str | None:
    last = RunFolder(folder).last_checkpoint()
    return last.location.last_part if last else None


def _folders(top: Location, depth: int = _MAX_DEPTH) -> list[Location]:
    """The run folders under `top`. LLaMA-Factory's users nest them, as in saves/model/lora/sft."""
    try:
        names, files = top.names(), top.files(recursive=False)
    except UserError:
        if depth == _MAX_DEPTH:
            raise
        return []  # such as another user's, or a volume's lost+found
    if depth < _MAX_DEPTH and set(RUN_MARKERS).intersection(names):
        return [top]
    inner = [top / name for name in names if depth and name not in files]
    return [found for each in inner for found in _folders(each, depth - 1)]


def _non_default_keys(stored: Record) -> Record:
    """The keys that are not at their defaults."""
    config = STAGES[stored["stage"]]
    defaults: dict[str, Any] = {
        name: {} if option.default is MISSING else option.default
        for name, option in options_of(config).items()
    }
    defaults = {k: asdict(v) if is_dataclass(v) else v for k, v in defaults.items()}  # type: ignore[arg-type]
    defaults = as_text(defaults | config.defaults)
    return {key: value for key, value in as_text(stored).items() if defaults.get(key) != value}
