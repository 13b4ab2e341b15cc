"""Writing and reading a run's checkpoints, and writing its final model.

A checkpoint holds three things:
- what `Learner.save` writes, which any worker count and ZeRO stage can load;
- the model as a finished run would save it, so that it can be served or exported;
- the loop's state, the run's record and its log so far, so that it needs nothing beside it.

The learning rate and the random state are not stored: they follow from the step number.
"""

import json
import uuid
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from raytune_llm.errors import without_secrets
from raytune_llm.models.model import network_weights
from raytune_llm.models.origin import FORMAT_VERSION, RUN_FILE, STATE_FILE
from raytune_llm.models.saving import Saver
from raytune_llm.storage.copies import temporary_copy
from raytune_llm.storage.location import Location
from raytune_llm.training.learner import Learner
from raytune_llm.training.run_folder import CARD_FILE, TRAINER_LOG, RunFolder

State = dict[str, Any]

_NOWHERE = nullcontext(Path())  # only rank 0 writes; the others help to gather the weights


def save_model(learner: Learner, saver: Saver, folder: RunFolder) -> None:
    with folder.staging() if learner.comm.is_rank0 else _NOWHERE as staged:
        _write_model(learner, saver, staged)


def save_checkpoint(learner: Learner, saver: Saver, state: State, folder: RunFolder) -> None:
    is_rank0 = learner.comm.is_rank0
    with folder.staging_checkpoint(state["step"]) if is_rank0 else _NOWHERE as staged:
        _write_model(learner, saver, staged)
        learner.save(staged)
        if is_rank0:
            _add_run_state(state, folder, staged)


def load_checkpoint(learner: Learner, location: Location, weights_only: bool = False) -> State:
    """Load it into the learner. Returns the state that it was saved with, and its `log`."""
    # The broadcast also makes the other workers wait, if rank 0 is still writing this checkpoint.
    with temporary_copy(location, learner.comm.broadcast(uuid.uuid4().hex)) as folder:
        learner.load(folder, weights_only=weights_only, shown_as=str(location))
        state = json.loads((folder / STATE_FILE).read_text())
        state["log"] = (folder / TRAINER_LOG).read_bytes()
        learner.comm.barrier()  # the workers of a node share the copy
    return state


def _write_model(learner: Learner, saver: Saver, folder: Path) -> None:
    engine, is_rank0 = learner.engine, learner.comm.is_rank0
    weights = network_weights(engine.state_dict(keep=is_rank0))
    weights |= engine.cpu_copies(saver.frozen_weights(), keep=is_rank0)
    if is_rank0:
        saver.save(weights, folder)
        (folder / CARD_FILE).unlink(missing_ok=True)  # PEFT's, which is an empty form


def _add_run_state(state: State, folder: RunFolder, staged: Path) -> None:
    """Copy in the log, and extend the learner's state file. That lists every other file's size."""
    folder.flush()
    (staged / TRAINER_LOG).write_bytes((folder.location / TRAINER_LOG).read())
    files = Location(str(staged)).files()
    about = {
        "format_version": FORMAT_VERSION,
        **json.loads((staged / STATE_FILE).read_text()),
        "run": folder.read_json(RUN_FILE),
        "files": {name: stat.size for name, stat in files.items() if name != STATE_FILE},
    }
    (staged / STATE_FILE).write_text(json.dumps(without_secrets(about | state)))
