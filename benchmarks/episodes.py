"""The time of a step's rollouts, when each episode waits for one slow tool call.

    python -m benchmarks.episodes

A stand-in policy answers at once, so this times the episodes' processes, the template and the
waiting. An episode calls a tool in each turn but its last. Episodes that took their turns together
would need the slow call's time for each of those turns.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from benchmarks.measure import describe_cpu
from raytune_llm.config.load import load_train_config
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.worker import WorkerContext, train_locally
from tests.support import tiny

ENVIRONMENT = '''
import random, time

class Slow:
    def reset(self, turns, seconds, **row):
        self.calls, self.slow, self.seconds = 0, random.randrange(1, turns), seconds

    def work(self) -> str:
        """Works."""
        self.calls += 1
        time.sleep(self.seconds * (self.calls == self.slow))
        return "done"

    def get_reward(self):
        return self.slow
'''


class Caller:
    """The stand-in policy."""

    is_shared = False

    def __init__(self, tokenizer: Any, turns: int) -> None:
        self._turns, self._tokenizer = turns, tokenizer

    def publish(self, buckets: Any) -> int:
        return len(list(buckets))

    def sleep(self) -> bool:
        return False

    def sample(self, requests: Sequence[Request], version: int) -> list[Sample]:
        return list(map(self._answer, requests))

    def _answer(self, request: Request) -> Sample:
        is_last = self._tokenizer.decode(request.prompt).count("<|start|>assistant") == self._turns
        text = "Done." if is_last else '{"name": "work", "arguments": {}}'
        ids = [*self._tokenizer.encode(text, add_special_tokens=False), tiny.END]
        return Sample(ids, [-5.0] * len(ids), finish="stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=8, help="of 8 episodes")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=2.0, help="of the slow call")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = tiny.make_tokenizer(tiny.WITH_TOOLS)

    def with_caller(context: WorkerContext) -> WorkerContext:
        policy = Caller(tokenizer, given.turns)
        return replace(context, services=replace(context.services, policy=policy))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "slow.py").write_text(ENVIRONMENT)
        row = {"prompt": "Work.", "turns": given.turns, "seconds": given.seconds}
        keys = {
            "stage": "grpo",
            "model_name_or_path": tiny.save_model(folder / "model", None, tokenizer),
            "dataset": tiny.write_rows(folder / "rows.jsonl", [row] * given.groups),
            "environment_factory": f"{folder / 'slow.py'}:Slow",
            "num_generations": 8,
            "global_batch_size": 8 * given.groups,
            "cutoff_len": 256,
            "max_completion_length": 256,
            "max_steps": given.steps,
            "logging_steps": 1,
            "output_dir": folder / "run",
        }
        train_locally(load_train_config(keys), with_caller)
        print(f"{describe_cpu()}; {8 * given.groups} episodes")
        for record in tiny.read_log(folder / "run"):
            shown = ("time/sampling", "completions/mean_turns", "reward_failures")
            print(", ".join(f"{key} {record[key]:.3g}" for key in shown))


if __name__ == "__main__":
    main()
