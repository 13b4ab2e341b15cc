"""The run folder, and the records in it."""

import fnmatch
import json
import logging
import platform
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from raytune_llm.data.counts import RowCounts
from raytune_llm.errors import UserError
from raytune_llm.models.origin import (
    FORMAT_VERSION,
    MARKS_OF_A_MODEL,
    MERGED_ADAPTERS,
    ORIGIN_FILE,
    RESULTS_FILE,
    RUN_FILE,
    versioned,
)
from raytune_llm.storage.location import Location
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.saved import STATE_FILE, Damaged, Saved, is_whole

log = logging.getLogger(__name__)

Record = dict[str, Any]

RAY_LOG = "ray.log"
TENSORBOARD = "runs"
TRAIN_FILE, EVAL_FILE = "train_results.json", "eval_results.json"
PREDICTIONS_FILE, PREDICT_FILE = "generated_predictions.jsonl", "predict_results.json"
ROLLOUT_ADAPTERS = ".rollout_adapters"
TRAINER_LOG, COMPLETIONS = "trainer_log.jsonl", "completions.jsonl"
_LIBRARIES = ("raytune-llm", "torch", "transformers", "peft", "deepspeed", "ray")

# What `overwrite_output_dir` removes. Anything else in the folder is the user's.
_WRITTEN_BY_A_RUN = (
    RESULTS_FILE,
    RUN_FILE,
    TRAIN_FILE,
    EVAL_FILE,
    PREDICTIONS_FILE,
    PREDICT_FILE,
    ORIGIN_FILE,
    MERGED_ADAPTERS,
    TRAINER_LOG,
    COMPLETIONS,
    ROLLOUT_ADAPTERS,
    ".*.partial",
    "training_*.png",
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "model*.safetensors*",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


_CHECKPOINT = re.compile(r"checkpoint-([1-9][0-9]*)")
_UPLOAD_SECONDS = 30


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        # An object store cannot append, so there the logs are kept here and sent whole.
        self._logs: dict[str, bytearray] = {}
        self._sent_at = time.monotonic()

    def checkpoint(self, step: int) -> Location:
        return self.location / f"checkpoint-{step}"

    def last_checkpoint(self) -> Saved | None:
        for step in reversed(self._saved_steps()):
            try:
                return Saved.open(self.checkpoint(step))
            except Damaged as damage:
                log.warning("%s It is skipped.", damage)
        return None

    def keep_checkpoints(self, last: int, now: int, also: int | None) -> None:
        """Any after `now` is damaged, and does not count."""
        steps = [step for step in self._saved_steps() if step <= now]
        if len(steps) > last + (also in steps[:-last]):
            whole = [step for step in steps if is_whole(self.checkpoint(step))]
            for step in set(steps) - {*whole[-last:], also}:
                self.remove(self.checkpoint(step))

    def stored_run(self) -> Record | None:
        """None if the folder has no run.json of ours."""
        with suppress(ValueError, TypeError):
            if "format_version" in (run := self.read_json(RUN_FILE)):
                return versioned(run, self.location / RUN_FILE)
        return None

    def outputs(self) -> list[str]:
        """Those of its names that a run would replace, with the mark of a finished one first."""
        names = self.location.names()
        files = [name for pattern in _WRITTEN_BY_A_RUN for name in fnmatch.filter(names, pattern)]
        return files + list(filter(_CHECKPOINT.fullmatch, names))

    def start(self, job: Job, plan: Plan) -> None:
        """Called once the models have loaded: a run that cannot start must not delete another."""
        kept = {RUN_FILE}
        if (self.stored_run() or {}).get("run_id") == plan.run_id:
            kept |= {COMPLETIONS} | {
                self.checkpoint(step).last_part
                for step in self._saved_steps()
                if step <= plan.steps_done or not is_whole(self.checkpoint(step))
            }
        for name in self.outputs():
            if name not in kept:
                self.remove(self.location / name)
        if answers := self.records(COMPLETIONS):
            earlier = [each for each in answers if each["step"][0] <= plan.steps_done]
            self.replace_log(b"".join(map(_line, earlier)), COMPLETIONS)
        self.write_json(RUN_FILE, _describe(job, plan))

    def record_streamed(self, counts: RowCounts) -> None:
        run = self.read_json(RUN_FILE)
        run["data"]["train"] = counts.record()
        self.write_json(RUN_FILE, run)

    def append(self, record: Record, name: str = TRAINER_LOG) -> None:
        if self.location.is_local:
            (self.location / name).append(_line(record))
            return
        self._logs.setdefault(name, bytearray()).extend(_line(record))
        if name == TRAINER_LOG and time.monotonic() > self._sent_at + _UPLOAD_SECONDS:
            self._sent_at = time.monotonic()
            with suppress(UserError):  # it is only for onlookers; a checkpoint has its own
                (self.location / name).write(bytes(self._logs[name]))

    def append_completions(self, step: int, answers: Sequence[Mapping[str, Any]]) -> None:
        keys = dict.fromkeys(key for answer in answers for key in answer)
        lists = {key: [answer.get(key) for answer in answers] for key in keys}
        self.append({"step": [step] * len(answers)} | lists, COMPLETIONS)

    def replace_log(self, content: bytes, name: str = TRAINER_LOG) -> None:
        (self.location / name).write(content)
        if not self.location.is_local:
            self._logs[name] = bytearray(content)

    def flush(self) -> None:
        for name, content in self._logs.items():
            (self.location / name).write(bytes(content))

    def records(self, name: str = TRAINER_LOG) -> list[Record]:
        # The last piece is empty, or a line that a crash cut short.
        return list(map(json.loads, (self.location / name).read().split(b"\n")[:-1]))

    def read_json(self, name: str) -> Record:
        return json.loads((self.location / name).read())

    def write_json(self, name: str, content: Record) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        (self.location / name).write(text.encode(errors="backslashreplace"))

    def remove(self, location: Location) -> None:
        if location.last_part.startswith("checkpoint-"):  # a half-removed one must not load
            for name in (STATE_FILE, *MARKS_OF_A_MODEL):
                (location / name).remove()
        location.remove()

    def _saved_steps(self) -> list[int]:
        found = map(_CHECKPOINT.fullmatch, self.location.names())
        return sorted(int(match[1]) for match in found if match)


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _describe(job: Job, plan: Plan) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "run_id": plan.run_id,
        "launch_id": plan.launch_id,
        "config": job.config.flat(),
        "base_model": job.model.base.name,
        "fingerprints": plan.fingerprints,
        "global_batch_size": plan.global_batch_size,
        "first_step": plan.first_step,
        "total_steps": plan.total_steps,
        "held_out_rows": plan.held_out_rows,
        "data": {split: count.record() for split, count in plan.counts.items()},
        "data_digests": digests(plan.counts),
        "functions": {name: function.digest for name, function in job.functions.items()},
        "versions": _versions(),
    }


def digests(counts: Mapping[str, RowCounts]) -> dict[str, int]:
    return {split: each.digest for split, each in counts.items()}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
