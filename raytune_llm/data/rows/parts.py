"""A turn's content as a list of typed parts, as OpenAI, Anthropic and LLaMA-Factory write it."""

from typing import Any, NamedTuple

from raytune_llm.data.groups import Call
from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.tools import read_calls
from raytune_llm.data.rows.values import first_of, text_of

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_call", "function_call", "tool_use")
_RESULT_TYPE = "tool_result"
_MEDIA = ("image", "audio", "video", "file")


class Content(NamedTuple):
    text: Any
    reasoning: str
    calls: list[Call]


def read_content(content: Any, field: str) -> Content:
    """Parts of one type are joined with a newline, as vLLM joins them."""
    if not isinstance(content, list):
        return Content(content, "", [])
    texts, thoughts, calls = [], [], []
    for part in content:
        if not isinstance(part, dict | str):
            raise BadRow("wrong type", f"`{field}` is a list, and not of parts; write it as text")
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        if any(word in kind for word in _MEDIA):
            raise media_refused(f"{field} ({kind})")
        value = first_of(part, kind, "text", "value", "content")
        if kind in _TEXT_TYPES:
            texts.append(text_of(value, field))
        elif kind in REASONING_KEYS:
            thoughts.append(text_of(value, field))
        elif kind in _CALL_TYPES:
            calls += read_calls(part if value is None else value, field)
        else:
            raise BadRow("wrong type", f"`{field}` has a part of the type {kind!r:.80}; use text")
    return Content("\n".join(filter(None, texts)), "\n".join(filter(None, thoughts)), calls)


def are_parts(value: Any) -> bool:
    """Other lists of objects are data, such as a tool's output."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == _RESULT_TYPE


def media_refused(field: str) -> BadRow:
    return BadRow("image, audio or video", f"`{field}` is not text, and only text is supported")


def _is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and (
        kind in (*REASONING_KEYS, *_CALL_TYPES, _RESULT_TYPE)
        or not {"text", *_MEDIA}.isdisjoint(kind.split("_"))
    )
