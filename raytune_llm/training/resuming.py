"""What a run goes on from: its own folder's last checkpoint, a given one, or nothing."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from raytune_llm.config.stages import SftConfig
from raytune_llm.data.rows.turns import WEIGHT_KEYS
from raytune_llm.data.sources.files import format_of
from raytune_llm.data.stream import HeldOutBy
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo
from raytune_llm.models.lineage import fingerprint
from raytune_llm.models.origin import RESULTS_FILE, RUN_FILE
from raytune_llm.models.source import ModelSource
from raytune_llm.storage.location import Location
from raytune_llm.training.folder_checks import check_folder, holds_work
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import STATE_FILE, Checkpoint, Record, RunFolder, as_stored

log = logging.getLogger(__name__)


# These may change between a run and its resumption: they do not alter what is learned.
FREE_KEYS = {
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "resume_only_model",
    "logging_steps",
    "logging_strategy",
    "save_steps",
    "save_strategy",
    "save_total_limit",
    "eval_steps",
    "do_predict",
    "predict_with_generate",
    "report_to",
    "run_name",
    "num_workers",
    "resources_per_worker",
    "sequence_parallel_size",
    "resource_timeout",
    "max_failures",
    "stall_timeout",
    "max_num_seqs",
    "prefill_chunk_size",
    "kv_cache_tokens",
    "cuda_graphs",
    "deepspeed",
    "deployments",
    "max_tokens_per_pass",
    "gradient_checkpointing",
    "cache_dir",
    "device_memory",
    "flash_attn",
    "enable_liger_kernel",
    "tokenized_path",
    "overwrite_cache",
    "preprocessing_num_workers",
    "log_completions",
    "num_sample_generations",
    "reward_timeout",
    "reward_num_workers",
    "server_timeout",
    "vllm_server_base_url",
    "vllm_server_host",
    "vllm_server_port",
    "vllm_server_timeout",
}

# With `resume_from_checkpoint` these may too, and are named.
LENGTH_KEYS = {"max_steps", "num_train_epochs"}
_EXPLICIT_KEYS = ("resume_from_checkpoint", "resume_only_model")

WAYS_OUT = "Choose another `output_dir`, or set `overwrite_output_dir` to replace it."


class Resumption(NamedTuple):
    run: Record | None = None  # whose data and step size must be kept
    checkpoint: Checkpoint | None = None  # without a `run`, only its weights are taken
    is_in_place: bool = False  # that run is the folder's own


def find_resumption(job: Job, folder: RunFolder, starts_anew: bool = False) -> Resumption:
    """With `starts_anew`, the folder's own run is to be replaced, though its settings are these."""
    settings, stored = job.config.run, folder.stored_run()
    check_folder(job, folder, stored)
    if not (stored or settings.overwrite_output_dir) and holds_work(folder):
        raise UserError(f"{folder.location} is not empty. {WAYS_OUT}")
    is_free = settings.overwrite_output_dir or not holds_work(folder)
    if stored and not starts_anew and _repeats(job, stored):
        own = _own_resumption(job, folder, stored, is_free)
        if own.checkpoint or not (is_free or settings.resume_from_checkpoint):
            return own
        is_free = True  # it has nothing to go on from
    if not settings.resume_from_checkpoint:
        return Resumption()

    given = _open(Location(str(settings.resume_from_checkpoint)))
    is_in_place = folder.location.holds(given.location)
    if is_in_place:
        _check_rewinding(job, folder, given)
    elif not is_free:
        raise UserError(f"{folder.location} holds another run. {WAYS_OUT}")
    if settings.resume_only_model:
        return Resumption(None, given)
    if differences := _differences(job, given.run):
        raise UserError(
            f"{given.location} is from another run: {differences}. To take only its weights, set "
            "`resume_only_model`."
        )
    return Resumption(given.run, given, is_in_place)


def _repeats(job: Job, stored: Record) -> bool:
    """A command that is run again goes on from its own last checkpoint, not the one it names."""
    settings = job.config.run
    return not settings.resume_from_checkpoint or all(
        as_stored(stored["config"].get(key)) == as_stored(getattr(settings, key))
        for key in _EXPLICIT_KEYS
    )


def _own_resumption(job: Job, folder: RunFolder, stored: Record, is_free: bool) -> Resumption:
    """An unfinished run with these settings goes on, even where it may be replaced."""
    if (folder.location / RESULTS_FILE).exists():
        obstacle = "a finished run"
    elif differences := _differences(job, stored):
        obstacle = f"another run: {differences}"
    else:
        return Resumption(stored, folder.last_checkpoint(), is_in_place=True)
    if not is_free:
        raise UserError(f"{folder.location} holds {obstacle}. {WAYS_OUT}")
    if holds_work(folder):
        log.info("%s holds %s. This one replaces it.", folder.location, obstacle)
    return Resumption()


