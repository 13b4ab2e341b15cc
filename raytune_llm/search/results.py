"""What a sweep leaves in its folder."""

import fnmatch
import logging
import shutil
from typing import Any

import yaml

from raytune_llm.errors import UserError
from raytune_llm.models.origin import MARKS_OF_A_MODEL, MERGED_ADAPTERS, RESULTS_FILE
from raytune_llm.search.ledger import BEST_FILE, BEST_FOLDER, REPORT_FILE, TABLE_FILE, Ledger
from raytune_llm.search.space import as_text
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import as_csv
from raytune_llm.storage.copies import passing_copy
from raytune_llm.training.run_folder import RunFolder

log = logging.getLogger(__name__)

_BULKY = ("checkpoint-*", "*.safetensors*", "tokenizer.json", MERGED_ADAPTERS)
_NOT_OF_THE_MODEL = shutil.ignore_patterns("checkpoint-*", ".*")


def prune(ledger: Ledger) -> None:
    """A trial that has lost keeps its logs, and nothing that could pass for a model."""
    best = ledger.best
    for trial in ledger.trials:
        if trial.status != "running" and trial is not best and not trial.is_pruned:
            folder = RunFolder(ledger.folder_of(trial))
            names = folder.location.names()
            for pattern in (*MARKS_OF_A_MODEL, *_BULKY):
                for name in fnmatch.filter(names, pattern):
                    folder.remove(folder.location / name)
            trial.is_pruned = True


def write_results(sweep: Sweep) -> dict[str, Any]:
    from raytune_llm.search.report import as_html  # matplotlib is slow to import

    ledger, folder = sweep.ledger, sweep.folder
    prune(ledger)
    ledger.save()
    (folder / TABLE_FILE).write(as_csv(ledger))
    (folder / REPORT_FILE).write(as_html(sweep).encode(errors="backslashreplace"))
    if not (best := ledger.best):
        first = next((trial for trial in ledger.trials if trial.status == "failed"), None)
        if not first:  # one that starts again can be stopped by those that it had stopped
            raise UserError(f"No trial finished: all stopped early. See {folder / TABLE_FILE}.")
        raise UserError(
            f"No trial finished; {folder / TABLE_FILE} has the reasons. The first, in "
            f"{first.name}:\n{first.reason}"
        )
    keys = sweep.keys_of(best)
    text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
    (folder / BEST_FILE).write(text.encode())
    (folder / BEST_FOLDER).remove()
    with (
        passing_copy(ledger.folder_of(best), owner=folder.name) as source,
        (folder / BEST_FOLDER).creating(last=(*MARKS_OF_A_MODEL, RESULTS_FILE)) as target,
    ):
        shutil.copytree(source, target, ignore=_NOT_OF_THE_MODEL, dirs_exist_ok=True)
    point = ", ".join(f"{key} {as_text(value)}" for key, value in best.point.items())
    log.info("The best is %s, with %s %.4g: %s.", best.name, ledger.metric.name, best.score, point)
    log.info("%s has its model in %s/, %s and %s.", folder, BEST_FOLDER, BEST_FILE, REPORT_FILE)
    return {
        "trial": best.name,
        ledger.metric.name: best.score,
        "config": keys,
        "run_folder": (folder / BEST_FOLDER).name,
    }
