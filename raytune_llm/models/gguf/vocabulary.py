"""A tokenizer, its chat template and its stop tokens as GGUF metadata."""

import json
import re
from typing import Any

from gguf import TokenType

from raytune_llm.data.chat.patches import literal
from raytune_llm.data.chat.probe import QUESTION
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError, some_of
from raytune_llm.models.gguf.architectures import Metadata

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD, _MARKS = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}{{1,3}}|{_MARKS}|{_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}|{_MARKS}|{_SPACES}"
_QWEN35 = (
    rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+|\p{{N}}|"
    rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
# llama.cpp's name for each way to split a text, by the splits and by BPE's `ignore_merges`.
# Its converter goes by a hash of some text's ids, which an added token can change.
_PRE_TOKENIZERS = {
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
}
_SPACES_AS_BLOCKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# llama.cpp has no list of stop tokens. It stops at the token in each of these roles.
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# What our patches and named templates use and llama.cpp's Jinja lacks, in words that it has.
_JINJA_REWRITES = {
    r"\+%\}": '%}{{ "" }}',
    r"\{%\+": '{{ "" }}{%',
    r"loop\.index0 // 2": "(loop.index0 / 2) | int",
    r'whole\.removesuffix\(("(?:[^"\\]|\\.)*")\)': (
        r"(whole[: 0 - (\1 | length)] if whole.endswith(\1) else whole)"
    ),
    r"\{% set message = dict\(message, content=parts\) if (.*?) else message %\}": (
        r"{% if \1 %}{% set message.content = parts %}{% endif %}"
    ),
    r"(?=\{%- macro default_tools_text\()": (
        "{%- macro json_lines(all) -%}{%- for each in all -%}"
        r'{{- ("" if loop.first else "\\n") ~ each | tojson -}}{%- endfor -%}{%- endmacro -%}'
    ),
    r'(?<=~ )tools \| map\("tojson"\) \| join\("\\n"\)(?= ~ \("\\n\\n" if default_tools)': (
        "json_lines(tools)"
    ),
    r"\[dict\(messages\[0\], content=(.*default_tools.*)\)\] \+": (
        r'[{"role": "system", "content": \1}] +'
    ),
    r"dict\(message\.items\(\) .*, content=default_tools\.text\)": (
        '{"role": message["role"], "content": default_tools.text}'
    ),
}


def describe_vocabulary(template: ChatTemplate, rows: int) -> Metadata:
    """One token for each of the embeddings' `rows`, which may be more than the tokenizer has."""
    tokenizer = template.tokenizer
    spec, added = json.loads(tokenizer.to_str()), tokenizer.get_added_tokens_decoder()
    if odd := [t.content for t in added.values() if t.lstrip or t.rstrip or t.single_word]:
        raise UserError(f"a GGUF cannot say how spaces beside {some_of(odd)} are read")
    tokens, kinds = [], []
    for id in range(rows):
        token = added[id].content if id in added else tokenizer.id_to_token(id)
        tokens.append(token or f"[PAD{id}]")
        if id in added:
            kinds.append(TokenType.CONTROL if added[id].special else TokenType.USER_DEFINED)
        elif spec["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", tokens[-1]):
            kinds.append(TokenType.BYTE)
        else:
            kinds.append(TokenType.NORMAL if token else TokenType.UNUSED)
    found = _algorithm(spec, tokens) | {"tokens": tokens, "token_type": list(map(int, kinds))}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()}


def _algorithm(spec: dict[str, Any], tokens: list[str]) -> Metadata:
    model, steps = spec["model"], _steps(spec["pre_tokenizer"], "pretokenizers")
    normalizers = _steps(spec["normalizer"], "normalizers")
    if model["type"] == "BPE" and model["merges"]:
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        splits = tuple(filter(None, map(_split_of, steps)))
        name = _PRE_TOKENIZERS.get((splits, model["ignore_merges"]))
        if is_byte_level and name and normalizers in ([], [{"type": "NFC"}]):
            return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}
        # As Gemma's. It splits at spaces only after it has replaced them all.
        is_unsplit = all(step.get("pattern") == {"String": " "} for step in steps)
        if model["byte_fallback"] and normalizers == [_SPACES_AS_BLOCKS] and is_unsplit:
            ranks = {"".join(pair): n for n, pair in reversed(list(enumerate(model["merges"])))}
            scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
            return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": False}
    raise UserError("the built-in writer does not know how its tokenizer splits a text")


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for each in part[key] for step in _steps(each, key)]
    return [part] if part else []


def _split_of(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": uses_regex}:
            return "gpt2" if uses_regex else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}:
            return regex
    return "unknown"


def adds_bos(template: ChatTemplate) -> bool:
    """If so, llama.cpp and Ollama put it before each prompt. Our templates then start with it."""
    return template.encode("a", is_plain=True)[:1] == [template.bos_id]


def describe_chat(template: ChatTemplate) -> Metadata:
    """What training decided. It also replaces what llama.cpp's converter has written of this."""
    stops = list(dict.fromkeys([template.eos_id, *template.stop_ids]))
    if len(stops) > len(_STOPPING_ROLES):
        raise UserError(
            f"The model has {len(stops)} stop tokens, and a GGUF holds {len(_STOPPING_ROLES)}. "
            "Remove some from `eos_token_id` in its generation_config.json."
        )
    found: Metadata = {f"{r}_token_id": id for r, id in zip(_STOPPING_ROLES, stops, strict=False)}
    found["eos_token_ids"] = stops  # Ollama's own engine reads this
    # Without one, llama.cpp would take some ordinary token for it.
    found["bos_token_id"] = template.eos_id if template.bos_id is None else template.bos_id
    found |= {"add_bos_token": adds_bos(template), "add_eos_token": False}
    found = {f"tokenizer.ggml.{key}": value for key, value in found.items()}
    return found | {"tokenizer.chat_template": _jinja(template)}


def _jinja(template: ChatTemplate) -> str:
    """The template for llama.cpp's own Jinja engine, which is given other variables than ours."""
    tokens = {"bos_token": ""} | template.special_tokens
    known = ("eos_token", "bos_token" * (template.bos_id is not None))
    fixed: dict[str, Any] = {
        name: token
        for name, token in tokens.items()
        if name not in known and name in template.jinja
    }
    thinking = template.with_kwargs({"enable_thinking": True})
    if thinking.prompt_ids([QUESTION]) != template.prompt_ids([QUESTION]):
        fixed["enable_thinking"] = False  # llama-server would turn it on
    preamble = "".join(f"{{% set {key} = {literal(value)} +%}}" for key, value in fixed.items())
    jinja = preamble + template.jinja
    for pattern, replacement in _JINJA_REWRITES.items():
        jinja = re.sub(pattern, replacement, jinja)
    return jinja
