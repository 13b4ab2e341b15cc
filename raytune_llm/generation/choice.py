"""Choosing the next token of each request in a batch, by that request's own settings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raytune_llm.generation.protocol import Request


class TokenChooser:
    """Each request has its own random stream, so its answer does not depend on its neighbours."""

    def __init__(self, requests: Sequence[Request], device: torch.device) -> None:
        def column(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, device=device)[:, None]

        self._streams = [np.random.default_rng(request.seed) for request in requests]
        self._temperature = column([request.temperature or 1.0 for request in requests])
        self._is_greedy = column([request.temperature == 0 for request in requests])
        self._top_k = column([request.top_k or 2**31 for request in requests])
        self._top_p = column([r.top_p if r.top_p < 1 else torch.inf for r in requests])
        self._truncates = any(request.top_k or request.top_p < 1 for request in requests)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[requests, vocabulary] to the tokens and their log-probs, both [requests]."""
        log_probs = (logits.float() / self._temperature).log_softmax(-1)
        probs = log_probs.exp()
        if self._truncates:
            probs = self._truncate(probs)

        # In float64, because a running sum in fp32 would swallow the vocabulary's long tail.
        cumulative = probs.cumsum(-1, dtype=torch.float64)
        draws = cumulative.new_tensor([[stream.random()] for stream in self._streams])
        sampled = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        sampled = sampled.clamp(max=logits.shape[-1] - 1)
        tokens = torch.where(self._is_greedy, logits.argmax(-1, keepdim=True), sampled)
        return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]

    def _truncate(self, probs: Tensor) -> Tensor:
        ranked, order = probs.sort(descending=True)
        ranked = ranked * (torch.arange(probs.shape[-1], device=probs.device) < self._top_k)
        before = ranked.cumsum(-1) - ranked
        ranked = ranked * (before < self._top_p * ranked.sum(-1, keepdim=True))
        return torch.zeros_like(probs).scatter(1, order, ranked)
