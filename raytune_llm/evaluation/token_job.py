"""The batch job under an lm-eval task: it scores and continues lists of token ids.

Replicas import only this file, so they need no lm-eval.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import GeneratorConfig
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.generation.sampler import load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.source import ModelSource
from raytune_llm.serving.batch import BatchWorker, Record

# To score: `prompt`, and `scored`, the number of its last tokens that count.
# To generate: `prompt`, `max_new_tokens`, and any other fields of a Request.
Item = dict[str, Any]


@dataclass(frozen=True)
class TokenJob:
    config: GeneratorConfig
    model: ModelSource
    defaults: Request  # for generation
    work: list[Item]

    @property
    def models(self) -> list[ModelSource]:
        return [self.model]

    def items(self) -> Iterator[Any]:
        return iter(self.work)

    @property
    def start(self) -> Callable[[Hardware], BatchWorker]:
        """Not a method, which would carry all the items to every replica."""
        longest = max(len(each["prompt"]) + each.get("max_new_tokens", 0) for each in self.work)
        return partial(_start, self.model, self.config.sampler, self.defaults, longest)


def _start(
    model: ModelSource,
    settings: SamplerSettings,
    defaults: Request,
    longest: int,
    hardware: Hardware,
) -> BatchWorker:
    sampler = load_sampler(model, settings, hardware, min_length=longest)
    is_vllm = settings.infer_backend == "vllm"
    if not is_vllm:
        # The last token is never an input, so it needs no position and no place in the cache.
        # A window of lm-eval's fills the context without it.
        sampler.engine.limit += 1
    if sampler.engine.limit < longest:
        raise UserError(
            f"A question takes {longest} tokens, and the sampler holds {sampler.engine.limit}. "
            "Raise `kv_cache_tokens`, or set `cutoff_len`."
        )
    bias = 100.0 if is_vllm else 1e30  # vLLM takes no more

    def work(items: list[Item]) -> list[Record]:
        requests = [
            _scoring(each, bias) if "scored" in each else _generating(each, defaults)
            for each in items
        ]
        return [
            _score(item, sample) if "scored" in item else {"ids": sample.ids}
            for item, sample in zip(items, sampler.sample(requests), strict=True)
        ]

    return work


def _generating(item: Item, defaults: Request) -> Request:
    sets = {key: tuple(item[key]) for key in ("stop", "stop_ids")}
    return replace(defaults, **item | sets)


def _scoring(item: Item, bias: float) -> Request:
    """The last token is forced as the completion, whose log-prob is taken before the bias."""
    *prompt, last = item["prompt"]
    return Request(
        prompt,
        1,
        temperature=0,
        logit_bias={last: bias},
        top_log_probs=1,
        prompt_log_probs=0 if item["scored"] > 1 else None,
        first_scored=len(item["prompt"]) - item["scored"],
    )


def _score(item: Item, sample: Sample) -> Record:
    if sample.ids != item["prompt"][-1:]:
        raise UserError(f"The model gives the token {item['prompt'][-1]} no chance at all.")
    earlier, (last,) = sample.prompt_log_probs, sample.log_probs
    is_likeliest = last >= max(sample.top_log_probs[0].values())
    return {
        "log_prob": sum(each.log_prob for each in earlier) + last,
        "is_greedy": is_likeliest and all(each.rank == 1 for each in earlier),
    }
