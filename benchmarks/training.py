"""The sides of a training workload, and how each is timed.

Every side adds a line to a log as a step ends. Speed is taken from outside, between the first line
and the last, so it leaves out the first step and nothing else.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.environments import python_of, versions_in
from benchmarks.measure import (
    KEEP_MEMORY,
    MODEL,
    OURS,
    Figures,
    OverMemoryCap,
    Side,
    flags,
    run_for_peak_gib,
)
from benchmarks.workloads import (
    WORKLOADS,
    Workload,
    as_conversation,
    by_turn,
    save_copy,
    save_reward_model,
    save_with_template,
)
from raytune_llm.nodes import MODEL_PROCESS_ENV

SIDES = Path(__file__).with_name("sides")
LOG = "trainer_log.jsonl"
OUR_KEYS = {"grpo": {"reward_funcs": f"{SIDES}/length_reward.py:length"}, "ppo": {"ppo_epochs": 1}}
# A peer's first micro-batch has at most this many tokens, if each of its rows had the limit's.
# For rows of 512 that is TRL's default, 8.
_MOST_PADDED_TOKENS = 2**12


@dataclass(frozen=True)
class Training:
    workload: Workload
    dtype: str
    data: Path
    credit: int  # for the steps after the first: their tokens or, online, their completions
    reward: dict[str, str] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)  # to our own keys
    model: str = MODEL

    @classmethod
    def prepare(cls, name: str, data: Path, scratch: Path, dtype: str, steps: int) -> "Training":
        work, file, changes, reward = WORKLOADS[name], scratch / "rows.json", {}, {}
        model = str(work.save_model(scratch / "model", dtype)) if work.save_model else MODEL
        rows, tokens = work.read(data, steps, model, scratch)
        credit = sum(tokens[work.rows_per_step :]) or (steps - 1) * work.batch_size
        if work.turns > 1:
            changes["dataset"] = str(ours := scratch / "conversations.json")
            ours.write_text(json.dumps(list(map(as_conversation, rows))))
            rows = [turn for row in rows for turn in by_turn(row)]
        file.write_text(json.dumps(rows))
        if work.stage == "ppo":
            reward["reward_model"] = str(save_reward_model(scratch / "reward", dtype))
        return cls(work, dtype, file, credit, reward, changes, model)

    @property
    def stage(self) -> str:
        return self.workload.stage

    def sides(self) -> Iterator[Side]:
        ours = partial(versions_in, sys.executable, "torch", "transformers", "ray", "deepspeed")
        yield Side(OURS, self.on_ray, ours)
        yield Side("the same loop, bare", self.bare, ours)
        if self.workload.turns > 1:
            yield Side("ours under Qwen2.5's template", self._without_rewriting, ours)
        peers = {"TRL": ("trl", "trl-ppo" if self.stage == "ppo" else None, "with_trl.py")}
        if self.stage in ("sft", "dpo") and self.model == MODEL:
            peers["LLaMA-Factory"] = ("llamafactory", "llama-factory", "with_llama_factory.py")
        for name, (package, home, script) in peers.items():
            for variant, keys, env in self._variants(name):
                run = partial(self._peer, home, script, keys, env)
                yield Side(name + variant, run, partial(_peer_versions, home, package))
        if self.stage == "sft" and self.workload.turns == 1:
            yield Side(
                "matrix products alone", partial(_product_limit, self.model, self.dtype), ours
            )

    def _variants(self, peer: str) -> Iterator[tuple[str, dict[str, Any], dict[str, str]]]:
        work = self.workload
        whole, best = work.batch_size * work.turns, work.best_micro_batch
        usual = min(whole, _MOST_PADDED_TOKENS // max(work.limit, 512))
        yield "", _accumulated(usual, whole // usual), {}
        # On a CPU, TRL's packing lets a hybrid's state run on from one row into the next.
        if (peer, self.stage, self.model) == ("TRL", "sft", MODEL):
            yield ", unpadded", _accumulated(1, whole), {}
            # Three packed rows hold about as many tokens as a step of the others.
            yield " at its best", _accumulated(1, 3) | {"packing": True}, KEEP_MEMORY
        else:
            yield " at its best", _accumulated(best, whole // best), KEEP_MEMORY

    def _our_keys(self, folder: Path) -> dict[str, Any]:
        keys = {
            "stage": self.stage,
            "model_name_or_path": self.model,
            "dataset": str(self.data),
            "output_dir": str(folder),
            "cutoff_len": self.workload.limit,
            "global_batch_size": self.workload.batch_size,
            "num_train_epochs": 1,
            "disable_shuffling": True,
        }
        keys |= OUR_KEYS.get(self.stage, {})
        return keys | self.workload.sampling | self.reward | self.changes

    def _without_rewriting(self, folder: Path) -> Figures:
        model = save_with_template("qwen2_5", folder.with_suffix(".model"), self.dtype)
        return replace(self, model=str(model)).on_ray(folder)

    def on_ray(self, folder: Path) -> Figures:
        command = [sys.executable, "-m", "raytune_llm", "train", *flags(self._our_keys(folder))]
        return self._timed(command, {}, folder)

    def bare(self, folder: Path) -> Figures:
        command = [sys.executable, "-m", "benchmarks.sides.bare"]
        command.append(json.dumps(self._our_keys(folder)))
        return self._timed(command, MODEL_PROCESS_ENV, folder)

    def _peer(
        self, home: str | None, script: str, keys: dict[str, Any], env: dict[str, str], folder: Path
    ) -> Figures:
        folder.mkdir()
        # LLaMA-Factory keeps the stored dtype, even where the CPU has to emulate it.
        model = save_copy(folder / "model", self.dtype) if home == "llama-factory" else self.model
        given = {"stage": self.stage, "model": model, "data": self.data, "dtype": self.dtype}
        given |= {"log": folder / LOG, "output_dir": folder / "own"} | self.reward
        given |= self.workload.sampling
        while True:
            command = [_python(home), SIDES / script, json.dumps(given | keys, default=str)]
            size = keys["per_device_train_batch_size"]
            try:
                return self._timed(command, env, folder) | {"rows in a micro-batch": size}
            except OverMemoryCap:
                if size == 1:
                    raise
            print(f"Out of memory with {size} rows in a micro-batch; trying half.", flush=True)
            keys = keys | _accumulated(size // 2, 2 * keys["gradient_accumulation_steps"])
            (folder / LOG).unlink(missing_ok=True)

    def _timed(self, command: list[Any], env: dict[str, str], folder: Path) -> Figures:
        log, started, ends = folder / LOG, time.perf_counter(), []

        def note_steps() -> None:
            lines = log.read_bytes().count(b"\n") if log.exists() else 0
            ends.extend([time.perf_counter()] * (lines - len(ends)))

        peak = run_for_peak_gib(command, folder.with_suffix(".log"), os.environ | env, note_steps)
        first, *others = map(json.loads, log.read_text().splitlines())
        credit = sum(step.get("packed_tokens", 0) for step in others) or self.credit
        unit = "tokens/s" if self.stage in ("sft", "dpo") else "completions/s"
        first_seconds = first.get("seconds") or first["tokens"] / first["tokens_per_second"]
        figures = {
            unit: credit / (ends[-1] - ends[0]),
            "peak GiB": peak,
            "seconds to start": ends[0] - started - first_seconds,
        }
        is_comparable = unit == "tokens/s" and "packed_tokens" not in first
        return figures | ({"first loss": first["loss"]} if is_comparable else {})


def _accumulated(size: int, micro_batches: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": micro_batches}


def _python(home: str | None) -> Path:
    return python_of(home) if home else Path(sys.executable)


def _peer_versions(home: str | None, package: str) -> str:
    return versions_in(_python(home), package, "transformers")


def _product_limit(model: str, dtype: str, _: Path) -> Figures:
    """The tokens a second if nothing ran but the frozen weights' products, forward and backward,
    at the rate of one large product."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    size, times = 2048, []
    left, right, out = torch.randn(3, size, size, dtype=getattr(torch, dtype))
    for _ in range(20):
        started = time.perf_counter()
        torch.mm(left, right.T, out=out)
        times.append(time.perf_counter() - started)
    return {"tokens/s": 2 * size**3 / min(times) / (4 * weights)}
