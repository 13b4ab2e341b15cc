"""Checkpoints: whole fp32 tensors by parameter name, so any worker count and ZeRO stage reads them.

The rate, the random state and the place in the data all follow from the step number.
"""

import json
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from raytune_llm.models.source import FORMAT_VERSION
from raytune_llm.training.engine import WEIGHT
from raytune_llm.training.learner import Learner

_SLOTS = (WEIGHT, "exp_avg", "exp_avg_sq")
_STATE = "state.json"


def save_checkpoint(learner: Learner, step: int, folder: Path) -> None:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}.partial")
    if learner.world.is_first:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
    for slot in _SLOTS:
        tensors = learner.collect(slot)
        if learner.world.is_first:
            save_file(tensors, draft / f"{slot}.safetensors")
    if learner.world.is_first:
        updates = int(next(iter(learner.engine.optimizer.state.values()))["step"])
        state = {"format_version": FORMAT_VERSION, "step": step, "updates": updates}
        (draft / _STATE).write_text(json.dumps(state))
        draft.rename(folder)


def load_checkpoint(learner: Learner, folder: Path) -> None:
    _write_slot(learner, folder, WEIGHT)
    learner.prime(json.loads((folder / _STATE).read_text())["updates"])
    for slot in _SLOTS[1:]:
        _write_slot(learner, folder, slot)


def _write_slot(learner: Learner, folder: Path, slot: str) -> None:
    with safe_open(folder / f"{slot}.safetensors", framework="pt") as tensors:
        for name in learner.model.trainable():
            learner.engine.write(name, slot, tensors.get_tensor(name))
