"""The estimate of `check` beside the memory that a worker really takes.

    python -m benchmarks.memory

Each run is a process of its own, set up as a Ray worker is, with DeepSpeed. It loads the model,
takes two steps of two full rows, and saves. Its growth is its peak resident memory, less what
it held once everything was imported. On a GPU, it is the most that torch had allocated there.
"""

import argparse
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import raytune_llm
from raytune_llm.nodes import MODEL_PROCESS_ENV
from raytune_llm.process import ON_LOOPBACK

WAYS = {"LoRA": {}, "QLoRA": {"quantization_bit": 4}, "full": {"finetuning_type": "full"}}
WAYS["LISA"] = {"finetuning_type": "full", "lisa_activated_layers": 2, "lisa_step_interval": 1}


def resident_gib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def work(keys: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    from raytune_llm.config.load import load_train_config
    from raytune_llm.config.train_config import zero_config
    from raytune_llm.engines.zero import DeepSpeed
    from raytune_llm.worker import train_locally

    config, is_gpu = load_train_config(keys), torch.cuda.is_available()
    backend = "nccl" if is_gpu else "gloo"
    dist.init_process_group(backend, f"file://{keys['output_dir']}.meeting", rank=0, world_size=1)
    idle = resident_gib("VmRSS")
    train_locally(config, lambda context: replace(context, backend=DeepSpeed(zero_config(config))))
    growth = torch.cuda.max_memory_allocated() / 2**30 if is_gpu else resident_gib("VmHWM") - idle
    Path(f"{keys['output_dir']}.growth").write_text(str(growth))


def measure(keys: dict[str, Any]) -> float:
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"} | ON_LOOPBACK
    command = [sys.executable, "-m", "benchmarks.memory", "--worker", json.dumps(keys)]
    done = subprocess.run(command, env=os.environ | MODEL_PROCESS_ENV | alone, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return float(Path(f"{keys['output_dir']}.growth").read_text())  # NCCL also writes to stdout


def estimate_and_peak(keys: dict[str, Any], length: int, rows: int = 1) -> tuple[float, float]:
    """In GiB, for two steps of two micro-batches, each with `rows` rows of `length` tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.txt").write_text(" ".join(map(str, range(3 * rows * length))))
        keys = keys | {"dataset": f"{scratch}/rows.txt", "output_dir": f"{scratch}/run"}
        keys |= {"cutoff_len": length, "max_tokens_per_pass": rows * length, "num_workers": 1}
        keys |= {"global_batch_size": 2 * rows, "max_steps": 2, "disable_shuffling": True}
        return raytune_llm.check(**keys)["memory"]["worker"], measure(keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1536])
    parser.add_argument("--keys", type=json.loads, default={}, help="more settings, as JSON")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)

    from benchmarks.measure import describe_machine  # it needs openai, which GPU hosts may lack

    logging.getLogger("raytune_llm").addHandler(logging.NullHandler())
    print(describe_machine("torch", "deepspeed", "bitsandbytes"))
    print("| Tuning | Tokens a micro-batch | Estimate, GiB | Growth, GiB | Ratio |")
    for way, own in WAYS.items():
        for length in arguments.lengths:
            keys = own | arguments.keys | {"model_name_or_path": arguments.model}
            estimate, growth = estimate_and_peak(keys, length)
            figures = f"{estimate:.2f} | {growth:.2f} | {estimate / growth:.2f}"
            print(f"| {way} | {length} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
