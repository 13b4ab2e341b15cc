"""The driver's part in a client's `save` and `load`. A save is a finished run's folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raytune_llm.errors import UserError
from raytune_llm.models.origin import STATE_FILE
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import locked
from raytune_llm.training.folder_checks import check_folder, holds_work
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan, new_id
from raytune_llm.training.resuming import fingerprints
from raytune_llm.training.run_folder import Checkpoint, Record, RunFolder, as_stored


@dataclass
class Progress:
    """What a checkpoint keeps of the driver's state."""

    run_id: str = field(default_factory=new_id)
    step: int = 0
    samples: int = 0  # the calls of `sample` so far, which seed the next
    records: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Progress":
        """A client goes on in another client's folder, but never in that of `train`."""
        state = json.loads((checkpoint.location / STATE_FILE).read())
        records = RunFolder(checkpoint.location).records()
        if own := state.get("client"):
            return cls(
                checkpoint.run["run_id"], own["step"], own["samples"], records[: own["step"]]
            )
        return cls(step=checkpoint.step)


def find_checkpoint(location: Location, job: Job) -> Checkpoint:
    """A checkpoint's folder, or the last one in an output folder."""
    is_checkpoint = (location / STATE_FILE).exists()
    found = Checkpoint.open(location) if is_checkpoint else RunFolder(location).last_checkpoint()
    if not found:
        raise UserError(
            f"{location} holds no checkpoint. To start from a model that has none, give it as "
            "`model_name_or_path`."
        )
    own = fingerprints(job)["policy"]
    if job.config.tuning.makes_adapter and found.run["fingerprints"].get("policy", own) != own:
        raise UserError(
            f"{found.location} was trained on other weights than this client's model, those of "
            f"{found.run['base_model']}. Give the client the `model_name_or_path` that it had."
        )
    return found


def save(
    job: Job,
    plan: Plan,
    progress: Progress,
    call: Callable[..., Any],
    on_saved: Callable[[Location], None],
) -> None:
    """Write to the job's folder. `on_saved` hears of the checkpoint before any older one goes."""
    from raytune_llm.training.reports import write_reports  # matplotlib is slow to import

    folder, settings, step = RunFolder(job.folder), job.config.run, progress.step
    number = max(step, 1)  # checkpoints count from 1
    with locked(job.folder) as token:
        stored = folder.stored_run()
        check_folder(job, folder, stored)
        is_own = stored and stored["run_id"] == progress.run_id
        if holds_work(folder) and not (is_own or settings.overwrite_output_dir):
            held = "holds another run" if stored else "is not empty"
            raise UserError(f"{job.folder} {held}. Choose another folder, or pass overwrite=True.")
        call("require_saveable", job.folder, token)
        plan = replace(plan, run_id=progress.run_id, steps_done=number, total_steps=step)
        folder.start(job, replace(plan, fingerprints=fingerprints(job)))
        records = [as_stored(each) for each in progress.records or [{"current_steps": step}]]
        folder.replace_log("".join(f"{json.dumps(each)}\n" for each in records).encode())
        state = {"step": number, "client": {"step": step, "samples": progress.samples}}
        call("save", job.folder, state)
        on_saved(folder.checkpoint(number))
        if limit := settings.save_total_limit:
            folder.keep_checkpoints(limit, number, also=None)
        write_reports(job, folder)
