"""Constrained decoding: llguidance says which tokens a request's grammar allows next."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_llm.errors import UserError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_THREADS = 4
# For each byte of a mask, what to add to its 8 logits. On a CPU that is 4 times as fast as a fill.
_BIASES = torch.where((torch.arange(256)[:, None] >> torch.arange(8)) % 2 == 1, 0.0, -torch.inf)


class Matcher:
    """One completion's place in its grammar."""

    def __init__(self, compiled: "LLMatcher", unwanted: int | None) -> None:
        self._matcher, self._unwanted = compiled.deep_copy(), unwanted

    def allowed(self) -> np.ndarray:
        """A bit for each token id, the lowest bit first."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._unwanted is not None:
            bits[self._unwanted // 8] &= 0xFF ^ (1 << self._unwanted % 8)
        return bits

    def advance(self, id: int) -> UserError | None:
        """Returns an error if the grammar cannot go on, as when it has met a limit."""
        if self._matcher.consume_token(id):
            return None
        cause = self._matcher.get_error().partition("\n")[0]
        return UserError(f"The output cannot go on within its constraint: {cause:.200}")


class GrammarCompiler:
    """Compiles on threads of its own, where llguidance releases the GIL, and keeps the latest."""

    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int) -> None:
        """`vocab_size` is the model's, which may be padded beyond its tokenizer's."""
        self._load_tokenizer, self._vocab_size = load_tokenizer, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.compile = lru_cache(_CACHED_GRAMMARS)(self._submit)

    def start(self, compiled: "LLMatcher", stop_ids: Sequence[int]) -> Matcher:
        """llguidance offers the tokenizer's EOS at the end, which may not stop an adapter."""
        eos = self._vocabulary().eos_token
        return Matcher(compiled, None if eos in stop_ids else eos)

    def _submit(self, grammar: str) -> "Future[LLMatcher]":
        return self._threads.submit(self._compile, grammar)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0)
        matcher.compute_bitmask()  # the first is the slowest, and shows an empty grammar
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise UserError(f"The constraint cannot be enforced: {cause:.200}")
        return matcher

    def _vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._tokenizer is None:
                own = self._load_tokenizer()
                try:
                    self._tokenizer = from_tokenizer(own, max(self._vocab_size, len(own)))
                except ValueError as error:
                    raise UserError(f"This tokenizer allows no constraints: {error}") from None
            return self._tokenizer


def mask_logits(logits: Tensor, matchers: dict[int, Matcher]) -> None:
    """Rules out, in place, what each row's matcher does not allow. Bits are unpacked on device."""
    packed = torch.from_numpy(np.stack([each.allowed() for each in matchers.values()]))
    biases = F.embedding(packed.to(logits.device).int(), _BIASES.to(logits.device))
    biases = biases.flatten(1)[:, : logits.shape[1]]
    if len(matchers) == len(logits):
        logits += biases
    else:
        logits[list(matchers)] += biases
