"""A run that loses one process after another, beside an unbroken one.

    python -m benchmarks.faults --kills 20 --seed 0

GRPO on a tiny random model, with two workers and each role on Ray Serve. Every few steps, one of
its processes is drawn and gets SIGKILL. A kill's cost is the time until the run has taken two
steps that it had not taken before, less what two steps usually take.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import psutil
from safetensors.torch import load_file

from benchmarks.measure import describe_machine
from raytune_llm.cluster.connect import connected
from tests.support import tiny

# The end of each kind's process title.
VICTIMS = {
    "worker": "RayTrainWorker",
    "policy": "-policy:policy",
    "reward": "-reward:reward",
    "reference": "-reference:reference",
    "Ray Train's controller": "TrainController",
    "weight store": "WeightStore",
    "driver": "",
}
STEPS_FOR_EACH_KILL = 14


class Training:
    """The command. If it is killed, it is given again, as a user or KubeRay would."""

    def __init__(self, config: Path, folder: Path) -> None:
        self._command = [sys.executable, "-m", "raytune_llm", "train", config]
        self._command.append(f"--output_dir={folder}")
        self.folder, self.output = folder, folder.with_suffix(".log")
        self.start()

    def start(self) -> None:
        with self.output.open("a") as output:
            self.process = psutil.Popen(self._command, stdout=output, stderr=output)

    def records(self) -> list[dict[str, float]]:
        with suppress(FileNotFoundError):
            lines = (self.folder / "trainer_log.jsonl").read_text().split("\n")[:-1]
            return list(map(json.loads, lines))
        return []

    def reach(self, step: int) -> None:
        while len(self.records()) < step:
            if self.process.poll() is not None:
                raise SystemExit(self.output.read_text())
            time.sleep(0.05)

    def kill(self, kind: str, draw: random.Random) -> None:
        if kind == "driver":
            self.process.kill()
            self.process.wait()
            self.start()
        else:
            draw.choice(titled(VICTIMS[kind])).kill()

    def finish(self) -> None:
        if self.process.wait():
            raise SystemExit(self.output.read_text())


def titled(end: str) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(child.cmdline()).split(".")[0].strip().endswith(end):
                found.append(child)
    return found


def write_config(folder: Path, steps: int) -> Path:
    plain = tiny.make_tokenizer(template=None, adds_bos=True, model_max_length=64)
    keys = {
        "stage": "grpo",
        "model_name_or_path": tiny.save_model(folder / "model"),
        "reward_model": tiny.save_model(folder / "reward", tiny.make_classifier(), plain),
        "dataset": tiny.write_rows(folder / "rows.jsonl", tiny.sft_rows(50)),
        "torch_dtype": "float32",
        "num_generations": 4,
        "global_batch_size": 8,
        "max_completion_length": 12,
        "num_workers": 2,
        "max_steps": steps,
        "save_steps": 5,
        "save_total_limit": 2,
        "max_failures": -1,
    }
    (folder / "config.json").write_text(json.dumps(keys, default=str))
    return folder / "config.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, costs = random.Random(arguments.seed), defaultdict(list)
    steps = STEPS_FOR_EACH_KILL * arguments.kills

    with tempfile.TemporaryDirectory() as scratch, connected(dashboard=True, num_cpus=3):
        import ray

        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        config = write_config(Path(scratch), steps)
        (unbroken := Training(config, Path(scratch, "unbroken"))).finish()
        usual = median(each["tokens"] / each["tokens_per_second"] for each in unbroken.records())

        run, step = Training(config, Path(scratch, "broken")), 0
        for _ in range(arguments.kills):
            run.reach(step + draw.randint(1, 7))
            kind, step, started = draw.choice(list(VICTIMS)), len(run.records()), time.monotonic()
            run.kill(kind, draw)
            run.reach(step := step + 2)
            costs[kind].append(time.monotonic() - started - 2 * usual)
            print(f"{kind}, at step {step - 2}: {costs[kind][-1]:.1f} s", flush=True)
        run.finish()

        found, expected = (
            load_file(r.folder / "adapter_model.safetensors") for r in (run, unbroken)
        )
        gap = max(float((found[name] - expected[name]).abs().max()) for name in found)
        logs = [[(r["current_steps"], r["reward"]) for r in e.records()] for e in (run, unbroken)]

    print(f"{describe_machine('ray', 'torch')}; {steps} steps of {usual:.2f} s")
    print("| Killed | Times | Mean seconds | Most |")
    for kind, each in costs.items():
        print(f"| {kind} | {len(each)} | {fmean(each):.1f} | {max(each):.1f} |")
    print(f"The logs have {'the same' if logs[0] == logs[1] else 'OTHER'} steps and rewards.")
    print(f"The final weights are within {gap:.1g} of the unbroken run's.")


if __name__ == "__main__":
    main()
