"""Tokens that a request forbids: its stop tokens before `min_tokens`, and those of `bad_words`."""

from collections.abc import Callable, Iterable

from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request

_MAX_TOKENS = 1024  # of all bad words together, which is what vLLM's sampler has room for


def bad_word_ids(
    words: Iterable[str], encode: Callable[[str], list[int]]
) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens, as they are at the start of a text and after a space."""
    texts = (space + word.lstrip() for word in words for space in ("", " "))
    sequences = tuple(filter(None, dict.fromkeys(tuple(encode(text)) for text in texts)))
    if sum(map(len, sequences)) > _MAX_TOKENS:
        raise UserError(f"`bad_words` may have {_MAX_TOKENS // 2} tokens in all.")
    return sequences


def bannable_ids(request: Request) -> list[int]:
    """Every id that the request's bans name."""
    stop_ids = request.stop_ids if request.min_tokens else ()
    return [*stop_ids, *(id for word in request.bad_words for id in word)]


def banned_ids(request: Request, tokens: list[int]) -> list[int]:
    """What may not follow `tokens`, which are the prompt and then the completion so far."""
    count = len(tokens) - len(request.prompt)
    banned = list(request.stop_ids) if count < request.min_tokens else []
    for *start, last in request.bad_words:
        if len(start) <= count and tokens[len(tokens) - len(start) :] == start:
            banned.append(last)
    return banned
