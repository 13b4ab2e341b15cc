"""A turn's typed content parts, tool calls and tool schemas, converted to OpenAI's form.

Parts are read as OpenAI, Anthropic and LLaMA-Factory write them. The contents of calls and schemas
are left untouched.
"""

from typing import Any, NamedTuple

from raytune_llm.data.groups import Call, Tool
from raytune_llm.data.images.image import IMAGE_MARK
from raytune_llm.data.rows.values import first_of, is_blank, structure_of, text_of
from raytune_llm.errors import BadRow

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_call", "function_call", "tool_use")
_RESULT_TYPE = "tool_result"
_MEDIA = ("image", "audio", "video", "file")
_MEDIA_KEYS = ("image", "image_url", "audio", "video")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


class Content(NamedTuple):
    text: Any
    reasoning: str
    calls: list[Call]
    images: list[dict[str, Any]]  # the parts, each of which has left a mark in the text


def read_content(content: Any, field: str) -> Content:
    """Parts of one type are joined with a newline, as vLLM joins them, but not at an image."""
    if not isinstance(content, list):
        return Content(content, "", [], [])
    texts: list[list[str]] = [[]]  # before the first image, and after each
    thoughts, calls, images = [], [], []
    for part in content:
        if not isinstance(part, dict | str):
            raise BadRow("wrong type", f"`{field}` is a list, and not of parts; write it as text")
        part = part if isinstance(part, dict) else {"text": part}
        held = [key for key in _MEDIA_KEYS if not is_blank(part.get(key))]
        kind = str(part.get("type", held[0] if held and is_blank(part.get("text")) else "text"))
        if media := next((word for word in _MEDIA if word in kind), None):
            if media != "image":
                raise media_refused(media, f"{field} ({kind:.40})")
            images.append(part)
            texts.append([])
            continue
        value = first_of(part, kind, "text", "value", "content")
        if kind in _TEXT_TYPES:
            if held:
                raise BadRow("wrong type", f"`{field}` has `{held[0]}` in a text part; divide it")
            texts[-1].append(text_of(value, field))
        elif kind in REASONING_KEYS:
            thoughts.append(text_of(value, field))
        elif kind in _CALL_TYPES:
            calls += read_calls(part if value is None else value, field)
        else:
            raise BadRow("wrong type", f"`{field}` has a part of the type {kind!r:.80}; use text")
    text = IMAGE_MARK.join("\n".join(filter(None, each)) for each in texts)
    return Content(text, "\n".join(filter(None, thoughts)), calls, images)


def are_parts(value: Any) -> bool:
    """Whether it is a list of typed parts. Other lists of objects are data, such as tool output."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == _RESULT_TYPE


def media_refused(media: str, field: str) -> BadRow:
    return BadRow(media, f"`{field}` is {media} input, and only text and images are supported")


def _is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and (
        kind in (*REASONING_KEYS, *_CALL_TYPES, _RESULT_TYPE)
        or not {"text", *_MEDIA}.isdisjoint(kind.split("_"))
    )


def read_tools(value: Any, field: str) -> list[Tool]:
    """Tool schemas. A bare one is wrapped as a client would send it."""
    tools = []
    for tool in _objects(value, field):
        is_bare = "function" not in tool and tool.get("type", "function") == "function"
        tools.append({"type": "function", "function": tool} if is_bare else tool)
    return tools


def read_calls(value: Any, field: str) -> list[Call]:
    calls = []
    for given in _objects(value, field):
        function = given.get("function", given)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("bad tool call", f"`{field}` needs a `name` and `arguments`")
        arguments = next((function[key] for key in _ARGUMENT_KEYS if key in function), None)
        other = function.keys() - {"name", "id", "type", *_ARGUMENT_KEYS}
        if arguments is None and other:
            raise BadRow("bad tool call", f"`{field}` has `{min(other):.40}`; call it `arguments`")
        arguments = {} if is_blank(arguments) else structure_of(arguments, f"{field}.arguments")
        if not isinstance(arguments, dict):
            raise BadRow("bad tool call", f"`{field}.arguments` must be a JSON object")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        if not is_blank(given.get("id")):
            call["id"] = text_of(given["id"], f"{field}.id")
        calls.append(call)
    return calls


def _objects(value: Any, field: str) -> list[dict[str, Any]]:
    """One object or a list of them, either of which may be JSON text."""
    if is_blank(value) or is_blank(value := structure_of(value, field)):
        return []
    items = [structure_of(item, field) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow("wrong type", f"`{field}` must be a list of JSON objects")
    return items
