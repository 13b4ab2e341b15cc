"""What a run resumes from: its own folder's last checkpoint, a given one, or nothing.

A run resumes only with the settings, models, functions and data that it began with. This module
compares those with the stored record, and names what differs.
"""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from raytune_llm.config.stages import SftConfig
from raytune_llm.data.stream import HeldOutBy
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo
from raytune_llm.models.lineage import fingerprint
from raytune_llm.models.origin import RESULTS_FILE, RUN_FILE, STATE_FILE
from raytune_llm.models.source import ModelSource
from raytune_llm.storage.location import Location
from raytune_llm.training import format1
from raytune_llm.training.encoding_changes import encoding_changes
from raytune_llm.training.folder_checks import check_folder, holds_work
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import Checkpoint, Record, RunFolder, as_stored

log = logging.getLogger(__name__)


Stored = Mapping[str, Any]  # a run.json or a sweep.json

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
    "callbacks",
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
    "media_dir",
    "image_hosts",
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

# With `resume_from_checkpoint` these may change too, with a warning.
LENGTH_KEYS = {"max_steps", "num_train_epochs"}
_EXPLICIT_KEYS = ("resume_from_checkpoint", "resume_only_model")

OVERWRITE_ADVICE = "Choose another `output_dir`, or set `overwrite_output_dir` to replace it."


class Resumption(NamedTuple):
    run: Record | None = None  # the run.json of the run to continue, with its data and batch size
    checkpoint: Checkpoint | None = None  # without a `run`, only its weights are taken
    is_in_place: bool = False  # whether that run is the one in `output_dir`


def find_resumption(job: Job, folder: RunFolder, starts_anew: bool = False) -> Resumption:
    """With `starts_anew`, the folder's own run is to be replaced, though its settings are these."""
    settings, stored = job.config.run, folder.stored_run()
    check_folder(job, folder, stored)
    has_work = holds_work(folder)
    is_free = settings.overwrite_output_dir or not has_work  # whether what it holds may be replaced
    if not (stored or is_free):
        raise UserError(f"{folder.location} is not empty. {OVERWRITE_ADVICE}")
    if stored and not starts_anew and _is_same_command(job, stored):
        own = _own_resumption(job, folder, stored, has_work)
        if own.checkpoint or not (is_free or settings.resume_from_checkpoint):
            return own
        is_free = True  # its run has no checkpoint to lose
    if not settings.resume_from_checkpoint:
        return Resumption()

    given = _open_checkpoint(Location(str(settings.resume_from_checkpoint)))
    is_in_place = folder.location.holds(given.location)
    if is_in_place:
        _check_rewinding(job, folder, given)
    elif not is_free:
        raise UserError(f"{folder.location} holds another run. {OVERWRITE_ADVICE}")
    if settings.resume_only_model:
        return Resumption(None, given)
    if differences := _differences(job, given.run):
        raise UserError(
            f"{given.location} is from another run: {differences}. To take only its weights, set "
            "`resume_only_model`."
        )
    return Resumption(given.run, given, is_in_place)


def _is_same_command(job: Job, stored: Record) -> bool:
    """A command that is run again resumes from its own last checkpoint, not the one it names."""
    settings = job.config.run
    return not settings.resume_from_checkpoint or all(
        as_stored(stored["config"].get(key)) == as_stored(getattr(settings, key))
        for key in _EXPLICIT_KEYS
    )


def _own_resumption(job: Job, folder: RunFolder, stored: Record, has_work: bool) -> Resumption:
    """An unfinished run with these settings is resumed, even under `overwrite_output_dir`."""
    if (folder.location / RESULTS_FILE).exists():
        obstacle = "a finished run"
    elif differences := _differences(job, stored):
        obstacle = f"another run: {differences}"
    else:
        return Resumption(stored, folder.last_checkpoint(), is_in_place=True)
    if has_work and not job.config.run.overwrite_output_dir:
        raise UserError(f"{folder.location} holds {obstacle}. {OVERWRITE_ADVICE}")
    if has_work:
        log.info("%s holds %s. This one replaces it.", folder.location, obstacle)
    return Resumption()


def _open_checkpoint(location: Location) -> Checkpoint:
    """`resume_from_checkpoint` names a checkpoint, or a run folder for its last one."""
    names = location.names()
    if RUN_FILE in names and (last := RunFolder(location).last_checkpoint()):
        return last
    if STATE_FILE not in names:
        raise UserError(
            f"{location} holds no complete checkpoint of raytune-llm. To start from a model, give "
            "it as `model_name_or_path`."
        )
    return Checkpoint.open(location)


