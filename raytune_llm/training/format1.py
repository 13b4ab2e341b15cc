"""What it takes to resume or overwrite a run folder of format 1.

That format kept no manifest of its files, resolved a few settings otherwise, and stored a weaker
digest of its data.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from raytune_llm.data.rows.turns import WEIGHT_KEYS
from raytune_llm.data.sources.files import format_of
from raytune_llm.storage.location import Location
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

_OF_ANY_MODEL = (
    *("origin.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_OF_AN_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_INDEX = "model.safetensors.index.json"
_CURVES = ("loss", "accuracy", "perplexity", "rewards_margins", "reward", "kl", "divergence")
_CARD = re.compile(
    r"---\n([^\n]+\n)+---\n\n# .*\n\n`.*`, trained with raytune-llm's .* the row counts\.\n\n"
    r"(This adapter was trained .*\n\n)?\| Metric \| Value \|\n\|---\|---\|\n(\| .* \|\n)*"
)

# What format 1 read wrongly and still kept, as it shows in a row's JSON.
_MISREAD_KEYS = (*WEIGHT_KEYS, "masked", "type", "system_(?:message|instruction)", "chosen_[a-z]+")
_PASSAGES = "(?:context|passage|paragraph|document|article)s?"
_MISREAD_BY_FORMAT_1 = re.compile(
    rf"""
    "\s* (?: {"|".join(_MISREAD_KEYS)} | {_PASSAGES} ) \s*\\?"\s*:
    | "completion"\s*:\s*\[
    | \A (?=.*"instruction") (?=.*"(?:question|query|problem)")
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def resolved_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The values that format 1 resolved the same command to, where they differ from today's."""
    changes: dict[str, Any] = {"do_eval": (False, None)}  # there it won over `eval_strategy`
    if earlier.get("stage") == "grpo":
        changes["truncation_strategy"] = ("left", None)
        if earlier.get("teacher_model_server"):
            changes["temperature"] = (0.9, 1)
    return {k: pair[0] for k, pair in changes.items() if (earlier.get(k), now.get(k)) == pair}


def may_be_encoded_otherwise(stored: Mapping[str, Any], job: Job, plan: Plan) -> bool:
    """Whether the same rows may give other tokens now. Its digest cannot tell that from an edit."""
    sources = [source for split in job.sources.values() for source in split]
    formats = {format_of(getattr(part, "path", "")) for each in sources for part in each.parts}
    earlier = list(stored.get("data", {}).values())
    counts = [*earlier, *(each.record() for each in plan.counts.values())]
    compared = sum(each.rows for each in plan.counts.values())  # of a stream, only its start
    rows = (row.text for each in sources for row in islice(each.rows(), compared))
    if not formats <= {"json", "csv", "tsv", "parquet"}:  # it counted the others' rows wrongly
        return True
    if earlier and compared != sum(
        each["kept"] + sum(each["dropped"].values()) for each in earlier
    ):
        return any('"instances"' in row for row in rows)  # of which it read only the first
    markers = job.template.markers.all
    return (
        bool(job.template.printed_dates)
        or "parquet" in formats
        or any(each["dropped"] or each["cut"] or each["noted"] for each in counts)
        or any(_MISREAD_BY_FORMAT_1.search(row) or any(m in row for m in markers) for row in rows)
    )


def files_of_run(folder: Location) -> Iterator[str]:
    """The files that a run wrote, in a folder with no manifest.

    They are recognised by their exact names, and by what the run's own files list. A file in doubt
    is left to the user.
    """
    run = _read(folder / "run.json")
    if "format_version" not in run:
        return
    config = run["config"]
    yield from ("run.json", "trainer_log.jsonl", "all_results.json")
    if config.get("log_completions"):
        yield "completions.jsonl"
    if config.get("val_size") or config.get("eval_dataset"):
        yield "eval_results.json"
    if config.get("do_predict") or config.get("predict_with_generate"):
        yield from ("generated_predictions.jsonl", "predict_results.json")
    in_checkpoints: set[tuple[str, int | None]] = set()
    for name in folder.names():
        if re.fullmatch(r"checkpoint-\d+", name):
            sizes = _of_checkpoint(folder / name, run["run_id"])
            in_checkpoints.update(sizes.items())
            yield from (f"{name}/{each}" for each in sizes)
        elif re.fullmatch(r"\.checkpoint-\d+\.partial", name) and not (folder / name).is_link:
            yield from (f"{name}/{each}" for each in (folder / name).files())
    if config["do_train"]:
        is_saved = (folder / "origin.json").exists()  # the last of a model's files
        names = _of_model(folder, is_whole=config["finetuning_type"] in ("full", "freeze"))
        yield from (n for n in names if is_saved or (n, (folder / n).size) in in_checkpoints)
        yield from _of_reports(folder)


def _of_model(folder: Location, is_whole: bool) -> Iterator[str]:
    yield from _OF_ANY_MODEL
    if is_whole:
        shards = set(_read(folder / _INDEX).get("weight_map", {}).values())
        yield from ("config.json", _INDEX, *(shards or ["model.safetensors"]))
        return
    yield from _OF_AN_ADAPTER
    for number in range(_read(folder / "origin.json").get("merged_adapters", 0)):
        yield from (f"merged_adapters/{number}/{n}" for n in (*_OF_AN_ADAPTER, "adapter_model.bin"))


def _of_reports(folder: Location) -> Iterator[str]:
    if _CARD.fullmatch((folder / "README.md").read().decode(errors="replace")):
        yield "README.md"
    if (folder / "train_results.json").exists():  # it is written before the curves
        yield "train_results.json"
        logged = (folder / "trainer_log.jsonl").read().replace(b"/", b"_")
        keys = (*_CURVES, *(f"eval_{key}" for key in _CURVES))
        yield from (f"training_{key}.png" for key in keys if f'"{key}":'.encode() in logged)


def _of_checkpoint(folder: Location, run_id: str) -> dict[str, int]:
    """The files of one of this run's checkpoints that are unchanged, with their sizes."""
    state = _read(folder / "state.json")
    if state.get("run", {}).get("run_id") != run_id:
        return {}
    sizes = {name: stat.size for name, stat in folder.files().items()}
    return {
        n: size for n, size in sizes.items() if n == "state.json" or state["files"].get(n) == size
    }


def _read(file: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read()))
    except (ValueError, TypeError):
        return {}
