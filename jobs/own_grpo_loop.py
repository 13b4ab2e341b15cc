"""GRPO on `TrainingClient`: python jobs/own_grpo_loop.py [OUTPUT_DIR]"""

import json
import random
import re
import sys
from pathlib import Path
from statistics import fmean, stdev

from raytune_llm import Group, TrainingClient

LINES = (Path(__file__).parent / "configs/sums.jsonl").read_text().splitlines()
HELD_OUT, TRAINED = list(map(json.loads, LINES[:32])), list(map(json.loads, LINES[32:]))


def rewards(group: Group, row: dict[str, str]) -> list[float]:
    """1 if the last number in a completion is the right one."""
    return [float(re.findall(r"\d+", c.text)[-1:] == [row["solution"]]) for c in group.completions]


def with_advantages(group: Group, scores: list[float]) -> Group:
    advantages = [(score - fmean(scores)) / (stdev(scores) + 1e-4) for score in scores]
    return group.with_token_column("advantages", advantages)


def evaluate(client: TrainingClient) -> None:
    groups = client.sample(HELD_OUT, n=2, max_new_tokens=16)
    print(f"held-out reward {fmean(map(fmean, map(rewards, groups, HELD_OUT))):.2f}")


random.seed(0)
with TrainingClient(model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct") as client:
    evaluate(client)
    while client.step < 12:
        rows = random.sample(TRAINED, 4)
        groups = client.sample(rows, n=8, max_new_tokens=16)
        scores = list(map(rewards, groups, rows))
        client.forward_backward(list(map(with_advantages, groups, scores)), loss="grpo")
        client.optim_step(learning_rate=5e-4)
        print(f"step {client.step}: reward {fmean(map(fmean, scores)):.2f}")
    evaluate(client)
    print("Saved to", client.save(*sys.argv[1:]))
