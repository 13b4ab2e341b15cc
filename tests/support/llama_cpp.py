"""The llama.cpp that `make tools` installs, and tiny models with tokenizers that it can read."""

import sys
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from raytune_llm.models.gguf.comparison import _AWKWARD, _MARKED
from tests.support import tiny

PREFIX = Path(sys.prefix, "tools/llama.cpp")
needs_llama_cpp = pytest.mark.skipif(
    not (PREFIX / "bin/llama-server").exists(), reason="needs llama.cpp; run `make tools`"
)

# llama.cpp knows none of these by name, so it stops at one only if the file says so.
SPECIALS = ["<unk>", "<go>", "<done>", "<|open|>", "<|close|>"]
CHATML = tiny.CHATML.replace("<|start|>", "<|open|>").replace("<|end|>", "<|close|>")
ROWS = 512  # more than any of these tokenizers has

_BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), _BYTES])


def splitter(name):
    """With the patterns from transformers' own source, where it has them."""
    gpt2 = pre.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": gpt2,
        "smollm": pre.Sequence([pre.Digits(individual_digits=True), gpt2]),
        "llama-bpe": _split(TikTokenConverter().pattern),
        "dbrx": _split(TikTokenConverter().pattern),
        "qwen2": _split(QWEN2),
        "qwen35": _split(QWEN35),
        "tekken": _split(_TEKKEN),
    }[name]


def make_tokenizer(name="qwen2", template=CHATML, adds_bos=False):
    """Its merges are learnt on unsplit text, so any other way to split that gives other ids."""
    backend = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    trainer = {"vocab_size": 500, "show_progress": False, "special_tokens": SPECIALS}
    texts = [text[n : n + 5] for text in (_MARKED, _AWKWARD) for n in range(len(text))]
    if name == "gemma":
        backend.normalizer = normalizers.Replace(" ", "▁")
        trainer["special_tokens"] = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
        backend.train_from_iterator(texts, trainers.BpeTrainer(**trainer))
        backend = Tokenizer(backend.model)  # in which the bytes are ordinary tokens
        backend.model.byte_fallback, backend.normalizer = True, normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        backend.pre_tokenizer, backend.decoder = _BYTES, decoders.ByteLevel()
        trainer["initial_alphabet"] = pre.ByteLevel.alphabet()
        backend.train_from_iterator(texts, trainers.BpeTrainer(**trainer))
        backend.pre_tokenizer = splitter(name)
    backend.add_special_tokens(SPECIALS)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<go> $A", special_tokens=[("<go>", tiny.BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<go>", eos_token="<done>"
    )


def make_model(architecture="llama", **changes):
    """No norm is left at its start, where to mix two up would do no harm."""
    sizes = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 96}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 512}
    model = tiny.make_model(architecture, **sizes | changes)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * weight.data.clone().normal_()
    return model
