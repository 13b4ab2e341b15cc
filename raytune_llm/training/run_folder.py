"""The run folder: whether it may be used, and the records in it."""

import fcntl
import json
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from raytune_llm.data.counts import RowCounts
from raytune_llm.errors import UserError
from raytune_llm.models.origin import (
    FORMAT_VERSION,
    MERGED_ADAPTERS,
    ORIGIN_FILE,
    RESULTS_FILE,
    RUN_FILE,
    read_versioned,
)
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

Record = dict[str, Any]

RAY_LOG = "ray.log"
TENSORBOARD = "runs"
TRAIN_FILE, EVAL_FILE = "train_results.json", "eval_results.json"
PREDICTIONS_FILE = "generated_predictions.jsonl"
ROLLOUT_ADAPTERS = ".rollout_adapters"
_TRAINER_LOG, _COMPLETIONS = "trainer_log.jsonl", "completions.jsonl"
_LIBRARIES = ("raytune-llm", "torch", "transformers", "peft", "deepspeed", "ray")

# What `overwrite_output_dir` removes. Anything else in the folder is the user's.
_WRITTEN_BY_A_RUN = (
    RESULTS_FILE,
    RUN_FILE,
    TRAIN_FILE,
    EVAL_FILE,
    PREDICTIONS_FILE,
    ORIGIN_FILE,
    MERGED_ADAPTERS,
    _TRAINER_LOG,
    _COMPLETIONS,
    ROLLOUT_ADAPTERS,
    "checkpoint-*[0-9]",
    ".checkpoint-*.partial",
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

# These may change between a run and its resumption: they do not alter what is learned.
_FREE_KEYS = {
    "output_dir",
    "overwrite_output_dir",
    "logging_steps",
    "save_steps",
    "save_total_limit",
    "eval_steps",
    "do_predict",
    "report_to",
    "run_name",
    "num_workers",
    "resources_per_worker",
    "resource_timeout",
    "max_num_seqs",
    "prefill_chunk_size",
    "kv_cache_tokens",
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

WAYS_OUT = "Choose another `output_dir`, or set `overwrite_output_dir` to replace it."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def last_step(self) -> int:
        """The step of the last checkpoint, or 0."""
        return max(self._saved_steps(), default=0)

    def keep_checkpoints(self, last: int, also: int | None) -> None:
        for step in set(self._saved_steps()[:-last]) - {also}:
            # Renamed first, so that a half-removed one is never taken for whole.
            shutil.rmtree(self.checkpoint(step).rename(self.path / f".checkpoint-{step}.partial"))

    def check(self, job: Job) -> Record | None:
        """Refuse a folder whose contents would be lost. Returns the run to resume, if any."""
        inputs = [model for models in job.models.values() for model in models]
        repos = (repo for each in inputs for repo in (each.base, *(a.repo for a in each.adapters)))
        for name in map(str, repos):
            if Path(name).is_dir() and Path(name).resolve().is_relative_to(self.path.resolve()):
                raise UserError(f"`output_dir` holds {name}, which this run reads. Choose another.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UserError(
                f"Cannot write to `output_dir` {self.path}: {error.strerror}."
            ) from None

        # A run that fails before its first step leaves only these.
        leftovers = (RAY_LOG, TENSORBOARD, *[RUN_FILE] * self._holds_a_run())
        if all(found.name in leftovers for found in self.path.iterdir()):
            return None
        if not self._holds_a_run() and (in_the_way := self._outputs()):
            raise UserError(
                f"{self.path} is not empty, and its {in_the_way[0].name} is not from a "
                "raytune-llm run. Choose another `output_dir`."
            )
        if job.config.run.overwrite_output_dir:
            return None
        if not self._holds_a_run():
            raise UserError(f"{self.path} is not empty. {WAYS_OUT}")
        if (self.path / RESULTS_FILE).exists():
            raise UserError(f"{self.path} holds a finished run. {WAYS_OUT}")
        if not self.last_step():
            raise UserError(f"{self.path} holds a run with no checkpoint to resume. {WAYS_OUT}")

        earlier = read_versioned(self.path / RUN_FILE)
        now = json.loads(json.dumps(job.config.flat()))
        differences = [
            f"`{key}` was {value!r} and is now {now.get(key)!r}"
            for key, value in earlier["config"].items()
            if key not in _FREE_KEYS and now.get(key) != value
        ]
        differences += [
            f"{name} has been edited"
            for name, function in job.functions.items()
            if earlier["functions"].get(name, function.digest) != function.digest
        ]
        if differences:
            raise UserError(f"{self.path} holds another run: {'; '.join(differences)}. {WAYS_OUT}")
        return earlier

    @contextmanager
    def locked(self) -> Iterator[Path]:
        """Keep other runs out of the folder. Gives the file that bears the lock: Ray's log."""
        with (self.path / RAY_LOG).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another run is using {self.path}. Choose another folder."
                ) from None
            yield self.path / RAY_LOG

    def start(self, job: Job, plan: Plan) -> None:
        """Called once the models have loaded: a run that cannot start must not delete another."""
        if plan.steps_done:
            self._forget_after(plan.steps_done, _TRAINER_LOG, lambda line: line["current_steps"])
            self._forget_after(plan.steps_done, _COMPLETIONS, lambda line: line["step"][0])
            return

        for found in self._outputs():
            if found.is_dir():
                shutil.rmtree(found)
            else:
                found.unlink()
        run = {
            "format_version": FORMAT_VERSION,
            "run_id": plan.run_id,
            "config": job.config.flat(),
            "base_model": job.model.base.name,
            "global_batch_size": plan.global_batch_size,
            "total_steps": plan.total_steps,
            "held_out_rows": plan.held_out_rows,
            "data": {split: count.record() for split, count in plan.counts.items()},
            "data_digests": digests(plan.counts),
            "functions": {name: function.digest for name, function in job.functions.items()},
            "versions": _versions(),
        }
        self.write_json(RUN_FILE, run)

    def record_streamed(self, counts: RowCounts) -> None:
        run = read_versioned(self.path / RUN_FILE)
        run["data"]["train"] = counts.record()
        self.write_json(RUN_FILE, run)

    def append(self, record: Record, name: str = _TRAINER_LOG) -> None:
        with (self.path / name).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def append_completions(self, step: int, answers: Sequence[Mapping[str, Any]]) -> None:
        keys = dict.fromkeys(key for answer in answers for key in answer)
        lists = {key: [answer.get(key) for answer in answers] for key in keys}
        self.append({"step": [step] * len(answers)} | lists, _COMPLETIONS)

    def records(self, name: str = _TRAINER_LOG) -> list[Record]:
        path = self.path / name
        # The last piece is empty, or a line that a crash cut short.
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def write_json(self, name: str, content: Record) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        partial = self.path / f".{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
        partial.replace(self.path / name)

    def _forget_after(self, step: int, name: str, step_of: Callable[[Record], int]) -> None:
        if (self.path / name).exists():
            kept = [record for record in self.records(name) if step_of(record) <= step]
            (self.path / name).write_text("".join(json.dumps(record) + "\n" for record in kept))

    def _saved_steps(self) -> list[int]:
        steps = (found.name.removeprefix("checkpoint-") for found in self.path.glob("checkpoint-*"))
        return sorted(int(step) for step in steps if step.isdecimal())

    def _holds_a_run(self) -> bool:
        with suppress(OSError, ValueError, TypeError):
            return "format_version" in json.loads((self.path / RUN_FILE).read_bytes())
        return False

    def _outputs(self) -> list[Path]:
        return [found for pattern in _WRITTEN_BY_A_RUN for found in self.path.glob(pattern)]


def digests(counts: Mapping[str, RowCounts]) -> dict[str, int]:
    return {split: each.digest for split, each in counts.items()}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
