"""Tool schemas and calls, brought to OpenAI's form with their contents untouched."""

from typing import Any

from raytune_llm.data.groups import Call, Tool
from raytune_llm.data.problems import BadRow
from raytune_llm.data.rows.values import is_blank, structure_of, text_of

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any, field: str) -> list[Tool]:
    """A bare schema is wrapped as a client would send it."""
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
