"""An answer as it grows: its text, and where it ends."""

from dataclasses import replace

from tokenizers import Tokenizer

from raytune_llm.generation.protocol import Request, Sample

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # tokens, which is enough for the longest character


class Detokenizer:
    """Text is given out only once it is certain: whole characters that start no stop string."""

    def __init__(self, request: Request, tokenizer: Tokenizer, special: frozenset[int]) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._silent = special - request.kept_special_ids
        self._room = request.max_new_tokens
        # A token's text can depend on the one before it, so those last read stay in the window.
        self._window = _context(request.prompt, tokenizer) if request.continues_text else []
        self._read = len(self._window)
        self._held = ""

    def take(self, new: Sample) -> Sample:
        """Gives the engine's tokens their text, and drops any that come after the end."""
        if not self._room and new.ids:  # only the prompt was of interest
            return replace(new, ids=[], log_probs=[], best=[], finish="length")
        for count, id in enumerate(new.ids, 1):
            self._room -= 1
            if id in self._request.stop_ids:
                new.finish = "stop"
            elif id not in self._silent:
                self._window.append(id)
            if self._room <= 0:
                new.finish = new.finish or "length"
            self._held += (text := self._decode(is_last=bool(new.finish)))
            new.text_lengths.append(len(text))
            self._give(new)
            if new.finish:
                del new.ids[count:], new.log_probs[count:], new.best[count:]
                break
        return new

    def _decode(self, is_last: bool) -> str:
        known, text = (
            self._tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (self._window[: self._read], self._window)
        )
        if len(text) <= len(known) or (text.endswith(_UNFINISHED) and not is_last):
            return ""
        del self._window[: self._read]
        self._read = len(self._window)
        return text[len(known) :]

    def _give(self, piece: Sample) -> None:
        held, stops = self._held, self._request.stop
        if found := [held.index(stop) for stop in stops if stop in held]:
            certain, piece.finish = min(found), "stop"
        elif piece.finish:
            certain = len(held)
        else:
            starts = (at for at in range(len(held)) for s in stops if s.startswith(held[at:]))
            certain = next(starts, len(held))
        piece.text += held[:certain]
        self._held = held[certain:]


def text_lengths_of(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """As `Sample.widths`, for any tokens."""
    return (
        Detokenizer(Request([], len(ids)), tokenizer, frozenset())
        .take(Sample(list(ids)))
        .text_lengths
    )


def _context(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """Its last whole character. Some decoders let a broken one spoil those that follow."""
    ends = (prompt[-count:] for count in range(1, _CONTEXT + 1))
    return next((ids for ids in ends if _UNFINISHED not in tokenizer.decode(ids, False)), [])
