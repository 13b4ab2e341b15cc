"""The memory of a server with two replicas of a tiny model, over 2,000 requests.

python -m benchmarks.serve_memory
"""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

from benchmarks.measure import family_memory, serving
from tests.support import tiny

WARM_UP, REQUESTS, EVERY = 500, 2000, 500


def ask(client: openai.OpenAI, number: int) -> None:
    """A third are streamed, and half of those are given up after their first piece."""
    messages = [{"role": "user", "content": tiny.words(random.Random(number), 30)}]
    model, streams = ("base", "adapter")[number % 2], number % 3 == 0
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=16, temperature=1, stream=streams
    )
    if streams:
        with reply:
            list(reply) if number % 2 else next(reply)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.save_model(f"{scratch}/base")
        command = [sys.executable, "-m", "raytune_llm", "serve", f"--model_name_or_path={base}"]
        command += [f"--adapters.adapter={tiny.save_adapter(f'{scratch}/adapter', base, 0)}"]
        command += ["--deployments.policy.num_replicas=2", "--kv_cache_tokens=4096"]
        with serving(command) as (client, process), ThreadPoolExecutor(16) as pool:
            print("| Requests | MiB, the replicas and the routes | MiB, with Ray's processes |")
            for done in range(0, WARM_UP + REQUESTS, EVERY):
                list(pool.map(partial(ask, client), range(done, done + EVERY)))
                sizes = (family_memory(process, name) / 2**20 for name in ("ray::ServeRepl", ""))
                print("| {} | {:.0f} | {:.0f} |".format(done + EVERY - WARM_UP, *sizes), flush=True)


if __name__ == "__main__":
    main()
