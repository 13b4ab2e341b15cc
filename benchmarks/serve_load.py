"""How long a short request takes on a tiny model, while other clients ask for all that they can.

    python -m benchmarks.serve_load [--seconds 40]

It starts its own server on 127.0.0.1, and ends it with SIGTERM under that load. It fails if a short
request takes over 3 s, or if the server's memory grows by over 1 GiB.
"""

import argparse
import selectors
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import openai
import psutil
import requests

from benchmarks.measure import describe_cpu, family_memory, serving
from tests.support import tiny

MOST_SECONDS, MOST_GROWTH_MIB, SHUTDOWN_TIMEOUT, STALLED = 3, 1024, 3, 256
NO_STOP = {"logit_bias": dict.fromkeys(range(len(tiny.SPECIALS)), -100), "temperature": 1}
HUGE = "a lamp " * 590_000
ASKED = [{"role": "user", "content": "a lamp"}]
TOP = {"messages": ASKED, "logprobs": True, "top_logprobs": 20, **NO_STOP}
CLIENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "`n: 128`": ("completions", {"prompt": "a", "n": 128, "max_tokens": 4000, **NO_STOP}),
    "32 prompts that overfill the KV cache": (
        "completions",
        {"prompt": [f"{n} " + "a lamp " * 300 for n in range(32)], "max_tokens": 200, **NO_STOP},
    ),
    "a 4 MiB prompt": ("completions", {"prompt": HUGE}),
    "a 4 MiB message": ("chat/completions", {"messages": [{"role": "user", "content": HUGE}]}),
    "too many log-probs": ("chat/completions", TOP | {"n": 128, "max_tokens": 128}),
    "nearly too many log-probs": ("chat/completions", TOP | {"n": 128, "max_tokens": 100}),
}


def repeat(send: Callable[[], requests.Response], stop: threading.Event) -> Counter[int]:
    statuses: Counter[int] = Counter()
    while True:
        statuses[send().status_code] += 1
        if stop.wait(0.5):
            return statuses


def stall(port: int, stop: threading.Event) -> Counter[int]:
    """Keeps connections open that have sent only `{`, and replaces each that is answered."""
    statuses: Counter[int] = Counter()
    with selectors.DefaultSelector() as waiting:
        while not stop.is_set() or waiting.get_map():
            while not stop.is_set() and len(waiting.get_map()) < STALLED:
                new = socket.create_connection(("127.0.0.1", port))
                new.sendall(
                    b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"
                )
                waiting.register(new, selectors.EVENT_READ)
            for key, _ in waiting.select(0.5):
                with waiting.unregister(key.fileobj).fileobj as old:
                    statuses[int(old.recv(4096)[9:12] or 0)] += 1
    return statuses


def peak_memory(process: psutil.Process, stop: threading.Event) -> int:
    peak = 0
    while not stop.wait(2):
        with suppress(psutil.Error):
            peak = max(peak, family_memory(process))
    return peak


def short_requests(client: openai.OpenAI, seconds: float) -> list[float]:
    waits, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        client.chat.completions.create(model="base", messages=ASKED, max_tokens=1, timeout=60)
        waits.append(time.perf_counter() - started)
        time.sleep(0.2)
    return waits


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serve_load", description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    seconds, stop = parser.parse_args().seconds, threading.Event()
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.save_model(f"{scratch}/base", tiny.make_model(max_position_embeddings=32_768))
        command = [sys.executable, "-m", "raytune_llm", "serve", f"--model_name_or_path={base}"]
        command += ["--host=127.0.0.1", "--kv_cache_tokens=32768"]
        command += [f"--shutdown_timeout={SHUTDOWN_TIMEOUT}"]
        with ThreadPoolExecutor(len(CLIENTS) + 2) as pool, serving(command) as (client, process):
            try:
                alone, idle = short_requests(client, 2), family_memory(process)
                peak = pool.submit(peak_memory, process, stop)
                port = client.base_url.port
                others = {f"{STALLED} unfinished bodies": pool.submit(stall, port, stop)}
                for name, (route, body) in CLIENTS.items():
                    send = partial(requests.post, f"{client.base_url}{route}", json=body)
                    others[name] = pool.submit(repeat, send, stop)
                waits = short_requests(client, seconds)
            finally:
                stop.set()
            growth, signalled = (peak.result() - idle) / 2**20, time.perf_counter()
            process.terminate()
            statuses = {name: dict(each.result()) for name, each in others.items()}
            answered, status = time.perf_counter() - signalled, process.wait()
            ended = time.perf_counter() - signalled

    print(f"{describe_cpu()}\n\n| Other client | Responses by status |\n|---|---|")
    print("\n".join(f"| {name} | {counts} |" for name, counts in statuses.items()))
    print(f"\nA short request alone: {statistics.median(alone):.2f} s.")
    print(f"Under load, {len(waits)} of them: median {statistics.median(waits):.2f} s, ", end="")
    print(f"slowest {max(waits):.2f} s (number {waits.index(max(waits)) + 1}).")
    print(f"Memory: {idle / 2**20:.0f} MiB idle, and at most {growth:.0f} MiB more.")
    print(
        f"SIGTERM: all answered after {answered:.1f} s, exit status {status} after {ended:.1f} s."
    )
    if max(waits) > MOST_SECONDS or growth > MOST_GROWTH_MIB:
        raise SystemExit("That is over the limit.")


if __name__ == "__main__":
    main()
