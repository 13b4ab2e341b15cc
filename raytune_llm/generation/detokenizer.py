"""Incremental detokenization of a completion, and its stop conditions."""

from dataclasses import replace

from tokenizers import Tokenizer

from raytune_llm.data.images.tokens import without_images
from raytune_llm.generation.protocol import Request, Sample

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # enough for the longest character


class Detokenizer:
    """Emits text only once it is final: whole characters that cannot begin a stop string."""

    def __init__(self, request: Request, tokenizer: Tokenizer, special: frozenset[int]) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._skipped = special - request.kept_special_ids
        self._tokens_left = request.max_new_tokens
        # A token's text can depend on the one before it, so the last decoded stay in the window.
        self._window = _context(request.prompt, tokenizer) if request.continues_text else []
        self._decoded = len(self._window)
        self._pending = ""

    def update(self, new: Sample) -> Sample:
        """Adds text and `finish` to the engine's new tokens, and drops any after the end."""
        if not self._tokens_left and new.ids:  # only the prompt was to be scored
            return replace(new, ids=[], log_probs=[], top_log_probs=[], finish="length")
        for count, id in enumerate(new.ids, 1):
            self._tokens_left -= 1
            if is_stop := id in self._request.stop_ids:
                new.finish = "stop"
            if id not in self._skipped and (self._request.keeps_stop or not is_stop):
                self._window.append(id)
            if self._tokens_left <= 0:
                new.finish = new.finish or "length"
            self._pending += (text := self._decode(is_last=bool(new.finish)))
            new.text_lengths.append(len(text))
            self._emit(new, len(text))
            if new.finish:
                del new.ids[count:], new.log_probs[count:], new.top_log_probs[count:]
                break
        return new

    def _decode(self, is_last: bool) -> str:
        known, text = (
            self._tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (self._window[: self._decoded], self._window)
        )
        if len(text) <= len(known) or (text.endswith(_INCOMPLETE) and not is_last):
            return ""
        del self._window[: self._decoded]
        self._decoded = len(self._window)
        return text[len(known) :]

    def _emit(self, delta: Sample, added: int) -> None:
        """Moves pending text into the delta, up to a stop string or the possible start of one."""
        pending, stops = self._pending, self._request.stop
        if (end := self._end_at_stop(added)) is not None:
            safe, delta.finish = end, "stop"
        elif delta.finish:
            safe = len(pending)
        else:
            starts = (at for at in range(len(pending)) for s in stops if s.startswith(pending[at:]))
            safe = next(starts, len(pending))
        delta.text += pending[:safe]
        self._pending = pending[safe:]

    def _end_at_stop(self, added: int) -> int | None:
        """Where the pending text ends, if its last `added` characters complete a stop string."""
        request, old = self._request, len(self._pending) - added
        if request.max_new_tokens - self._tokens_left <= request.min_tokens:
            return None
        found = [(self._pending.find(s, max(old - len(s) + 1, 0)), len(s)) for s in request.stop]
        ends = [at + length * request.keeps_stop for at, length in found if at >= 0]
        return min(ends, default=None)


def text_lengths_of(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Like `Sample.text_lengths`, for any tokens."""
    return (
        Detokenizer(Request([], len(ids)), tokenizer, frozenset())
        .update(Sample(list(ids)))
        .text_lengths
    )


def _context(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """The tokens of the prompt's last whole character. In some decoders a part spoils the rest."""
    prompt = without_images(prompt[-_CONTEXT_TOKENS:])
    ends = (prompt[-count:] for count in range(1, _CONTEXT_TOKENS + 1))
    return next((ids for ids in ends if _INCOMPLETE not in tokenizer.decode(ids, False)), [])
