"""Loading a model's tokenizer, always as one of the `tokenizers` library."""

from dataclasses import dataclass
from typing import Any

import transformers
from tokenizers import Tokenizer

from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.processor_files import stored_template
from raytune_llm.errors import UserError, first_line
from raytune_llm.hub.repo import Repo

OWN_TOKENS = "raytune_llm_add_tokens"  # a key of tokenizer_config.json


@dataclass(frozen=True)
class TokenizerSource:
    repo: Repo
    trust_remote_code: bool = False
    usual_template: str = ""  # the name of the one to use if it has none
    added: tuple[str, ...] = ()
    processor: ProcessorSource | None = None  # if the model takes images

    def load(self) -> Any:
        tokenizer = self._as_stored()
        tokenizer.chat_template = tokenizer.chat_template or stored_template(self.repo)
        # Whole and unchanged wherever they stand, and kept when an answer is decoded.
        for token in self.added:
            if token not in tokenizer.get_added_vocab():
                tokenizer.add_tokens([transformers.AddedToken(token, normalized=False)])
        if self.added:
            tokenizer.init_kwargs[OWN_TOKENS] = sorted({*self.added, *own_tokens(tokenizer)})
        return tokenizer

    def _as_stored(self) -> Any:
        location = self.repo.location()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                location, trust_remote_code=self.trust_remote_code, **self.repo.options
            )
        except Exception as error:  # a damaged file can raise nearly anything
            cause = cause_of(error)
            raise UserError(f"Cannot load the tokenizer of {self.repo}: {cause}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            return self._converted(tokenizer)
        # Without tokenizer files, transformers makes one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(
                f"{self.repo} has no tokenizer files. Save the model's tokenizer beside it."
            )
        return tokenizer

    def _converted(self, tokenizer: Any) -> Any:
        from raytune_llm.data.chat.tiktoken_wrappers import convert

        if (converted := convert(tokenizer)) is None:
            raise UserError(f"{self.repo} needs a tokenizer.json, or a tokenizer on tiktoken.")
        return converted


def own_tokens(tokenizer: Any) -> list[str]:
    """Those that `add_tokens` named, in this run or in one that saved the tokenizer."""
    return list(tokenizer.init_kwargs.get(OWN_TOKENS) or ())


def cause_of(error: Exception) -> str:
    """Why transformers could not load something, as advice for the user."""
    if "trust_remote_code" in str(error):
        return "It comes with Python code. If you trust its authors, set `trust_remote_code`."
    return first_line(error)


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Their ids, by their text."""
    added = tokenizer.get_added_tokens_decoder()
    return {token.content: id for id, token in added.items() if token.special}
