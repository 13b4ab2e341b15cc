"""Telling a completion's reasoning from what it finally says."""

import re

_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
DELIMITERS = {f"<{tag}>": f"</{tag}>" for tag in _TAGS} | {
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
}

_BLOCK = re.compile(
    "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in DELIMITERS.items()),
    re.DOTALL | re.IGNORECASE,
)
_END = re.compile("|".join(map(re.escape, DELIMITERS.values())), re.IGNORECASE)
_OPEN_AT_END = re.compile(rf"(?:{'|'.join(map(re.escape, DELIMITERS))})\s*\Z")


def without_reasoning(text: str) -> str:
    """Reasoning that is never closed takes the rest. If it is only closed, the prompt opened it."""
    return _END.split(_BLOCK.sub("\n", text))[-1].strip()


def opened_by(prompt: str) -> str:
    """The start of the reasoning, if the prompt ends with it."""
    found = _OPEN_AT_END.search(prompt)
    return found[0] if found else ""