def _open(location: Location) -> Checkpoint:
    names = location.names()
    if RUN_FILE in names and (last := RunFolder(location).last_checkpoint()):
        return last
    if STATE_FILE not in names:
        raise UserError(
            f"{location} holds no whole checkpoint of raytune-llm. To start from a model, give it "
            "as `model_name_or_path`."
        )
    return Checkpoint.open(location)


def _check_rewinding(job: Job, folder: RunFolder, given: Checkpoint) -> None:
    is_its_own = given.run["run_id"] == (folder.stored_run() or {}).get("run_id")
    is_direct = folder.checkpoint(given.step).holds(given.location)
    if job.config.run.resume_only_model or not is_its_own or not is_direct:
        raise UserError(
            f"`output_dir` holds {given.location}, which this run reads. Choose another."
        )
    last = folder.last_checkpoint() or given
    has_more = last.step > given.step or (folder.location / RESULTS_FILE).exists()
    if has_more and not job.config.run.overwrite_output_dir:
        raise UserError(f"{folder.location} holds what came after step {given.step}. {WAYS_OUT}")


def changed_settings(earlier: Record, now: Record, format_version: int) -> dict[str, str]:
    """By key, how each that alters a run has changed. Credentials do not count."""
    earlier, now = as_stored(earlier), as_stored(now)
    if format_version == 1:
        now |= _as_in_format_1(earlier, now)
    return {
        key: f"`{key}` was {value!r} and is now {now.get(key)!r}"
        for key, value in earlier.items()
        if key not in FREE_KEYS and now.get(key) != value
    }


def _as_in_format_1(earlier: Record, now: Record) -> Record:
    """A run stores its settings as resolved. These are what format 1 made of the same command."""
    changes: Record = {"do_eval": (False, None)}  # it used to win over `eval_strategy`
    if earlier.get("stage") == "grpo":
        changes["truncation_strategy"] = ("left", None)
        if earlier.get("teacher_model_server"):
            changes["temperature"] = (0.9, 1)
    return {k: pair[0] for k, pair in changes.items() if (earlier.get(k), now.get(k)) == pair}


def _differences(job: Job, earlier: Record) -> str:
    changes = changed_settings(earlier["config"], job.config.flat(), earlier["format_version"])
    free = vars(job.config.generation) if isinstance(job.config, SftConfig) else {}
    lengths = LENGTH_KEYS if job.config.run.resume_from_checkpoint else set()
    found = [change for key, change in changes.items() if key not in {*free, *lengths}]
    found += [
        f"{name} has been edited"
        for name, function in job.functions.items()
        if earlier["functions"].get(name, function.digest) != function.digest
    ]
    if not found:
        found = [
            f"the {role} model has other weights now"
            for role, marks in fingerprints(job).items()
            if earlier["fingerprints"].get(role, marks) != marks
        ]
    if not found:
        for key in lengths & changes.keys():
            log.warning("%s, so the rate follows another schedule from here.", changes[key])
    return "; ".join(found)


def fingerprints(job: Job) -> dict[str, list[str | None]]:
    """Of the folders that each role loads. Behind a URI, the files' sizes and dates must do."""

    def mark(repo: Repo) -> str | None:
        if repo.hub != "uri":
            return fingerprint(repo)
        files = sorted(Location(repo.name).files(recursive=False).items())
        weights = [each for each in files if each[0].endswith((".safetensors", ".bin"))]
        return hashlib.sha256(ascii(weights).encode()).hexdigest()[:16]

    return {role: list(map(mark, _repos(models))) for role, models in job.models.items()}


def _repos(models: Iterable[ModelSource]) -> list[Repo]:
    return [repo for each in models for repo in (each.base, *(a.repo for a in each.adapters))]


Stored = Mapping[str, Any]  # a run.json or a sweep.json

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


def with_recorded_date(job: Job, stored: Stored | None) -> Job:
    if not (stored and stored.get("template_date")):
        return job
    return replace(job, template=job.template.at(datetime.fromisoformat(stored["template_date"])))


def recorded_holding_out(stored: Stored | None) -> HeldOutBy:
    return stored.get("held_out_by", "position") if stored else "tokens"


def is_same_data(stored: Stored, job: Job, plan: Plan) -> bool:
    if stored["format_version"] > 1:
        return stored["data_digests"] == plan.data_record()["data_digests"]
    if stored["data_digests"] == {split: each.token_digest for split, each in plan.counts.items()}:
        return True
    if not _may_be_encoded_otherwise(stored, job, plan):
        return False
    log.warning(
        "This began in format 1, which encoded some of these rows otherwise, so the data cannot be "
        "compared. It goes on with the rows as they are encoded now; held-out rows may differ."
    )
    return True


def _may_be_encoded_otherwise(stored: Stored, job: Job, plan: Plan) -> bool:
    """Format 1 has only a digest of the tokens, which cannot tell that from an edit."""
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
