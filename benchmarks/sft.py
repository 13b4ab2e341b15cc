"""The sft workload beside TRL, one after the other, on an otherwise idle machine.

    python -m benchmarks.sft alpaca_en_demo.json

Ours goes through the real command: Ray Data, Ray Train and DeepSpeed. Each side counts its own
real tokens, never padding, and leaves out the first step.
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
ROWS_PER_STEP = 8
LIMIT = 512


class Result(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_gib: float


def rows_that_fit(path: Path, count: int) -> list[dict[str, Any]]:
    """The first rows that neither side would cut or drop, in a format that both read."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for row in json.loads(path.read_text(encoding="utf-8")):
        question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
        prompt = [{"role": "user", "content": question}]
        completion = [{"role": "assistant", "content": row["output"]}]
        if len(tokenizer.apply_chat_template(prompt + completion).input_ids) <= LIMIT:
            rows.append({"prompt": prompt, "completion": completion})
        if len(rows) == count:
            return rows
    raise SystemExit(f"{path} has fewer than {count} rows of at most {LIMIT} tokens.")


def run_side(command: list[str], folder: Path) -> Result:
    """Both sides write a trainer_log.jsonl with `loss`, `tokens` and `tokens_per_second`."""
    peak = run_for_peak_gib(command, folder.with_suffix(".log"))
    log = [json.loads(line) for line in (folder / "trainer_log.jsonl").read_text().splitlines()]
    tokens = sum(step["tokens"] for step in log[1:])
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in log[1:])
    return Result([step["loss"] for step in log], tokens / seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="alpaca rows, such as alpaca_en_demo.json")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dtype = str(Hardware.detect(gpu=False).dtype).removeprefix("torch.")

    with tempfile.TemporaryDirectory() as scratch:
        data, ours, trl = (Path(scratch, name) for name in ("rows.json", "ours", "trl"))
        data.write_text(json.dumps(rows_that_fit(arguments.data, arguments.steps * ROWS_PER_STEP)))
        keys = {
            "model_name_or_path": MODEL,
            "dataset": data,
            "output_dir": ours,
            "cutoff_len": LIMIT,
            "global_batch_size": ROWS_PER_STEP,
            "num_train_epochs": 1,
            "disable_shuffling": True,
        }
        flags = [f"--{key}={value}" for key, value in keys.items()]
        peer = ["benchmarks.trl_sft", MODEL, str(data), str(trl), dtype]
        results = {
            "raytune-llm": run_side([sys.executable, "-m", "raytune_llm", "train", *flags], ours),
            "TRL": run_side([sys.executable, "-m", *peer], trl),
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
