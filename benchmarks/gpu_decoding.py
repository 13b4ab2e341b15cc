"""Decoding on one GPU: our sampler with and without CUDA graphs, beside transformers' `generate`.

    python -m benchmarks.gpu_decoding

Each side writes greedy completions to the same random prompts, with the Llama and LoRA of
`benchmarks.gpu`. The time includes the prompts. A first round, which captures the graphs, is left
out, and no later round finds its prompts cached.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.gpu import VOCABULARY, make_network
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.protocol import Request
from raytune_llm.generation.sampler import LocalSampler
from raytune_llm.models.lora import fuse_lora

BATCHES = (1, 16)

Rows = list[list[int]]
Write = Callable[[Rows, int], Rows]


def frozen_network() -> peft.PeftModel:
    network = make_network().requires_grad_(False).eval()
    for weight in network.parameters():  # PEFT makes the adapter in fp32
        weight.data = weight.data.bfloat16()
    return network


def ours(cuda_graphs: bool, longest: int) -> Write:
    fuse_lora(network := frozen_network())
    settings = SamplerSettings(cuda_graphs=cuda_graphs, max_num_seqs=max(BATCHES))
    engine = BatchingEngine(network, settings, longest)
    sampler = LocalSampler(engine, Tokenizer(models.WordLevel({"a": 0}, "a")))

    def write(prompts: Rows, count: int) -> Rows:
        samples = sampler.sample([Request(prompt, count, temperature=0) for prompt in prompts])
        if cuda_graphs and not (engine.runner.graphs and engine.runner.graphs.captured):
            raise SystemExit("The sampler used no graph, so there is nothing to compare.")
        return [sample.ids for sample in samples]

    return write


def plain() -> Write:
    network = frozen_network()

    def write(prompts: Rows, count: int) -> Rows:
        ids = torch.tensor(prompts, device=network.device)
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        rows = network.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        return rows[:, ids.shape[1] :].tolist()

    return write


def measure(write: Write, batch: int, prompt: int, completion: int, rounds: int) -> float:
    """The median of the tokens written in a second."""
    rng, speeds = random.Random(batch), []
    for _ in range(1 + rounds):
        prompts = [rng.choices(range(VOCABULARY), k=prompt) for _ in range(batch)]
        started = time.perf_counter()
        written = sum(map(len, write(prompts, completion)))
        speeds.append(written / (time.perf_counter() - started))
        assert written == batch * completion
    return statistics.median(speeds[1:])


def compare(prompt: int, completion: int, rounds: int) -> None:
    print("| Tokens/s at | " + " | ".join(f"{batch} at once" for batch in BATCHES) + " |")
    sides = {
        "ours, `cuda_graphs`": partial(ours, True, prompt + completion),
        "ours": partial(ours, False, prompt + completion),
        "`generate`": plain,
    }
    for name, make in sides.items():
        write = make()
        speeds = [measure(write, batch, prompt, completion, rounds) for batch in BATCHES]
        print(f"| {name} | " + " | ".join(f"{speed:,.0f}" for speed in speeds) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=200)
    parser.add_argument("--completion", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print(torch.cuda.get_device_name(), "torch", torch.__version__, end=" ")
    print("transformers", transformers.__version__, "peft", peft.__version__)
    compare(arguments.prompt, arguments.completion, arguments.rounds)


if __name__ == "__main__":
    main()
