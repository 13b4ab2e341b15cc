"""A tiny benchmark in MMLU's layout."""

import csv
import random

from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation.benchmark import load_benchmark
from raytune_llm.evaluation.multiple_choice import MultipleChoiceTask
from tests.support import tiny

CATEGORIES = {"anatomy": "Other", "astronomy": "STEM", "college_physics": "STEM"}


def questions(count, seed):
    rng = random.Random(seed)
    return [
        [f"{tiny.words(rng, 3)} {n}?", *(tiny.words(rng, 1) for _ in "ABCD"), rng.choice("ABCD")]
        for n in range(count)
    ]


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def write_mmlu(root):
    for number, subject in enumerate(CATEGORIES):
        write_csv(root / f"mmlu/data/dev/{subject}_dev.csv", questions(3, 10 + number))
        write_csv(root / f"mmlu/data/test/{subject}_test.csv", questions(7 + number, number))
    return root


def prepared(**keys):
    (config,) = load_eval_configs(keys)
    return MultipleChoiceTask.of(config, load_benchmark(config))
