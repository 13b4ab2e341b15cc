"""The grpo or ppo workload beside TRL, one after the other, on an otherwise idle machine.

    python -m benchmarks.online grpo gsm8k/train.jsonl
    python -m benchmarks.online ppo gsm8k/train.jsonl --peer-python trl-0.29.1/bin/python

Ours goes through the real command, with the policy, reward and reference on Ray Serve. A step's
time holds its sampling, scoring and training. The first step is left out.
"""

import argparse
import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from benchmarks.measure import describe_machine, run_for_peak_gib
from benchmarks.offline import MODEL
from raytune_llm.models.hardware import Hardware

PEER = Path(__file__).with_name("trl_online.py")
PROMPTS = {"grpo": 4, "ppo": 16}  # in a step
PHASES = ("weights", "sampling", "scoring", "training")


def our_keys(stage: str, reward: Path) -> dict[str, Any]:
    if stage == "ppo":
        return {
            "reward_model": reward,
            "max_completion_length": 32,
            "global_batch_size": 16,
            "ppo_epochs": 1,
        }
    return {
        "reward_funcs": f"{PEER.with_name('length_reward.py')}:length",
        "max_completion_length": 64,
        "global_batch_size": 32,
    }


def save_reward_model(folder: Path, dtype: str) -> None:
    """The policy's own body, with a random head."""
    torch.manual_seed(0)
    loader = transformers.AutoModelForSequenceClassification
    loader.from_pretrained(MODEL, num_labels=1, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def run_side(command: list[Any], folder: Path) -> tuple[list[dict[str, float]], float]:
    peak = run_for_peak_gib(list(map(str, command)), folder.with_suffix(".log"))
    lines = (folder / "trainer_log.jsonl").read_text().splitlines()
    return list(map(json.loads, lines[1:])), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=PROMPTS)
    parser.add_argument("data", type=Path, help="JSON lines with a `question`")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--peer-python", default=sys.executable, help="TRL 1.x has no PPO")
    arguments = parser.parse_args()
    stage, os.environ["CUDA_VISIBLE_DEVICES"] = arguments.stage, ""
    dtype = str(Hardware.detect(gpu=False).dtype).removeprefix("torch.")
    with arguments.data.open(encoding="utf-8") as file:
        questions = [
            json.loads(line)["question"] for line in islice(file, arguments.steps * PROMPTS[stage])
        ]

    with tempfile.TemporaryDirectory() as scratch:
        data, reward, ours, trl = (Path(scratch, n) for n in ("rows.json", "rm", "ours", "trl"))
        data.write_text(
            json.dumps([{"prompt": [{"role": "user", "content": q}]} for q in questions])
        )
        if stage == "ppo":
            save_reward_model(reward, dtype)
        keys = {"stage": stage, "model_name_or_path": MODEL, "dataset": data, "output_dir": ours}
        keys |= {"num_train_epochs": 1, "disable_shuffling": True} | our_keys(stage, reward)
        flags = [f"--{key}={value}" for key, value in keys.items()]
        mine, my_peak = run_side([sys.executable, "-m", "raytune_llm", "train", *flags], ours)
        peer = [arguments.peer_python, PEER, stage, MODEL, data, trl, dtype, reward]
        theirs, their_peak = run_side(peer, trl)

    seconds = fmean(step["tokens"] / step["tokens_per_second"] for step in mine)
    their_seconds = fmean(step["seconds"] for step in theirs)
    print(f"{describe_machine('torch', 'transformers')}; {dtype}")
    print(f"The peer has {theirs[0]['versions']}.")
    print("| | Seconds a step | Peak GiB | Tokens in an answer |")
    sides = {"raytune-llm": (seconds, my_peak, mine), "TRL": (their_seconds, their_peak, theirs)}
    for name, (taken, peak, log) in sides.items():
        tokens = fmean(step["completions/mean_length"] for step in log)
        print(f"| {name} | {taken:.1f} | {peak:.1f} | {tokens:.1f} |")
    print(f"Speed: {their_seconds / seconds:.2f} x TRL's.")
    print(f"Memory: {my_peak / their_peak:.0%} of TRL's.")
    print(
        "Ours:",
        ", ".join(f"{name} {fmean(s[f'time/{name}'] for s in mine):.2f} s" for name in PHASES),
    )


if __name__ == "__main__":
    main()
