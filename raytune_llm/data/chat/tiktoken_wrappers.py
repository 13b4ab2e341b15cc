"""Tokenizers that come as a model's own Python class around tiktoken, as Qwen's and Kimi's do.

transformers converts a bare tiktoken file by itself, but must guess the pattern that splits a
text and the ids of the special tokens. The class's own encoding knows both.
"""

from typing import Any

import tiktoken
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter


class _Converter(TikTokenConverter):
    def __init__(self, encoding: tiktoken.Encoding) -> None:
        super().__init__(pattern=encoding._pat_str, extra_special_tokens=encoding._special_tokens)
        self._encoding = encoding

    def load_tiktoken_bpe(self, file: None) -> dict[bytes, int]:
        return self._encoding._mergeable_ranks

    def extract_vocab_merges_from_model(self, file: None) -> tuple[dict[str, int], Any]:
        vocabulary, merges = super().extract_vocab_merges_from_model(file)
        return vocabulary | self._encoding._special_tokens, merges


def convert(tokenizer: Any) -> Any | None:
    """The same tokenizer without its Python code, or nothing if it is not built on tiktoken."""
    encodings = [held for held in vars(tokenizer).values() if isinstance(held, tiktoken.Encoding)]
    if not encodings:
        return None
    (encoding, *_), special = encodings, dict(tokenizer.special_tokens_map)
    if "<|endoftext|>" in encoding.special_tokens_set:  # Qwen's class names no EOS
        special.setdefault("eos_token", "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_Converter(encoding).converted(),
        chat_template=tokenizer.chat_template,
        **special,
    )
