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
from raytune_llm.generation.sampler import LocalSampler, load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.source import ModelSource
from raytune_llm.serving.batch import BatchWorker, Record

# To score: `prompt`, and `scored`, the number of its last tokens that count.
# To generate: `prompt`, `max_new_tokens`, and any other fields of a Request.
Item = dict[str, Any]

_TOP_LOG_PROBS = 20  # the most that vLLM gives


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
    # A window of lm-eval's fills the context without its last token.
    sampler = load_sampler(model, settings, hardware, min_length=longest, predicts_past_limit=True)
    if sampler.limit < longest:
        raise UserError(
            f"A question takes {longest} tokens, and the sampler holds {sampler.limit}. "
            "Raise `kv_cache_tokens`, or set `cutoff_len`."
        )
    is_vllm = settings.infer_backend == "vllm"
    return partial(_work, sampler, defaults, 100.0 if is_vllm else 1e30)  # vLLM takes no more


def _work(sampler: LocalSampler, defaults: Request, bias: float, items: list[Item]) -> list[Record]:
    """Items that differ only in their last token, as a question's letters do, share a request.

    One whose token is not among that request's top log-probs gets its own afterwards.
    """

    def sample(indices: list[int]) -> dict[int, Sample]:
        requests = [_request(items[index], defaults, bias) for index in indices]
        return dict(zip(indices, sampler.sample(requests), strict=True))

    first: dict[Any, int] = {}
    leaders = [
        first.setdefault((each["scored"], *each["prompt"][:-1]), index)
        if "scored" in each
        else index
        for index, each in enumerate(items)
    ]
    samples = sample(sorted(set(leaders)))
    records = [_record(item, samples[at]) for item, at in zip(items, leaders, strict=True)]
    again = sample([index for index, record in enumerate(records) if not record])
    for index, own in again.items():
        records[index] = _record(items[index], own)
    if not all(records):
        raise UserError("The model gives a token of an answer no chance at all.")
    return records


def _request(item: Item, defaults: Request, bias: float) -> Request:
    """To score, the last token is forced as the completion. Log-probs are taken before the bias."""
    if "scored" not in item:
        fields: Item = item | {key: tuple(item[key]) for key in ("stop", "stop_ids")}
        return replace(defaults, **fields)
    *prompt, last = item["prompt"]
    return Request(
        prompt,
        1,
        temperature=0,
        logit_bias={last: bias},
        top_log_probs=_TOP_LOG_PROBS,
        prompt_log_probs=0 if item["scored"] > 1 else None,
        first_scored=len(item["prompt"]) - item["scored"],
    )


def _record(item: Item, sample: Sample) -> Record:
    """Empty if the sample lacks the log-prob of the item's last token."""
    if "scored" not in item:
        return {"ids": sample.ids}
    known = sample.top_log_probs[0] | {sample.ids[0]: sample.log_probs[0]}
    if (last := known.get(item["prompt"][-1])) is None:
        return {}
    earlier = sample.prompt_log_probs
    return {
        "log_prob": sum(each.log_prob for each in earlier) + last,
        "is_greedy": last >= max(known.values()) and all(each.rank == 1 for each in earlier),
    }
