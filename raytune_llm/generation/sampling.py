"""Choosing the next token of each request in a batch, by that request's own settings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_llm.generation.protocol import PromptLogProb, Request, Sample

_BLOCK = 128


@dataclass
class SamplingState:
    """Each has its own random stream, so that its answer does not depend on its neighbours."""

    request: Request
    tokens: list[int]  # the prompt, then the answer so far

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


def sample_tokens(logits: Tensor, drafts: Sequence[SamplingState]) -> list[Sample]:
    """[drafts, vocabulary] to a token for each."""
    requests, logits = [draft.request for draft in drafts], logits.float()
    divisors = [r.temperature if r.tempered and not r.is_greedy else 1.0 for r in requests]
    is_tempered = set(divisors) != {1.0}
    log_probs = (logits / _column(divisors, logits) if is_tempered else logits).log_softmax(-1)
    penalized = [_penalize(logits[row], draft) for row, draft in enumerate(drafts)]

    drawn = [row for row, request in enumerate(requests) if not request.is_greedy]
    if len(drawn) == len(drafts) and all(r.tempered for r in requests) and not any(penalized):
        tokens = _draw(log_probs.exp(), drafts)  # as in a rollout
    else:
        tokens = logits.argmax(-1)
        if drawn:
            tempered = logits[drawn].div_(_column([requests[r].temperature for r in drawn], logits))
            tokens[drawn] = _draw(tempered.softmax(-1), [drafts[row] for row in drawn])

    own = log_probs.gather(1, tokens[:, None])[:, 0].tolist()
    samples = [Sample([id], [each]) for id, each in zip(tokens.tolist(), own, strict=True)]
    for row, request in enumerate(requests):
        if math.isnan(own[row]):
            cause = "The model's output is not finite. Check its weights, or use a wider dtype."
            samples[row] = Sample.failed(FloatingPointError(cause))
        elif request.top_log_probs:
            samples[row].best = _best(log_probs[row, None], request.top_log_probs)
    return samples


def rank(logits: Tensor, ids: list[int], rivals: int) -> list[PromptLogProb]:
    """How each of the given tokens stood, by the logits that came before it."""
    log_probs = logits.float().log_softmax(-1)
    own = log_probs.gather(1, torch.tensor(ids, device=logits.device)[:, None])
    ranks = (log_probs > own).sum(-1) + 1
    return list(map(PromptLogProb, own[:, 0].tolist(), ranks.tolist(), _best(log_probs, rivals)))


def _best(log_probs: Tensor, count: int) -> list[dict[int, float]]:
    values, ids = log_probs.topk(min(count, log_probs.shape[-1]))
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values)[:, None]


def _penalize(logits: Tensor, draft: SamplingState) -> bool:
    """Says whether it has changed any."""
    request = draft.request
    if (penalty := request.repetition_penalty) != 1:
        seen = list(set(draft.tokens))
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    changes = dict(request.logit_bias)
    if request.presence_penalty or request.frequency_penalty:
        for id, count in Counter(draft.tokens[len(request.prompt) :]).items():
            cost = request.presence_penalty + request.frequency_penalty * count
            changes[id] = changes.get(id, 0.0) - cost
    if changes:
        logits[list(changes)] += logits.new_tensor(list(changes.values()))
    return bool(changes) or penalty != 1


def _draw(probs: Tensor, drafts: Sequence[SamplingState]) -> Tensor:
    requests = [draft.request for draft in drafts]
    if any(r.top_k or r.top_p < 1 or r.min_p for r in requests):
        probs *= probs >= _least_kept(probs, requests)
    # A block first, then a token in it. A running sum over all tokens would swallow their long
    # tail in fp32, and be slow in float64.
    size = probs.shape[-1]
    blocks = (F.pad(probs, (0, -size % _BLOCK)) if size % _BLOCK else probs).view(
        len(probs), -1, _BLOCK
    )
    block = _pick(blocks.sum(-1), drafts)
    return (block * _BLOCK + _pick(blocks[range(len(probs)), block], drafts)).clamp(max=size - 1)


def _pick(weights: Tensor, drafts: Sequence[SamplingState]) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    draws = _column([draft.random.random() for draft in drafts], cumulative)
    found = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=weights.shape[-1] - 1)


def _least_kept(probs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. Sorting the whole vocabulary would be slow."""
    size = probs.shape[-1]
    top_k = _column([min(request.top_k, size) or size for request in requests], probs)
    top_p = _column([request.top_p for request in requests], probs)
    width = max(256, *(request.top_k for request in requests))
    while True:
        ranked = probs.topk(min(width, size)).values
        ranked *= torch.arange(ranked.shape[1], device=probs.device) < top_k
        sums = ranked.cumsum(-1)
        wanted = top_p * torch.where(top_k < size, sums[:, -1:], 1.0)
        if width >= size or not ((sums[:, -1:] < wanted) & (top_p < 1)).any():
            break
        width *= 16
    is_kept = (ranked > 0) & ((sums - ranked < wanted) | (top_p == 1))
    least = ranked.gather(1, (is_kept.sum(-1, keepdim=True) - 1).clamp(min=0))
    least *= (top_k < size) | (top_p < 1)
    return least.maximum(_column([request.min_p for request in requests], probs) * ranked[:, :1])
