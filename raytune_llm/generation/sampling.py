"""From logits to the next token, with each request's own sampling parameters.

The order is: penalties and logit bias, a grammar, temperature, top-k, top-p, min-p, and the draw.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_llm.data.images.tokens import vocabulary_ids
from raytune_llm.generation.bans import banned_ids
from raytune_llm.generation.grammar import Matcher, mask_logits
from raytune_llm.generation.protocol import PromptLogProb, Request, Sample

_BLOCK = 128


@dataclass
class SamplingState:
    """Each request has its own random stream, so its tokens do not depend on its batch."""

    request: Request
    tokens: list[int]  # the prompt, then the completion so far
    matcher: Matcher | None = None  # if the request has a grammar

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


def sample_tokens(logits: Tensor, states: Sequence[SamplingState]) -> list[Sample]:
    """Takes logits of shape [states, vocabulary], and returns one token for each state."""
    requests, logits = [state.request for state in states], logits.float()
    divisors = [r.temperature if r.tempered and not r.is_greedy else 1.0 for r in requests]
    is_tempered = set(divisors) != {1.0}
    log_probs = (logits / _column(divisors, logits) if is_tempered else logits).log_softmax(-1)
    penalized = [_apply_penalties(logits[row], state) for row, state in enumerate(states)]
    if matchers := {row: state.matcher for row, state in enumerate(states) if state.matcher}:
        mask_logits(logits, matchers)
        penalized.append(True)

    drawn = [row for row, request in enumerate(requests) if not request.is_greedy]
    if len(drawn) == len(states) and all(r.tempered for r in requests) and not any(penalized):
        tokens = _draw(log_probs.exp(), states)  # the fast path, which rollouts take
    else:
        tokens = logits.argmax(-1)
        if drawn:
            tempered = logits[drawn].div_(_column([requests[r].temperature for r in drawn], logits))
            tokens[drawn] = _draw(tempered.softmax(-1), [states[row] for row in drawn])

    token_log_probs = log_probs.gather(1, tokens[:, None])[:, 0].tolist()
    samples = [
        Sample([id], [each]) for id, each in zip(tokens.tolist(), token_log_probs, strict=True)
    ]
    for row, request in enumerate(requests):
        if math.isnan(token_log_probs[row]):
            cause = "The model's output is not finite. Check its weights, or use a wider dtype."
            samples[row] = Sample.failed(FloatingPointError(cause))
        elif row in matchers and (error := matchers[row].advance(samples[row].ids[0])):
            samples[row] = Sample.failed(error)
        elif request.top_log_probs:
            samples[row].top_log_probs = _top_log_probs(log_probs[row, None], request.top_log_probs)
    return samples


def score_prompt(logits: Tensor, ids: list[int], top_n: int) -> list[PromptLogProb]:
    """The log-prob and rank of each of `ids`, given the logits that predict it."""
    log_probs = logits.float().log_softmax(-1)
    token_log_probs = log_probs.gather(1, torch.tensor(ids, device=logits.device)[:, None])
    ranks = (log_probs > token_log_probs).sum(-1) + 1
    return list(
        map(
            PromptLogProb,
            token_log_probs[:, 0].tolist(),
            ranks.tolist(),
            _top_log_probs(log_probs, top_n),
        )
    )


def _top_log_probs(log_probs: Tensor, count: int) -> list[dict[int, float]]:
    values, ids = log_probs.topk(min(count, log_probs.shape[-1]))
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values)[:, None]


def _apply_penalties(logits: Tensor, state: SamplingState) -> bool:
    """Changes one row of logits in place. Returns whether it changed any."""
    request = state.request
    if (penalty := request.repetition_penalty) != 1:
        seen = list(set(vocabulary_ids(state.tokens)))
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    changes = dict(request.logit_bias)
    if request.presence_penalty or request.frequency_penalty:
        for id, count in Counter(state.tokens[len(request.prompt) :]).items():
            cost = request.presence_penalty + request.frequency_penalty * count
            changes[id] = changes.get(id, 0.0) - cost
    changes |= dict.fromkeys(banned_ids(request, state.tokens), -math.inf)
    if changes:
        logits[list(changes)] += logits.new_tensor(list(changes.values()))
    return bool(changes) or penalty != 1


def _draw(probs: Tensor, states: Sequence[SamplingState]) -> Tensor:
    requests = [state.request for state in states]
    if any(r.top_k or r.top_p < 1 or r.min_p for r in requests):
        probs *= probs >= _min_kept_prob(probs, requests)
    # Draw a block of the vocabulary, then a token in it. One cumulative sum over all tokens would
    # round their long tail away in fp32, and be slow in float64.
    size = probs.shape[-1]
    blocks = (F.pad(probs, (0, -size % _BLOCK)) if size % _BLOCK else probs).view(
        len(probs), -1, _BLOCK
    )
    block = _inverse_cdf(blocks.sum(-1), states)
    return (block * _BLOCK + _inverse_cdf(blocks[range(len(probs)), block], states)).clamp(
        max=size - 1
    )


def _inverse_cdf(weights: Tensor, states: Sequence[SamplingState]) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    draws = _column([state.random.random() for state in states], cumulative)
    found = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=weights.shape[-1] - 1)


def _min_kept_prob(probs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Per row, the lowest probability that survives top-k, then top-p, then min-p.

    Sorting the whole vocabulary would be slow, so it takes a top slice and widens that as needed.
    """
    size = probs.shape[-1]
    top_k = _column([min(request.top_k, size) or size for request in requests], probs)
    top_p = _column([request.top_p for request in requests], probs)
    width = max(256, *(request.top_k for request in requests))
    while True:
        sorted_probs = probs.topk(min(width, size)).values
        sorted_probs *= torch.arange(sorted_probs.shape[1], device=probs.device) < top_k
        sums = sorted_probs.cumsum(-1)
        target = top_p * torch.where(top_k < size, sums[:, -1:], 1.0)
        if width >= size or not ((sums[:, -1:] < target) & (top_p < 1)).any():
            break
        width *= 16
    is_kept = (sorted_probs > 0) & ((sums - sorted_probs < target) | (top_p == 1))
    threshold = sorted_probs.gather(1, (is_kept.sum(-1, keepdim=True) - 1).clamp(min=0))
    threshold *= (top_k < size) | (top_p < 1)
    return threshold.maximum(
        _column([request.min_p for request in requests], probs) * sorted_probs[:, :1]
    )
