"""A peer's steps, written as they end, to the file that our own runs have."""

import json
import time
from pathlib import Path
from typing import Any

import transformers

LOSSES = ("loss", "loss/policy_avg")


class StepLog(transformers.TrainerCallback):
    def __init__(self, path: str, counts_tokens: bool = False) -> None:
        self._path, self._counts_tokens = Path(path), counts_tokens
        self._last, self._tokens = time.perf_counter(), 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._last = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if name := next((name for name in LOSSES if name in logs), None):
            started, self._last = self._last, time.perf_counter()
            step = {"loss": float(logs[name]), "seconds": self._last - started}
            if self._counts_tokens:
                step["packed_tokens"] = logs["num_tokens"] - self._tokens
                self._tokens = logs["num_tokens"]
            with self._path.open("a") as file:
                file.write(json.dumps(step) + "\n")
