"""The sft or dpo workload beside TRL, one after the other, on an otherwise idle machine.

    python -m benchmarks.offline sft alpaca_en_demo.json
    python -m benchmarks.offline dpo dpo_en_demo.json

Ours goes through the real command: Ray Data, Ray Train and DeepSpeed. Both sides are credited with
the same tokens: each answer with its prompt, and never padding. The first step is left out.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks.measure import describe_machine, run_for_peak_gib
from raytune_llm.models.hardware import Hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 512
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}

Row = dict[str, list[dict[str, str]]]  # a prompt and its answers, as both sides read them


class Result(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_gib: float


def from_alpaca(row: dict[str, str]) -> Row:
    question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
    return {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": row["output"]}],
    }


def from_sharegpt_pair(row: dict[str, Any]) -> Row:
    parts = {
        "prompt": row["conversations"],
        "chosen": [row["chosen"]],
        "rejected": [row["rejected"]],
    }
    return {
        name: [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]
        for name, turns in parts.items()
    }


WORKLOADS = {"sft": (from_alpaca, 8), "dpo": (from_sharegpt_pair, 4)}  # with the rows in a step


def rows_that_fit(rows: list[Row], count: int) -> list[tuple[Row, int]]:
    """The first rows that neither side would cut or drop, each with its tokens."""
    tokenizer, kept = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for row in rows:
        prompt, *answers = row.values()
        lengths = [len(tokenizer.apply_chat_template(prompt + each).input_ids) for each in answers]
        if max(lengths) <= LIMIT and answers.count(answers[0]) == 1:
            kept.append((row, sum(lengths)))
        if len(kept) == count:
            return kept
    raise SystemExit(f"There are fewer than {count} rows of at most {LIMIT} tokens.")


def run_side(arguments: list[Any], folder: Path, tokens: int) -> Result:
    """Both sides write a trainer_log.jsonl with `loss`, `tokens` and `tokens_per_second`."""
    peak = run_for_peak_gib(
        [sys.executable, "-m", *map(str, arguments)], folder.with_suffix(".log")
    )
    log = [json.loads(line) for line in (folder / "trainer_log.jsonl").read_text().splitlines()]
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in log[1:])
    return Result([step["loss"] for step in log], tokens / seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=WORKLOADS)
    parser.add_argument("data", type=Path, help="alpaca rows for sft, sharegpt pairs for dpo")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dtype = str(Hardware.detect(gpu=False).dtype).removeprefix("torch.")
    convert, per_step = WORKLOADS[arguments.stage]
    every = map(convert, json.loads(arguments.data.read_text(encoding="utf-8")))
    rows, lengths = zip(*rows_that_fit(list(every), arguments.steps * per_step), strict=True)
    tokens = sum(lengths[per_step:])

    with tempfile.TemporaryDirectory() as scratch:
        data, ours, trl = (Path(scratch, name) for name in ("rows.json", "ours", "trl"))
        data.write_text(json.dumps(rows))
        keys = {
            "stage": arguments.stage,
            "model_name_or_path": MODEL,
            "dataset": data,
            "output_dir": ours,
            "cutoff_len": LIMIT,
            "global_batch_size": per_step,
            "num_train_epochs": 1,
            "disable_shuffling": True,
        }
        flags = [f"--{key}={value}" for key, value in keys.items()]
        peer = ["benchmarks.trl_offline", arguments.stage, MODEL, data, trl, dtype, per_step]
        results = {
            "raytune-llm": run_side(["raytune_llm", "train", *flags], ours, tokens),
            "TRL": run_side(peer, trl, tokens),
        }

    print(f"{describe_machine('torch', 'transformers', 'trl')}; {dtype}")
    print("| | Tokens/s | Peak GiB | Losses |")
    for name, result in results.items():
        losses = ", ".join(f"{loss:.3f}" for loss in result.losses)
        print(f"| {name} | {result.tokens_per_second:.0f} | {result.peak_gib:.1f} | {losses} |")
    mine, theirs = results.values()
    print(f"Speed: {mine.tokens_per_second / theirs.tokens_per_second:.2f} x TRL's.")
    print(f"Memory: {mine.peak_gib / theirs.peak_gib:.0%} of TRL's.")
    print(f"The first losses differ by {abs(mine.losses[0] - theirs.losses[0]):.4f}.")


if __name__ == "__main__":
    main()
