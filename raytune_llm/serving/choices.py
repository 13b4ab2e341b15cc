"""Writing an answer as one of OpenAI's `choices`. A whole answer is a stream of one piece."""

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
from raytune_llm.serving.schema import ChatRequest, CompletionRequest

Json = dict[str, Any]

_NEVER = -9999.0  # OpenAI's log-prob for a token that cannot come; JSON has no infinity
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Choice(Protocol):
    def write(self, piece: Sample) -> Json | None:
        """None if a stream has nothing to say yet."""


class _Token(NamedTuple):
    id: int
    log_prob: float | None
    best: dict[int, float]
    width: int


def _tokens_of(piece: Sample) -> list[_Token]:
    best = piece.top_log_probs or [{}] * len(piece.ids)
    return list(map(_Token, piece.ids, piece.log_probs, best, piece.text_lengths))


@dataclass
class _Shown:
    """Tokens are shown with their text. A stop token and a stop string have none."""

    held: list[_Token] = field(default_factory=list)
    characters: int = 0  # that have been given out beyond the tokens

    def take(self, piece: Sample, request: Request) -> list[_Token]:
        self.held += [token for token in _tokens_of(piece) if token.id not in request.stop_ids]
        self.characters += len(piece.text)
        count = end = 0
        for number, token in enumerate(self.held, 1):
            is_begun, end = piece.finish and end < self.characters, end + token.width
            if token.width and (is_begun or end <= self.characters):
                count = number
        if piece.finish and end <= self.characters:
            count = len(self.held)
        shown, self.held = self.held[:count], self.held[count:]
        self.characters -= sum(token.width for token in shown)
        return shown


@dataclass
class ChatChoice:
    asked: ChatRequest
    request: Request
    template: ChatTemplate
    reader: ReplyReader
    _has_begun: bool = False
    _shown: _Shown = field(default_factory=_Shown)

    def write(self, piece: Sample) -> Json | None:
        reply, asked = self.reader.read(piece.text, bool(piece.finish)), self.asked
        calls = reply.calls
        if asked.stream:
            calls = [{"index": index} | call for index, call in enumerate(calls)]
        parts = {
            "content": reply.content,
            "reasoning_content": reply.reasoning,
            "tool_calls": calls,
        }
        message: Json = {name: part for name, part in parts.items() if part}
        if not self._has_begun:
            message = {"role": "assistant", "content": None if calls else ""} | message
        self._has_begun = True
        if not (message or piece.finish or asked.logprobs or asked.return_token_ids):
            return None
        return {
            "delta" if asked.stream else "message": message,
            "logprobs": {"content": self._log_probs(piece)} if asked.logprobs else None,
            "finish_reason": "tool_calls" if calls else piece.finish,
        } | ({"token_ids": piece.ids} if asked.return_token_ids else {})

    def _log_probs(self, piece: Sample) -> list[Json]:
        def entry(id: int, log_prob: float) -> Json:
            spelt = _bytes_of(self.template.tokenizer, self.template.eos_id, id)
            token = spelt.decode(errors="backslashreplace")
            return {"token": token, "logprob": max(log_prob, _NEVER), "bytes": list(spelt)}

        return [
            entry(id, log_prob or 0.0) | {"top_logprobs": [entry(*rival) for rival in best.items()]}
            for id, log_prob, best, _ in self._shown.take(piece, self.request)
        ]


@dataclass
class TextChoice:
    asked: CompletionRequest
    request: Request
    template: ChatTemplate
    prompt_text: str
    _shown: _Shown = field(default_factory=_Shown)
    _offset: int | None = None  # of the next token, in the prompt's text with the answer's

    def write(self, piece: Sample) -> Json | None:
        asked, prompt, is_first = self.asked, self.request.prompt, self._offset is None
        choice: Json = {"text": piece.text, "logprobs": None, "finish_reason": piece.finish}
        tokens = self._shown.take(piece, self.request)
        if asked.return_token_ids:  # then there is a log-prob for each, as in vLLM
            tokens = _tokens_of(piece)
        if is_first:
            self._offset = 0 if asked.echo else len(self.prompt_text)
            ranked = list(zip(prompt[1:], piece.prompt_log_probs, strict=False))
            if asked.echo:
                choice["text"] = self.prompt_text + piece.text
                tokens[:0] = self._echoed(piece) if asked.logprobs is not None else []
            if asked.prompt_logprobs is not None:
                choice["prompt_logprobs"] = [None, *(self._standing(*each) for each in ranked)]
            if asked.return_token_ids:
                choice["prompt_token_ids"] = prompt
        if asked.logprobs is not None:
            choice["logprobs"] = self._log_probs(tokens, asked.logprobs)
        if asked.return_token_ids:
            choice["token_ids"] = piece.ids
        return choice if any(choice.values()) else None

    def _echoed(self, piece: Sample) -> list[_Token]:
        prompt = self.request.prompt
        text_lengths = text_lengths_of(prompt, self.template.tokenizer)
        if not self.prompt_text.startswith(self._text(prompt[0]).strip()):
            text_lengths[0] = 0  # the tokenizer's own BOS
        log_probs = [None, *(each.log_prob for each in piece.prompt_log_probs)]
        best = [{}, *(each.top_log_probs for each in piece.prompt_log_probs)]
        return list(map(_Token, prompt, log_probs, best, text_lengths))

    def _log_probs(self, tokens: list[_Token], rivals: int) -> Json:
        texts = [self._text(token.id) for token in tokens]
        *offsets, self._offset = accumulate((t.width for t in tokens), initial=self._offset or 0)
        tops = [
            None if own is None else [*list(best.items())[:rivals], (id, own)]
            for id, own, best, _ in tokens
        ]
        return {
            "tokens": texts,
            "token_logprobs": [own and max(own, _NEVER) for _, own, _, _ in tokens],
            "top_logprobs": [t and {self._text(id): max(p, _NEVER) for id, p in t} for t in tops],
            "text_offset": offsets,
        }

    def _standing(self, id: int, ranked: PromptLogProb) -> Json:
        """As vLLM has it: the likeliest tokens, and the one that is there."""
        best = list(ranked.top_log_probs.items())[: self.asked.prompt_logprobs]
        found = {rival: (log_prob, rank) for rank, (rival, log_prob) in enumerate(best, 1)}
        return {
            str(id): {"logprob": max(own, _NEVER), "rank": rank, "decoded_token": self._text(id)}
            for id, (own, rank) in ({id: (ranked.log_prob, ranked.rank)} | found).items()
        }

    def _text(self, id: int) -> str:
        return _bytes_of(self.template.tokenizer, self.template.eos_id, id).decode(
            errors="backslashreplace"
        )


@lru_cache(2**18)
def _bytes_of(tokenizer: Tokenizer, before: int, id: int) -> bytes:
    """After another token, so with its leading space. It may be part of a character."""
    first, text = (tokenizer.decode(ids, False) for ids in ([before], [before, id]))
    spelling = tokenizer.id_to_token(id) or ""
    if "\N{REPLACEMENT CHARACTER}" in text:
        if fallback := re.fullmatch(r"<0x(..)>", spelling):
            return bytes.fromhex(fallback[1])
        if _BYTE_OF.keys() >= set(spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
    return text.removeprefix(first).encode()
