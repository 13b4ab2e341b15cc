"""Preparing data beside TRL, and how streaming scales, on an otherwise idle machine.

    python -m benchmarks.data alpaca_en_demo.json

Each measurement is a process of its own, timed from the file to the last token.
"""

import argparse
import json
import os
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import describe_machine, run_for_peak_gib


class Result(NamedTuple):
    seconds: float
    tokens: int
    peak_gib: float


def write_rows(source: Path, count: int, folder: Path) -> Path:
    """The source's rows over and over, numbered so that no two are equal."""
    path, rows = folder / f"{count}.jsonl", json.loads(source.read_text(encoding="utf-8"))
    with path.open("w") as file:
        for number, row in zip(range(count), cycle(rows)):
            question = "\n".join(filter(None, [f"{number}. {row['instruction']}", row["input"]]))
            prompt = [{"role": "user", "content": question}]
            completion = [{"role": "assistant", "content": row["output"]}]
            file.write(json.dumps({"prompt": prompt, "completion": completion}) + "\n")
    return path


def measure(side: str, data: Path, cores: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.data_sides", side, data, cores, scratch]
        peak = run_for_peak_gib(list(map(str, command)), Path(scratch, "log"))
        result = Result(*json.loads(Path(scratch, "result.json").read_text()), peak)
    figures = f"{result.seconds:.1f} | {result.tokens:,} | {result.peak_gib:.2f}"
    print(f"| {side} | {data.stem} | {cores} | {figures} |", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="alpaca rows, such as alpaca_en_demo.json")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--streamed", type=int, default=50_000, help="and ten times as many")
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print(describe_machine("tokenizers", "ray", "datasets", "trl"))
    print("| Side | Rows | Cores | Seconds | Tokens | Peak GiB |")

    with tempfile.TemporaryDirectory() as scratch:
        counts = (arguments.rows, arguments.streamed, 10 * arguments.streamed)
        rows, few, many = (write_rows(arguments.data, count, Path(scratch)) for count in counts)
        for side, used in (("check", 1), ("ray", cores)):
            ours, theirs = measure(side, rows, used), measure("trl", rows, used)
            print(f"Speed: {theirs.seconds / ours.seconds:.2f} x TRL's.")
        small, large = measure("streaming", few, cores), measure("streaming", many, cores)
    print(f"Ten times the rows take {large.seconds / small.seconds:.1f} x the time", end=" ")
    print(f"and {large.peak_gib / small.peak_gib:.2f} x the memory.")


if __name__ == "__main__":
    main()
