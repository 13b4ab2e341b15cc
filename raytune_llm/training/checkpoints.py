"""Checkpoints: whole fp32 tensors by parameter name, so any worker count and ZeRO stage reads them.

The rate and the random state follow from the step number. Each also holds the model as a finished
run would, so that it can be served or exported.
"""

import json
import uuid
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from raytune_llm.engines.base import WEIGHT
from raytune_llm.engines.optimizers import updates_taken
from raytune_llm.errors import UserError, some_of, without_secrets
from raytune_llm.models.model import network_weights
from raytune_llm.models.origin import FORMAT_VERSION, RUN_FILE
from raytune_llm.models.saving import Saver
from raytune_llm.models.sharding import shape_of
from raytune_llm.storage.copies import temporary_copy
from raytune_llm.storage.location import Location
from raytune_llm.training.learner import Learner
from raytune_llm.training.run_folder import CARD_FILE, STATE_FILE, TRAINER_LOG, RunFolder

State = dict[str, Any]

_NOWHERE = nullcontext(Path())  # only the first worker writes


def save_model(learner: Learner, saver: Saver, folder: RunFolder) -> None:
    with _for_first(learner, folder.staging()) as path:
        _write_model(learner, saver, path)


def save_checkpoint(learner: Learner, saver: Saver, state: State, folder: RunFolder) -> None:
    """With the run's record and its log so far, so that it needs nothing beside it."""
    is_first = learner.comm.is_rank0
    with _for_first(learner, folder.drafting_checkpoint(state["step"])) as draft:
        _write_model(learner, saver, draft)
        for slot in (WEIGHT, *_slots(learner)):
            tensors = learner.collect(slot)
            if is_first:
                save_file(tensors, draft / f"{slot}.safetensors")
        if is_first:
            folder.flush()
            (draft / TRAINER_LOG).write_bytes((folder.location / TRAINER_LOG).read())
            about = {
                "format_version": FORMAT_VERSION,
                "updates": updates_taken(learner.engine.optimizers),
                "loss_scale": learner.engine.loss_scale(),
                "run": folder.read_json(RUN_FILE),
                "files": {n: stamp.size for n, stamp in Location(str(draft)).files().items()},
            }
            (draft / STATE_FILE).write_text(json.dumps(without_secrets(about | state)))


def load_checkpoint(learner: Learner, location: Location, only_weights: bool = False) -> State:
    """Gives the state that it was saved with, and its `log`."""
    if not learner.is_sound():  # priming would be skipped, and hand the model nothing
        for weight in learner.held():
            weight.data.zero_()
    with temporary_copy(location, learner.comm.broadcast(uuid.uuid4().hex)) as folder:
        state = json.loads((folder / STATE_FILE).read_text())
        state["log"] = (folder / TRAINER_LOG).read_bytes()
        _require_same_weights(learner, folder, location)
        _write_slot(learner, folder, WEIGHT)
        learner.prime(0 if only_weights else state["updates"])
        if not only_weights:
            learner.engine.restore_loss_scale(state["loss_scale"])
            for slot in _slots(learner):
                _write_slot(learner, folder, slot)
        learner.comm.all_gather(None)  # the others are done with the copy
    return state


def _for_first(learner: Learner, writing: AbstractContextManager[Path]) -> Any:
    return writing if learner.comm.is_rank0 else _NOWHERE


def _write_model(learner: Learner, saver: Saver, folder: Path) -> None:
    weights = network_weights(learner.collect()) | saver.frozen_weights(keep=learner.comm.is_rank0)
    if learner.comm.is_rank0:
        saver.save(weights, folder)
        (folder / CARD_FILE).unlink(missing_ok=True)  # PEFT's, which is an empty form


def _require_same_weights(learner: Learner, folder: Path, location: Location) -> None:
    with safe_open(folder / f"{WEIGHT}.safetensors", framework="pt") as file:
        stored = {(n, tuple(file.get_slice(n).get_shape())) for n in file.keys()}  # noqa: SIM118
    trained = {(name, tuple(shape_of(w))) for name, w in learner.model.trainable().items()}
    if unlike := {name for name, _ in stored ^ trained}:
        raise UserError(
            f"{location} does not hold the weights that this run trains; see "
            f"{some_of(unlike, most=1)}. Tune as it did, or give it as `model_name_or_path`."
        )


def _slots(learner: Learner) -> list[str]:
    return sorted(
        {slot for name in learner.model.trainable() for slot in learner.engine.slots(name)}
    )


def _write_slot(learner: Learner, folder: Path, slot: str) -> None:
    with safe_open(folder / f"{slot}.safetensors", framework="pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is no dict)
            learner.engine.write(name, slot, tensors.get_tensor(name))