def _check_rewinding(job: Job, folder: RunFolder, given: Checkpoint) -> None:
    """A run may go back to one of its own checkpoints, if it may delete what came after."""
    is_its_own = given.run["run_id"] == (folder.stored_run() or {}).get("run_id")
    is_direct = folder.checkpoint(given.step).holds(given.location)
    if job.config.run.resume_only_model or not is_its_own or not is_direct:
        raise UserError(
            f"`output_dir` holds {given.location}, which this run reads. Choose another."
        )
    last = folder.last_checkpoint() or given
    has_more = last.step > given.step or (folder.location / RESULTS_FILE).exists()
    if has_more and not job.config.run.overwrite_output_dir:
        raise UserError(
            f"{folder.location} holds what came after step {given.step}. {OVERWRITE_ADVICE}"
        )


def changed_settings(earlier: Record, now: Record, format_version: int) -> dict[str, str]:
    """A description of each change that alters training, by key. Credentials do not count."""
    earlier, now = as_stored(earlier), as_stored(now)
    if now.get("chat_template_kwargs"):  # a record from before that option had none
        earlier = {"chat_template_kwargs": {}} | earlier
    if now.get("stage") == "sft" and "loss_type" in now:  # nor had one from before this option
        earlier = {"loss_type": "cross_entropy"} | earlier
    if format_version == 1:
        now |= format1.resolved_settings(earlier, now)
    return {
        key: f"`{key}` was {value!r} and is now {now.get(key)!r}"
        for key, value in earlier.items()
        if key not in FREE_KEYS and now.get(key) != value
    }


def _differences(job: Job, earlier: Record) -> str:
    """How the settings, functions or models differ from a stored run's. Empty if they do not."""
    changes = changed_settings(earlier["config"], job.config.flat(), earlier["format_version"])
    free = vars(job.config.generation) if isinstance(job.config, SftConfig) else {}
    lengths = LENGTH_KEYS if job.config.run.resume_from_checkpoint else set()
    found = [change for key, change in changes.items() if key not in {*free, *lengths}]
    found += [
        f"{name} has been edited" + ", or holds other values" * bool(function.bundle)
        for name, function in job.functions.items()
        if earlier["functions"].get(name, function.digest) != function.digest
    ]
    if not found:
        found = [
            f"the {role} model has other weights now"
            for role, digests in fingerprints(job).items()
            if earlier["fingerprints"].get(role, digests) != digests
        ]
    if not found:
        for key in lengths & changes.keys():
            log.warning("%s, so the learning rate schedule changes from here.", changes[key])
    return "; ".join(found)


def fingerprints(job: Job) -> dict[str, list[str | None]]:
    """A hash of each model folder, by role. For a URI it covers only file sizes and dates."""

    def digest(repo: Repo) -> str | None:
        if repo.hub != "uri":
            return fingerprint(repo)
        files = sorted(Location(repo.name).files(recursive=False).items())
        weights = [each for each in files if each[0].endswith((".safetensors", ".bin"))]
        return hashlib.sha256(ascii(weights).encode()).hexdigest()[:16]

    return {role: list(map(digest, _repos(models))) for role, models in job.models.items()}


def _repos(models: Iterable[ModelSource]) -> list[Repo]:
    return [repo for each in models for repo in (each.base, *(a.repo for a in each.adapters))]


def with_recorded_date(job: Job, stored: Stored | None) -> Job:
    """A chat template that prints the date keeps the one on which the run began."""
    if not (stored and stored.get("template_date")):
        return job
    return replace(job, template=job.template.at(datetime.fromisoformat(stored["template_date"])))


def recorded_holding_out(stored: Stored | None) -> HeldOutBy:
    """How `val_size` picks its rows: as the stored run did. Format 1 went by position."""
    return stored.get("held_out_by", "position") if stored else "tokens"


def must_start_over(stored: Stored, job: Job, plan: Plan, origin: str) -> bool:
    """Whether changed data makes this another run or sweep, which needs `overwrite_output_dir`."""
    if is_same_data(stored, job, plan):
        return False
    if not job.config.run.overwrite_output_dir:
        raise UserError(f"The data has changed since {origin}. {OVERWRITE_ADVICE}")
    log.info("The data has changed since %s. This one replaces it.", origin)
    return True


def is_same_data(stored: Stored, job: Job, plan: Plan) -> bool:
    """Whether the encoded rows have the digests that a run or a sweep has stored."""
    digests = plan.data_record()["data_digests"]
    if stored["format_version"] == 1:
        digests = {split: each.token_digest for split, each in plan.counts.items()}
    if stored["data_digests"] == digests:
        return True
    if changes := encoding_changes(stored, job, plan):
        log.warning(
            "This began in a version that encoded some of these rows otherwise, so the data cannot "
            "be compared. It goes on with the rows as they are encoded now: %s. Held-out rows may "
            "differ. To train on one encoding throughout, start anew in another `output_dir`.",
            "; ".join(changes),
        )
        return True
    if stored["format_version"] > 1 or not format1.may_be_encoded_otherwise(stored, job, plan):
        return False
    log.warning(
        "This began in format 1, which encoded some of these rows otherwise, so the data cannot be "
        "compared. It goes on with the rows as they are encoded now; held-out rows may differ."
    )
    return True
