"""Finding out that a text has too many tokens, without tokenising all of it.

Tokenising takes some 250 bytes of memory for each byte of text. No number of characters is a safe
limit, since one token can stand for any number: a normaliser drops some, and an unknown token or a
marker swallows others. So pieces of the text are counted, until they are clearly too many.
"""

import re

from tokenizers import Tokenizer

from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.images import without_tags

_PIECE = 2**14  # characters
# A cut changes only the tokens beside it. Each piece is forgiven this many, and then half its rest.
_TOKENS_PER_CUT = 128
_BYTES_PER_TOKEN = 6  # a text with fewer than this for each allowed token is not worth counting
_SPACES = re.compile(r"\s{32,}")


def overlong_part(
    tokenizer: Tokenizer, text: str, limit: int | None, at_end: bool = True
) -> str | None:
    """An end or a start that has well over `limit` tokens. None if the whole may have fewer.

    The text may be plain or rendered.
    """
    if not limit or len(text) <= _PIECE or len(text.encode()) <= _BYTES_PER_TOKEN * limit:
        return None
    count, strips = 0, _strips_spaces(tokenizer, text)
    for start in range(0, len(text), _PIECE)[:: -1 if at_end else 1]:
        piece = without_tags(unescape(text[start : start + _PIECE]))
        piece = _SPACES.sub(" ", piece) if strips else piece
        # Only the call for batches lets other threads run meanwhile.
        (tokens,) = tokenizer.encode_batch_fast([piece], add_special_tokens=False)
        count += max(len(tokens) - _TOKENS_PER_CUT, 0)
        if count > 2 * limit:
            return text[start:] if at_end else text[: start + _PIECE]
    return None


def _strips_spaces(tokenizer: Tokenizer, text: str) -> bool:
    """Whether a marker beyond a cut may swallow a piece's white space."""
    added = tokenizer.get_added_tokens_decoder().values()
    return any((each.lstrip or each.rstrip) and each.content in text for each in added)
