"""Formatting a completion as one of OpenAI's `choices`. A whole one is a stream of one delta."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.generation.detokenizer import text_lengths_of
from raytune_llm.generation.protocol import PromptLogProb, Request, Sample
from raytune_llm.openai_api.schema import ChatRequest, CompletionRequest

Json = dict[str, Any]

_MIN_LOG_PROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Choice(Protocol):
    def write(self, delta: Sample) -> Json | None:
        """None if a stream has nothing to send yet."""


class _Token(NamedTuple):
    id: int
    log_prob: float | None
    top: dict[int, float]
    text_length: int


def _tokens_of(delta: Sample) -> list[_Token]:
    top = delta.top_log_probs or [{}] * len(delta.ids)
    return list(map(_Token, delta.ids, delta.log_probs, top, delta.text_lengths))


@dataclass
class _VisibleTokens:
    """Holds a token's log-prob back until its text is emitted.

    A stop token and the tokens of a stop string are reported only if the text keeps them.
    """

    pending: list[_Token] = field(default_factory=list)
    characters: int = 0  # emitted as text, and not yet matched to a token

    def take(self, delta: Sample, request: Request) -> list[_Token]:
        self.pending += [
            t for t in _tokens_of(delta) if t.text_length or t.id not in request.stop_ids
        ]
        self.characters += len(delta.text)
        count = end = 0
        for number, token in enumerate(self.pending, 1):
            is_begun, end = delta.finish and end < self.characters, end + token.text_length
            if token.text_length and (is_begun or end <= self.characters):
                count = number
        if delta.finish and end <= self.characters:
            count = len(self.pending)
        visible, self.pending = self.pending[:count], self.pending[count:]
        self.characters -= sum(token.text_length for token in visible)
        return visible


@dataclass
class ChatChoice:
    body: ChatRequest
    request: Request
    template: ChatTemplate
    reader: ReplyReader
    _has_started: bool = False
    _visible: _VisibleTokens = field(default_factory=_VisibleTokens)

    def write(self, delta: Sample) -> Json | None:
        reply, body = self.reader.read(delta.text, bool(delta.finish)), self.body
        calls = reply.calls
        if body.stream:
            calls = [{"index": index} | call for index, call in enumerate(calls)]
        parts = {
            "content": reply.content,
            "reasoning_content": reply.reasoning,
            "tool_calls": calls,
        }
        message: Json = {name: part for name, part in parts.items() if part}
        if not self._has_started:
            message = {"role": "assistant", "content": None if calls else ""} | message
        self._has_started = True
        if not (message or delta.finish or body.logprobs or body.return_token_ids):
            return None
        return {
            "delta" if body.stream else "message": message,
            "logprobs": {"content": self._log_probs(delta)} if body.logprobs else None,
            "finish_reason": "tool_calls" if calls else delta.finish,
        } | ({"token_ids": delta.ids} if body.return_token_ids else {})

    def _log_probs(self, delta: Sample) -> list[Json]:
        def entry(id: int, log_prob: float) -> Json:
            raw = _bytes_of(self.template.tokenizer, self.template.eos_id, id)
            token = raw.decode(errors="backslashreplace")
            return {"token": token, "logprob": max(log_prob, _MIN_LOG_PROB), "bytes": list(raw)}

        return [
            entry(id, log_prob or 0.0) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for id, log_prob, top, _ in self._visible.take(delta, self.request)
        ]


@dataclass
class TextChoice:
    body: CompletionRequest
    request: Request
    template: ChatTemplate
    prompt_text: str
    _visible: _VisibleTokens = field(default_factory=_VisibleTokens)
    _offset: int | None = None  # of the next token, in the prompt's text plus the completion's

    def write(self, delta: Sample) -> Json | None:
        body, prompt, is_first = self.body, self.request.prompt, self._offset is None
        choice: Json = {"text": delta.text, "logprobs": None, "finish_reason": delta.finish}
        tokens = self._visible.take(delta, self.request)
        # Then there is a log-prob for each, as in vLLM. lm-eval finds the prompt's end by count.
        if body.return_token_ids or body.echo:
            tokens = _tokens_of(delta)
        if is_first:
            self._offset = 0 if body.echo else len(self.prompt_text)
            scored = list(zip(prompt[1:], delta.prompt_log_probs, strict=False))
            if body.echo:
                choice["text"] = self.prompt_text + delta.text
                tokens[:0] = self._echoed(delta) if body.logprobs is not None else []
            if body.prompt_logprobs is not None:
                tables = [self._prompt_log_probs(*each) for each in scored]
                choice["prompt_logprobs"] = [None, *tables]
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt
        if body.logprobs is not None:
            choice["logprobs"] = self._log_probs(tokens, body.logprobs)
        if body.return_token_ids:
            choice["token_ids"] = delta.ids
        return choice if any(choice.values()) else None

    def _echoed(self, delta: Sample) -> list[_Token]:
        prompt = self.request.prompt
        text_lengths = text_lengths_of(prompt, self.template.tokenizer)
        if not self.prompt_text.startswith(self._text(prompt[0]).strip()):
            text_lengths[0] = 0  # the tokenizer's own BOS
        log_probs = [None, *(each.log_prob for each in delta.prompt_log_probs)]
        top = [{}, *(each.top_log_probs for each in delta.prompt_log_probs)]
        return list(map(_Token, prompt, log_probs, top, text_lengths))

    def _log_probs(self, tokens: list[_Token], top_n: int) -> Json:
        texts = [self._text(token.id) for token in tokens]
        *offsets, self._offset = accumulate(
            (t.text_length for t in tokens), initial=self._offset or 0
        )
        tops = [
            None if t.log_prob is None else [*list(t.top.items())[:top_n], (t.id, t.log_prob)]
            for t in tokens
        ]
        return {
            "tokens": texts,
            "token_logprobs": [t.log_prob and max(t.log_prob, _MIN_LOG_PROB) for t in tokens],
            "top_logprobs": [top and self._by_text(top) for top in tops],
            "text_offset": offsets,
        }

    def _by_text(self, top: list[tuple[int, float]]) -> dict[str, float]:
        """Of tokens with the same text, the likeliest, so that the table's maximum is right."""
        table: dict[str, float] = {}
        for id, log_prob in top:
            table.setdefault(self._text(id), max(log_prob, _MIN_LOG_PROB))
        return table

    def _prompt_log_probs(self, id: int, scored: PromptLogProb) -> Json:
        """One position in vLLM's format: the top tokens, and the prompt's own."""
        top = list(scored.top_log_probs.items())[: self.body.prompt_logprobs]
        found = {other: (log_prob, rank) for rank, (other, log_prob) in enumerate(top, 1)}
        return {
            str(id): {
                "logprob": max(log_prob, _MIN_LOG_PROB),
                "rank": rank,
                "decoded_token": self._text(id),
            }
            for id, (log_prob, rank) in ({id: (scored.log_prob, scored.rank)} | found).items()
        }

    def _text(self, id: int) -> str:
        return _bytes_of(self.template.tokenizer, self.template.eos_id, id).decode(
            errors="backslashreplace"
        )


@lru_cache(2**18)
def _bytes_of(tokenizer: Tokenizer, before: int, id: int) -> bytes:
    """A token's bytes, which may be part of a character. `before` keeps its leading space."""
    first, text = (tokenizer.decode(ids, False) for ids in ([before], [before, id]))
    spelling = tokenizer.id_to_token(id) or ""
    if "\N{REPLACEMENT CHARACTER}" in text:
        if fallback := re.fullmatch(r"<0x(..)>", spelling):
            return bytes.fromhex(fallback[1])
        if _BYTE_OF.keys() >= set(spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
    return text.removeprefix(first).encode()
