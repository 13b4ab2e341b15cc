"""The cost of structured output: 16 clients with a JSON schema, against the same without one.

    python -m benchmarks.constraints

The clients are threads on one `ChatModel`, so no HTTP dilutes the cost. Both sides write the same
number of tokens. Each constrained client has a new schema in each round, so compiling is included.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.measure import MODEL, describe_machine
from raytune_llm import ChatModel

QUESTION = "List twenty cities as JSON, each with its name, its size and a note."


def with_schema(number: int) -> dict[str, Any]:
    properties = {
        "name": {"type": "string"},
        "size": {"enum": ["small", "größer", "大"]},
        "people": {"type": "integer", "minimum": number},
        "note": {"type": "string"},
    }
    city = {"type": "object", "properties": properties, "required": list(properties)}
    schema = {"type": "array", "items": city, "minItems": 20}  # so that it never ends early
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def seconds_for(
    model: ChatModel, clients: list[dict[str, Any]], tokens: int
) -> tuple[float, float]:
    """On the clock, and of CPU time, which a busy machine disturbs less."""

    def ask(seed: int, fields: dict[str, Any]) -> int:
        (response,) = model.chat(QUESTION, max_tokens=tokens, temperature=0.7, seed=seed, **fields)
        return response.response_length

    clock, cpu = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(len(clients)) as threads:
        assert set(threads.map(ask, range(len(clients)), clients)) == {tokens}
    return time.perf_counter() - clock, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    model, count = ChatModel(model_name_or_path=MODEL), given.clients
    print(describe_machine("torch", "llguidance"))
    free = [{"ignore_eos": True}] * count
    seconds_for(model, free, 2)
    print(f"The first constrained token: {seconds_for(model, [with_schema(0)], 1)[0]:.2f} s")
    ratios = []
    for round in range(1, given.rounds + 1):
        sides = {
            "free": free,
            "constrained": [with_schema(round * count + n) for n in range(count)],
        }
        order = sorted(sides, reverse=bool(round % 2))
        took = {side: seconds_for(model, sides[side], given.tokens) for side in order}
        ratios.append([a / b for a, b in zip(took["constrained"], took["free"], strict=True)])
        speeds = (f"{count * given.tokens / took[side][0]:.1f} tokens/s {side}" for side in sides)
        print(", ".join(speeds), flush=True)
    clock, cpu = (statistics.median(each) - 1 for each in zip(*ratios, strict=True))
    print(f"Median cost: {clock:+.1%} of the time, {cpu:+.1%} of CPU time")


if __name__ == "__main__":
    main()
