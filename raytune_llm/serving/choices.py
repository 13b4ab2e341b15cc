"""Writing an answer as one of OpenAI's `choices`. A whole answer is a stream of one piece."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from transformers.convert_slow_tokenizer import bytes_to_unicode

from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.generation.protocol import Ranked, Sample
from raytune_llm.serving.schema import ChatRequest, CompletionRequest

Json = dict[str, Any]

_NEVER = -9999.0  # OpenAI's log-prob for a token that cannot come; JSON has no infinity
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Choice(Protocol):
    def write(self, piece: Sample) -> Json | None:
        """None if a stream has nothing to say yet."""


@dataclass
class ChatChoice:
    asked: ChatRequest
    template: ChatTemplate
    reader: ReplyReader
    _has_begun: bool = False

    def write(self, piece: Sample) -> Json | None:
        reply, asked = self.reader.read(piece.text, bool(piece.finish)), self.asked
        calls = reply.calls if asked.parallel_tool_calls else reply.calls[:1]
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
            spelt = token_bytes(self.template, id)
            token = spelt.decode(errors="backslashreplace")
            return {"token": token, "logprob": max(log_prob, _NEVER), "bytes": list(spelt)}

        return [
            entry(id, log_prob) | {"top_logprobs": [entry(*rival) for rival in best.items()]}
            for id, log_prob, best in _written(piece, self.template)
        ]


@dataclass
class TextChoice:
    asked: CompletionRequest
    template: ChatTemplate
    prompt: list[int]
    prompt_text: str
    _offset: int | None = None  # of the next token, in the prompt's text with the answer's

    def write(self, piece: Sample) -> Json | None:
        asked, is_first = self.asked, self._offset is None
        choice: Json = {"text": piece.text, "logprobs": None, "finish_reason": piece.finish}
        tokens: list[Any] = _written(piece, self.template)
        if is_first:
            self._offset = 0 if asked.echo else len(self.prompt_text)
            ranked = list(zip(self.prompt[1:], piece.prompt_ranks, strict=False))
            if asked.echo:
                choice["text"] = self.prompt_text + piece.text
                tokens[:0] = [(self.prompt[0], None, {})]
                tokens[1:1] = [(id, each.log_prob, each.best) for id, each in ranked]
            if asked.prompt_logprobs is not None:
                choice["prompt_logprobs"] = [None, *(self._standing(*each) for each in ranked)]
            if asked.return_token_ids:
                choice["prompt_token_ids"] = self.prompt
        if asked.logprobs is not None:
            choice["logprobs"] = self._log_probs(tokens, asked.logprobs)
        if asked.return_token_ids:
            choice["token_ids"] = piece.ids
        return choice if any(choice.values()) else None

    def _log_probs(self, tokens: list[Any], rivals: int) -> Json:
        texts = [self._text(id) for id, _, _ in tokens]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset or 0)
        tops = [
            None if own is None else [*list(best.items())[:rivals], (id, own)]
            for id, own, best in tokens
        ]
        return {
            "tokens": texts,
            "token_logprobs": [own and max(own, _NEVER) for _, own, _ in tokens],
            "top_logprobs": [t and {self._text(id): max(p, _NEVER) for id, p in t} for t in tops],
            "text_offset": offsets,
        }

    def _standing(self, id: int, ranked: Ranked) -> Json:
        """As vLLM has it: the likeliest tokens, and the one that is there."""
        best = list(ranked.best.items())[: self.asked.prompt_logprobs]
        found = {rival: (log_prob, rank) for rank, (rival, log_prob) in enumerate(best, 1)}
        return {
            str(id): {"logprob": max(own, _NEVER), "rank": rank, "decoded_token": self._text(id)}
            for id, (own, rank) in ({id: (ranked.log_prob, ranked.rank)} | found).items()
        }

    def _text(self, id: int) -> str:
        return token_bytes(self.template, id).decode(errors="backslashreplace")


def token_bytes(template: ChatTemplate, id: int) -> bytes:
    """As it stands inside a text. It may be part of a character."""
    after = [template.eos_id]  # alone, a token would lose its leading space
    before, text = (template.tokenizer.decode(ids, False) for ids in (after, [*after, id]))
    spelling = template.spelling(id)
    if "\N{REPLACEMENT CHARACTER}" in text:
        if fallback := re.fullmatch(r"<0x(..)>", spelling):
            return bytes.fromhex(fallback[1])
        if _BYTE_OF.keys() >= set(spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
    return text.removeprefix(before).encode()


def _written(piece: Sample, template: ChatTemplate) -> list[tuple[int, float, dict[int, float]]]:
    """The piece's tokens with their log-probs, but for a stop token."""
    tokens = zip(piece.ids, piece.log_probs, piece.best or [{}] * len(piece.ids), strict=True)
    return [token for token in tokens if token[0] not in template.stop_ids]
