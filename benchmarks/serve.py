"""The serve workload beside `transformers serve --continuous-batching`, one after the other.

    python -m benchmarks.serve alpaca_en_demo.json

Each request streams up to 64 greedy tokens for a question of its own, so no prompt is reused.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai

from benchmarks.measure import describe_machine, free_port, serving
from raytune_llm.models.hardware import Hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
ROUNDS = {1: 4, 16: 2}  # by the number of clients: the requests that each makes


def ask(client: openai.OpenAI, question: str) -> tuple[str, int, float]:
    """The answer, its tokens, and the seconds to its first text."""
    started, first, text, tokens = time.perf_counter(), 0.0, "", 0
    for chunk in client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": question}],
        max_tokens=TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter() - started
            text += chunk.choices[0].delta.content
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return text, tokens, first


def measure(
    client: openai.OpenAI, questions: Iterator[str]
) -> dict[int, tuple[float, float, list]]:
    ask(client, next(questions))
    found = {}
    for clients, rounds in ROUNDS.items():
        started, some = time.perf_counter(), list(islice(questions, clients * rounds))
        with ThreadPoolExecutor(clients) as pool:
            texts, tokens, firsts = zip(*pool.map(lambda q: ask(client, q), some), strict=True)
        speed = sum(tokens) / (time.perf_counter() - started)
        found[clients] = speed, statistics.median(firsts), list(texts)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="alpaca rows, such as alpaca_en_demo.json")
    rows = json.loads(parser.parse_args().data.read_text(encoding="utf-8"))
    questions = [r["instruction"] for r in rows if not r["input"] and len(r["output"]) > 800]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dtype, port = str(Hardware.detect(gpu=False).dtype).removeprefix("torch."), free_port()
    commands = {
        "raytune-llm": ["raytune-llm", "serve", "--model_name_or_path", MODEL],
        "transformers": ["transformers", "serve", MODEL, "--continuous-batching", "--dtype", dtype],
    }
    commands["transformers"] += ["--device", "cpu"]
    results = {}
    for name, (program, *arguments) in commands.items():
        command = [Path(sys.executable).with_name(program), *arguments, "--host", "127.0.0.1"]
        with serving(command, port) as (client, _):
            results[name] = measure(client, iter(questions))

    print(f"{describe_machine('torch', 'transformers', 'ray')}; {dtype}")
    print("| Clients | Tokens/s, ours / theirs | Ratio | First token, s | Equal answers |")
    for clients in ROUNDS:
        (mine, my_first, my_texts), (theirs, first, texts) = (r[clients] for r in results.values())
        equal = sum(a == b for a, b in zip(my_texts, texts, strict=True))
        print(
            f"| {clients} | {mine:.1f} / {theirs:.1f} | {mine / theirs:.2f} "
            f"| {my_first:.2f} / {first:.2f} | {equal} of {len(texts)} |"
        )


if __name__ == "__main__":
    main()
