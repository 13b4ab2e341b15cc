"""Checkpoints: whole fp32 tensors by parameter name, so any worker count and ZeRO stage reads them.

The rate and the random state follow from the step number. Each also holds the model as a finished
run would, so that it can be served or exported.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from raytune_llm.models.model import of_network
from raytune_llm.models.origin import FORMAT_VERSION
from raytune_llm.models.saving import Saver
from raytune_llm.training.engine import WEIGHT
from raytune_llm.training.learner import Learner
from raytune_llm.training.optimizers import updates_taken

_STATE = "state.json"


def save_model(learner: Learner, saver: Saver, folder: Path) -> None:
    weights = of_network(learner.collect()) | saver.frozen_weights(keep=learner.world.is_first)
    if learner.world.is_first:
        saver.save(weights, folder)


def save_checkpoint(learner: Learner, saver: Saver, state: dict[str, Any], folder: Path) -> None:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}.partial")
    if learner.world.is_first:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
    save_model(learner, saver, draft)
    for slot in (WEIGHT, *_slots(learner)):
        tensors = learner.collect(slot)
        if learner.world.is_first:
            save_file(tensors, draft / f"{slot}.safetensors")
    if learner.world.is_first:
        updates = updates_taken(learner.engine.optimizers)
        state = {"format_version": FORMAT_VERSION, "updates": updates} | state
        (draft / _STATE).write_text(json.dumps(state))
        draft.rename(folder)


def load_checkpoint(learner: Learner, folder: Path) -> dict[str, Any]:
    """Gives the state that it was saved with."""
    if not learner.is_sound():  # priming would be skipped, and hand the model nothing
        for weight in learner.held():
            weight.data.zero_()
    _write_slot(learner, folder, WEIGHT)
    state = json.loads((folder / _STATE).read_text())
    learner.prime(state["updates"])
    for slot in _slots(learner):
        _write_slot(learner, folder, slot)
    return state


def _slots(learner: Learner) -> list[str]:
    return sorted(
        {slot for name in learner.model.trainable() for slot in learner.engine.slots(name)}
    )


def _write_slot(learner: Learner, folder: Path, slot: str) -> None:
    with safe_open(folder / f"{slot}.safetensors", framework="pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is no dict)
            learner.engine.write(name, slot, tensors.get_tensor(name))
