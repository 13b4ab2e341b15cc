"""Writes a sweep's results (trials.csv, report.html, best.yaml, best/) and prunes its trials."""

import logging
import shutil
from fnmatch import fnmatch
from typing import Any

import yaml

from raytune_llm.errors import UserError, without_secrets
from raytune_llm.models.origin import MARKS_OF_A_MODEL, MERGED_ADAPTERS, RESULTS_FILE, RUN_FILE
from raytune_llm.search.space import as_text
from raytune_llm.search.state import BEST_FILE, BEST_FOLDER, REPORT_FILE, TABLE_FILE, SweepState
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import as_csv
from raytune_llm.storage.copies import temporary_copy
from raytune_llm.storage.location import Location
from raytune_llm.training.run_folder import RunFolder

log = logging.getLogger(__name__)

_LARGE_FILES = ("checkpoint-*", "*.safetensors*", "tokenizer.json", f"{MERGED_ADAPTERS}/*")


def prune(state: SweepState) -> None:
    """Deletes the model files of each ended trial but the best. Their logs stay."""
    best = state.best
    for trial in state.trials:
        if trial.status != "running" and trial is not best and not trial.is_pruned:
            RunFolder(state.folder_of(trial)).remove(_is_model_file)
            trial.is_pruned = True


def _is_model_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*MARKS_OF_A_MODEL, *_LARGE_FILES))


def write_results(sweep: Sweep) -> dict[str, Any]:
    from raytune_llm.search.report import as_html  # matplotlib is slow to import

    state, folder = sweep.state, sweep.folder
    prune(state)
    state.save()
    html = as_html(sweep).encode(errors="backslashreplace")
    table, report = state.manifest.write_all({TABLE_FILE: as_csv(state), REPORT_FILE: html})
    if not (best := state.best):
        first = next((trial for trial in state.trials if trial.status == "failed"), None)
        if not first:  # ASHA can stop a resumed trial in favour of those it had stopped
            raise UserError(f"No trial finished: all stopped early. See {table}.")
        raise UserError(
            f"No trial finished; {table} has the reasons. The first, in "
            f"{first.name}:\n{first.reason}"
        )
    keys = sweep.keys_of(best)
    text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
    config = state.manifest.write(BEST_FILE, text.encode())
    _keep_as_best(RunFolder(state.folder_of(best)), state.run_folders()[BEST_FOLDER])
    state.is_finished = True
    state.save()
    point = ", ".join(f"{k} {as_text(v)}" for k, v in without_secrets(best.point).items())
    log.info("The best is %s, with %s %.4g: %s.", best.name, state.metric.name, best.score, point)
    names = BEST_FOLDER, config.last_part, report.last_part
    log.info("%s has its model in %s/, %s and %s.", folder, *names)
    return {
        "trial": best.name,
        state.metric.name: best.score,
        "config": keys,
        "run_folder": (folder / BEST_FOLDER).name,
    }


def _keep_as_best(source: RunFolder, target: RunFolder) -> None:
    """Copies the best trial to `best/`, without its checkpoints or any file of the user's."""
    if _holds_copy(target, source):  # keep it: it may be edited, or the only copy left
        return
    if not _holds_model(source):
        raise UserError(
            f"{source.location} was the best trial, and its model is gone. To train it again, give "
            f"the sweep's {BEST_FILE} to `raytune-llm train`."
        )
    names = [name for name in source.manifest.names() if not name.startswith(("checkpoint-", "."))]
    with temporary_copy(source.location, target.location.name) as copy, target.staging() as draft:
        for name in (name for name in names if (copy / name).is_file()):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy / name, draft / name)
        target.remove(lambda name: True)


def _holds_copy(target: RunFolder, source: RunFolder) -> bool:
    """Whether `target` is a copy of that trial. Reads only `target`: the trial may be deleted."""
    records = [RUN_FILE, RESULTS_FILE]
    if target.manifest.ours(records) != records or not _holds_model(target):
        return False
    trial = Location(target.read_json(RUN_FILE)["config"]["output_dir"])
    return trial.last_part == source.location.last_part


def _holds_model(folder: RunFolder) -> bool:
    weights = [n for n in folder.manifest.names() if "/" not in n and n.endswith(".safetensors")]
    return bool(weights) and all((folder.location / name).exists() for name in weights)
