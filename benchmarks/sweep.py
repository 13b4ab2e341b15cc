"""A sweep beside the same grid run as one job after another, on an otherwise idle machine.

    python -m benchmarks.sweep alpaca_en_demo.json

The space and the seeds are fixed here. Each time is that of a whole command.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import MODEL, describe_machine

SPACE: dict[str, list[Any]] = {"learning_rate": [3e-4, 1e-3, 3e-3, 1e-2], "lora_rank": [4, 8, 16]}
SEEDS = (0, 1, 2)
TRAINED, HELD_OUT, MOST_CHARACTERS = 32, 16, 250


def timed(command: str, keys: dict[str, Any], folder: Path) -> float:
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(keys | {"output_dir": folder}, default=str))
    started = time.perf_counter()
    words = [sys.executable, "-m", "raytune_llm", command, str(config)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def loss_in(folder: Path) -> float:
    return json.loads((folder / "all_results.json").read_text())["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="alpaca rows")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and the reports")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rows = json.loads(arguments.data.read_text(encoding="utf-8"))
    short = [row for row in rows if sum(map(len, row.values())) <= MOST_CHARACTERS]

    with tempfile.TemporaryDirectory() as scratch:
        (root := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        (root / "rows.json").write_text(json.dumps(short[: TRAINED + HELD_OUT]))
        keys = {"model_name_or_path": MODEL, "dataset": root / "rows.json", "val_size": HELD_OUT}
        keys |= {"global_batch_size": 4, "num_train_epochs": 1}
        print(describe_machine("ray", "torch"), flush=True)

        seconds, losses = 0.0, {}
        for number, values in enumerate(product(*SPACE.values())):
            folder = root / f"job-{number}"
            seconds += timed("train", keys | dict(zip(SPACE, values, strict=True)), folder)
            losses[values] = loss_in(folder)
            print(f"{values}: {losses[values]:.4f}", flush=True)
        least = min(losses.values())
        print("| | Best loss | Over the grid's | Seconds | Share | Finished | A further start, s |")
        print(f"| {len(losses)} jobs | {least:.4f} | | {seconds:.0f} | | {len(losses)} | |")

        for seed in SEEDS:
            space, folder = {key: {"grid": v} for key, v in SPACE.items()}, root / f"sweep-{seed}"
            sweep = {"space": space, "scheduler": "asha", "seed": seed}
            taken, loss = timed("sweep", keys | {"sweep": sweep}, folder), loss_in(folder / "best")
            trials = json.loads((folder / "sweep.json").read_text())["trials"]
            finished = sum(trial["status"] == "finished" for trial in trials)
            starts = [trial["start_seconds"] for trial in trials[1:]]
            cells = [f"seed {seed}", f"{loss:.4f}", f"{loss / least - 1:.2%}", f"{taken:.0f}"]
            cells += [f"{taken / seconds:.2f}", str(finished)]
            cells += [f"{median(starts):.1f}, at most {max(starts):.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
