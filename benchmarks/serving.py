"""The sides of the serve workloads, and how each is timed.

Each request streams up to 64 greedy tokens for a question of its own, so no prompt is reused.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import openai

import raytune_llm
from benchmarks.environments import llama_cpp, llama_cpp_version, versions_in
from benchmarks.measure import KEEP_MEMORY, MODEL, OURS, Figures, Side, family_memory, serving
from benchmarks.workloads import LONG_PROMPT, long_questions

TOKENS = 64


@dataclass(frozen=True)
class Serving:
    questions: list[str]
    dtype: str
    requests: dict[int, int]  # by the number of clients: how many each makes

    @classmethod
    def prepare(cls, data: Path, dtype: str, has_long_prompts: bool) -> "Serving":
        if has_long_prompts:
            return cls(list(long_questions(data)), dtype, {16: 2})
        rows = json.loads((data / "alpaca_en_demo.json").read_bytes())
        long = [row for row in rows if not row["input"] and len(row["output"]) > 800]
        return cls([row["instruction"] for row in long], dtype, {1: 4, 16: 2})

    def sides(self) -> Iterator[Side]:
        versions = partial(versions_in, sys.executable, "torch", "transformers", "ray")
        yield Side(OURS, self._ours, versions)
        yield Side("transformers serve", partial(self._transformers, {}), versions)
        best = partial(self._transformers, KEEP_MEMORY)
        yield Side("transformers serve at its best", best, versions)
        yield Side("llama.cpp", self._llama_cpp, llama_cpp_version)

    def _ours(self, _: Path) -> Figures:
        program = Path(sys.executable).with_name("raytune-llm")
        return self._timed([program, "serve", "--model_name_or_path", MODEL], {})

    def _transformers(self, env: dict[str, str], _: Path) -> Figures:
        command = [Path(sys.executable).with_name("transformers"), "serve", MODEL]
        command += ["--continuous-batching", "--dtype", self.dtype, "--device", "cpu"]
        return self._timed(command, env)

    def _llama_cpp(self, folder: Path) -> Figures:
        kind, export = {"float32": "f32", "bfloat16": "bf16"}[self.dtype], folder / "export"
        keys = {"export_dir": export, "export_gguf": kind, "llama_cpp_dir": llama_cpp()}
        raytune_llm.export(model_name_or_path=MODEL, **keys)
        file = export / f"model-{kind}.gguf"
        command = [llama_cpp() / "llama-server", "--model", file, "--parallel", "16"]
        return self._timed(
            [*command, "--ctx-size", str(16 * (LONG_PROMPT + 2 * TOKENS)), "--offline"], {}
        )

    def _timed(self, command: list[Any], env: dict[str, str]) -> Figures:
        figures, questions = {}, iter(self.questions)
        with serving([*command, "--host", "127.0.0.1"], os.environ | env) as (client, process):
            _ask(client, next(questions))
            for clients, each in self.requests.items():
                started, some = time.perf_counter(), list(islice(questions, clients * each))
                with ThreadPoolExecutor(clients) as pool:
                    tokens, waits = zip(*pool.map(partial(_ask, client), some), strict=True)
                figures[f"tokens/s at {clients}"] = sum(tokens) / (time.perf_counter() - started)
            figures[f"seconds to a first token at {clients}"] = statistics.median(waits)
            return figures | {"GiB at the end": family_memory(process) / 2**30}


def _ask(client: openai.OpenAI, question: str) -> tuple[int, float]:
    """The answer's tokens, and the seconds to its first text."""
    started, wait, tokens = time.perf_counter(), 0.0, 0
    for chunk in client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": question}],
        max_tokens=TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            wait = wait or time.perf_counter() - started
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return tokens, wait
