"""`raytune-llm eval` beside a plain forward pass over padded batches, in float32.

    python -m benchmarks.eval evaluation --task mmlu --questions 40

Ours is timed twice: the whole command, and its scoring alone in this process. The plain side gets
the same prompts, sorted by length, and computes logits for the last position only. With `--batch 1`
it is the oracle for the choices.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.measure import MODEL, describe_machine, flags
from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation.benchmark import load_benchmark
from raytune_llm.evaluation.multiple_choice import MultipleChoiceTask, Prompt
from raytune_llm.models.hardware import Hardware


@torch.no_grad()
def plain_choices(prompts: list[Prompt], size: int) -> tuple[list[str], float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    started, chosen = time.perf_counter(), {}
    for first in range(0, len(order), size):
        some = order[first : first + size]
        batch = tokenizer.pad({"input_ids": [prompts[i].ids for i in some]}, return_tensors="pt")
        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        output = model(**batch, position_ids=positions, logits_to_keep=1, use_cache=False)
        for index, logits in zip(some, output.logits[:, -1], strict=True):
            letters = prompts[index].letters
            chosen[index] = letters[max(letters, key=logits.__getitem__)]
    return [chosen[index] for index in range(len(prompts))], time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task_dir")
    parser.add_argument("--task", default="mmlu")
    parser.add_argument("--questions", type=int, default=10**6, help="the first of each subject")
    parser.add_argument("--batch", type=int, default=4, help="of the plain side")
    arguments = parser.parse_args()
    keys = {"model_name_or_path": MODEL, "torch_dtype": "float32", "task": arguments.task}
    keys |= {"task_dir": arguments.task_dir, "max_samples": arguments.questions}

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, "-m", "raytune_llm", "eval", *flags(keys), "--save_dir", folder]
        subprocess.run(command, check=True)
        whole = time.perf_counter() - started
        saved = json.loads(Path(folder, "results.json").read_text())
    ours = [letter for subject in saved.values() for letter in subject.values()]

    (config,) = load_eval_configs(keys)
    exam = MultipleChoiceTask.of(config, load_benchmark(config))
    worker, started = exam.start(Hardware.detect("float32", gpu=False)), time.perf_counter()
    computed = sum(record["computed"] for record in worker(list(exam.items())))
    scoring = time.perf_counter() - started

    prompts = [
        exam.prompt(s, q, len(s.shots)) for s in exam.benchmark.subjects for q in s.questions
    ]
    theirs, plain = plain_choices(prompts, arguments.batch)
    print(describe_machine("torch", "transformers"))
    print(f"Equal choices: {sum(map(str.__eq__, ours, theirs))} of {len(prompts)}.")
    print(f"Tokens computed: {computed:,} of {sum(len(each.ids) for each in prompts):,}.")
    print(f"Plain: {plain:.1f} s. Our scoring: {scoring:.1f} s, {plain / scoring:.2f} x as fast.")
    print(f"Our whole command: {whole:.1f} s, {plain / whole:.2f} x as fast.")


if __name__ == "__main__":
    main()
