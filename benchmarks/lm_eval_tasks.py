"""lm-eval's MMLU and GSM8K three ways, in float32: `hf`, our server, and `raytune-llm eval`.

    python -m benchmarks.lm_eval_tasks data

The folder holds evaluation/mmlu/data/{dev,test}/astronomy_*.csv and gsm8k/{train,test}.jsonl. The
tasks are lm-eval's own files, with only their datasets changed. It fails unless every question gets
the same metrics and texts, and the same log-probs within rounding.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from benchmarks.measure import MODEL, describe_machine, flags, serving
from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation.comparison import Comparison
from raytune_llm.models.hardware import Hardware

TASKS = ["local_mmlu", "local_gsm8k"]
TOLERANCE = 1e-3  # of a log-prob
Samples = dict[tuple[str, int, str], dict[str, Any]]  # by task, question and filter


def write_tasks(data: Path, folder: Path, arguments: argparse.Namespace) -> None:
    shipped, mmlu = Path(lm_eval.__file__).parent / "tasks", data / "evaluation/mmlu/data"
    choice = {
        "include": str(shipped / "mmlu/default/mmlu_astronomy.yaml"),
        "dataset_path": "csv",
        "dataset_kwargs": {
            "data_files": {s: str(mmlu / s / f"astronomy_{s}.csv") for s in ("dev", "test")},
            "column_names": ["question", *"ABCD", "answer"],
        },
        "doc_to_text": "{{question.strip()}}\nA. {{A}}\nB. {{B}}\nC. {{C}}\nD. {{D}}\nAnswer:",
        "doc_to_target": "{{'ABCD'.index(answer)}}",
        "num_fewshot": 5,
    }
    lines = (data / "gsm8k/test.jsonl").read_text().splitlines(keepends=True)
    (folder / "test.jsonl").write_text("".join(lines[: arguments.problems]))
    files = {"train": str(data / "gsm8k/train.jsonl"), "test": str(folder / "test.jsonl")}
    generation = {
        "include": str(shipped / "gsm8k/gsm8k.yaml"),
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "num_fewshot": 2,
    }
    for name, keys in zip(TASKS, (choice, generation), strict=True):
        keys |= {"task": name, "tag": [], "dataset_name": None}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys))


def by_lm_eval(model: Any, folder: Path, arguments: argparse.Namespace) -> tuple[Samples, dict]:
    """Also returns the seconds of each task, without those of loading it."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    samples, seconds = {}, {}
    for name in TASKS:
        loaded = manager.load([name])
        task = loaded["tasks"][name]
        task.set_fewshot_seed(1234)
        if name == "local_gsm8k":
            task.set_config("generation_kwargs", {"max_gen_toks": arguments.tokens}, update=True)
        started = time.perf_counter()
        found = lm_eval.evaluate(model, loaded, limit=arguments.questions, bootstrap_iters=0)
        seconds[name] = time.perf_counter() - started
        samples |= {(name, s["doc_id"], s["filter"]): s for s in found["samples"][name]}
    return samples, seconds


def by_our_command(keys: dict[str, Any], folder: Path) -> tuple[Samples, float]:
    started = time.perf_counter()
    keys = keys | {"task": ",".join(TASKS), "save_dir": folder}
    subprocess.run([sys.executable, "-m", "raytune_llm", "eval", *flags(keys)], check=True)
    seconds = time.perf_counter() - started
    rows = map(json.loads, (folder / "samples.jsonl").read_bytes().splitlines())
    return {(s["task"], s["doc_id"], s["filter"]): s for s in rows}, seconds


def our_seconds(keys: dict[str, Any], folder: Path) -> float:
    """In this process, and like `hf` without loading the model or the task."""
    comparison, loading = Comparison.prepare(load_eval_configs(keys, {"save_dir": folder})), []

    def run_here(job: Any) -> Any:
        before = time.perf_counter()
        worker = job.start(Hardware.detect("float32", gpu=False))
        loading.append(time.perf_counter() - before)
        return worker(list(job.items()))

    started = time.perf_counter()
    comparison.run(run_here)
    return time.perf_counter() - started - sum(loading)


def compare(name: str, found: Samples, expected: Samples) -> bool:
    gaps, differing = [0.0], set()
    for key, theirs in expected.items():
        ours = found[key]
        is_same = all(ours[metric] == theirs[metric] for metric in theirs["metrics"])
        for (a,), (b,) in zip(ours["resps"], theirs["resps"], strict=True):
            if isinstance(b, str):
                is_same &= a == b
            else:
                gaps.append(abs(a[0] - b[0]))
                is_same &= gaps[-1] < TOLERANCE and a[1] == b[1]
        if not is_same:
            differing.add(key[:2])
            print(f"{name} differs on {key}: {ours['resps']} against {theirs['resps']}")
    count = len({key[:2] for key in expected})
    print(
        f"{name}: {count - len(differing)} of {count} equal hf's; log-probs within {max(gaps):.1e}."
    )
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--questions", type=int, default=6, help="of MMLU")
    parser.add_argument("--problems", type=int, default=4, help="of GSM8K; at most --questions")
    parser.add_argument("--tokens", type=int, default=64, help="of an answer to a problem")
    parser.add_argument("--batch", type=int, default=4, help="of hf")
    arguments = parser.parse_args()
    model = {"model_name_or_path": MODEL, "torch_dtype": "float32"}

    with tempfile.TemporaryDirectory() as name:
        (tasks := Path(name, "tasks")).mkdir()
        write_tasks(arguments.data.resolve(), tasks, arguments)
        keys = model | {"task_dir": tasks, "max_samples": arguments.questions}
        keys |= {"max_new_tokens": arguments.tokens}
        ours, whole = by_our_command(keys, Path(name, "command"))
        own = {task: our_seconds(keys | {"task": task}, Path(name, task)) for task in TASKS}
        hf = HFLM(MODEL, dtype="float32", device="cpu", batch_size=arguments.batch)
        expected, plain = by_lm_eval(hf, tasks, arguments)
        is_eval_equal = compare("eval", ours, expected)
        with serving([sys.executable, "-m", "raytune_llm", "serve", *flags(model)]) as (client, _):
            api = LocalCompletionsAPI(
                f"{client.base_url}completions",
                model=client.models.list().data[0].id,
                tokenizer=MODEL,
                max_length=hf.max_length,
                batch_size=arguments.batch,
            )
            served, remote = by_lm_eval(api, tasks, arguments)

    print(describe_machine("torch", "transformers", "lm_eval"))
    for task in TASKS:
        print(
            f"{task}: hf {plain[task]:.1f} s, our server {remote[task]:.1f} s, our eval "
            f"{own[task]:.1f} s, {plain[task] / own[task]:.2f} x as fast as hf."
        )
    print(f"Our whole command, for both: {whole:.1f} s.")
    if not (compare("server", served, expected) and is_eval_equal):
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
