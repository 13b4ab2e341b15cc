"""From a request's `response_format`, `structured_outputs` and tools to one grammar.

The grammar covers the whole completion, so every engine needs nothing but llguidance:

    reasoning?  (answer | tool calls)  stop token
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raytune_llm.data.chat.call_format import NAME, TAG, CallLayout
from raytune_llm.data.chat.response_template import ReplyFormat
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Tool
from raytune_llm.errors import UserError
from raytune_llm.openai_api.call_grammar import Schema, calls_rule
from raytune_llm.openai_api.lark import (
    MAX_SCHEMA_BYTES,
    Lark,
    Markers,
    check_schema,
    literal,
    regex,
    text_without,
)
from raytune_llm.openai_api.schema import NamedTool, Sampling

_GAP = r"/\n{1,2}/?"
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


def constrains_answer(body: Sampling) -> bool:
    has_format = body.response_format and body.response_format.type != "text"
    return bool(has_format or body.structured_outputs)


def is_strict(tool: Tool) -> bool:
    function = tool.get("function")
    return isinstance(function, dict) and function.get("strict") is True


def callable_names(choice: Any, tools: Sequence[Tool]) -> list[str]:
    names = [tool["function"]["name"] for tool in tools]
    if not isinstance(choice, NamedTool):
        return names
    if choice.function.name not in names:
        raise UserError("`tool_choice` names a function that is not among `tools`.")
    return [choice.function.name]


def text_grammar(body: Sampling, template: ChatTemplate, markers: Markers) -> str | None:
    """For a completion that is all answer. None if the request asks for no constraint."""
    if not constrains_answer(body):
        return None
    lark = Lark(markers)
    return lark.grammar(f"{_answer(lark, body)} {_stop(template)}")


def reply_grammar(
    body: Sampling,
    tools: Sequence[Tool],
    choice: Any,
    prompt: str,
    template: ChatTemplate,
    format: ReplyFormat,
    markers: Markers,
) -> str | None:
    """For the assistant's turn after `prompt`. None if nothing is to be constrained."""
    is_forced, has_strict = choice not in ("auto", "none"), any(map(is_strict, tools))
    layout = format.call_layout if tools else None
    if tools and not layout and (has_strict or constrains_answer(body)):
        raise UserError(
            "This template's tool calls cannot be constrained. Send `tools` without `strict`, "
            "`response_format` and `structured_outputs`."
        )
    if not (constrains_answer(body) or has_strict or (is_forced and layout)):
        return None
    if is_forced and not tools:
        raise UserError("That `tool_choice` needs `tools`, and a template with tool calls.")

    lark = Lark(markers)
    header = lark.marker(format.before_content) if format.has_headers else ""
    answers = [f"{header} {_answer(lark, body)}"] if constrains_answer(body) else []
    if layout:
        schemas = _schemas(tools, callable_names(choice, tools), is_forced)
        is_parallel = template.capabilities.parallel_calls and not isinstance(choice, NamedTool)
        is_parallel = is_parallel and getattr(body, "parallel_tool_calls", True)
        layout = replace(layout, head=layout.head if header else layout.head.lstrip())
        try:
            calls = calls_rule(lark, layout, schemas, is_parallel)
            if not (answers or is_forced):
                answers = _free_answers(lark, layout, header, schemas, is_parallel)
        except RecursionError:
            raise UserError("A tool's schema is nested too deeply.") from None
        if not header:
            calls = f"{_GAP} {calls}"
        elif format.after_content:  # an empty message may come first
            calls = f"({header} {lark.marker(format.end_think)})? {calls}"
        answers = [calls] if is_forced else [calls, *answers]
    start, end = _start(lark, prompt, template, format), lark.marker(format.after_content)
    return lark.grammar(f"{start} {lark.either(answers)} {lark.optional(end)} {_stop(template)}")


def _answer(lark: Lark, body: Sampling) -> str:
    format, given = body.response_format, body.structured_outputs
    if given and format and format.type != "text":
        raise UserError("Give `response_format` or `structured_outputs`, and not both.")
    schema: Any = _ANY_OBJECT
    if not given:
        schema = format.json_schema.schema_ if format and format.json_schema else schema
    elif given.regex is not None:
        if len(given.regex) > MAX_SCHEMA_BYTES:
            raise UserError(f"`regex` may have {MAX_SCHEMA_BYTES:,} characters at most.")
        return lark.terminal(regex(given.regex))
    elif given.choice:
        return lark.terminal(" | ".join(map(literal, given.choice)))
    elif given.json_ is not None:
        schema = given.json_
    where = "`structured_outputs`" if given else "`response_format`"
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise UserError(f"The schema of {where} is not JSON.") from None
    check_schema(schema, where)
    return lark.json(schema)


def _schemas(tools: Sequence[Tool], names: list[str], is_forced: bool) -> dict[str, Schema]:
    """A tool that is neither forced nor strict takes any arguments."""
    schemas: dict[str, Schema] = {}
    for tool in tools:
        if (name := tool["function"]["name"]) not in names:
            continue
        if not re.fullmatch(NAME, name):
            raise UserError(f"A call of `{name:.130}` could not be read. Give it a plainer name.")
        schema = tool["function"].get("parameters") or _NO_ARGUMENTS
        schemas[name] = schema if is_forced or is_strict(tool) else _ANY_OBJECT
        check_schema(schemas[name], f"`{name}`")
    return schemas


def _free_answers(
    lark: Lark, layout: CallLayout, header: str, schemas: dict[str, Schema], is_parallel: bool
) -> list[str]:
    """Text that starts no call, and such text before calls."""
    if header:
        return [f"{header} {lark.terminal(text_without(layout.head.replace(layout.NAME, '')))}"]
    tag = TAG.match(layout.head)
    if not (opening := (tag[0] if tag else layout.head).partition(layout.NAME)[0]):
        raise UserError("Nothing marks the start of this template's calls. Leave `strict` out.")
    rest = replace(layout, head=layout.head.removeprefix(opening))
    text = text_without(opening)
    calls = calls_rule(lark, rest, schemas, is_parallel)
    return [lark.terminal(text), f"{lark.until(text, opening)} {calls}"]


def _start(lark: Lark, prompt: str, template: ChatTemplate, format: ReplyFormat) -> str:
    """What comes before the answer: reasoning, if the model has any, or the template's spacing."""
    gap = "" if format.has_headers else _GAP
    if opened := format.opened_by(prompt):
        end = format.thoughts[opened.strip()]
        return f"{lark.until(text_without(end), end)} {gap}"
    if not format.has_headers and prompt.rstrip().endswith(tuple(format.thoughts.values())):
        return gap if prompt == prompt.rstrip() else ""
    starts = ["" if format.has_headers else lark.marker(format.before_content)]
    has_token = template.tokenizer.token_to_id(format.think.strip()) is not None
    knows_how = template.capabilities.thought.is_native or has_token
    if template.kwargs.get("enable_thinking", knows_how) or format.has_headers:
        before = template.capabilities.thought.opening.partition(format.think)[0]
        # The lexer must meet the space as it does before an answer: in a header, or by itself.
        space = lark.optional(lark.marker(before or format.before_content))
        opening = f"{space} {lark.marker(format.think)}"
        if format.has_headers:
            opening = lark.marker(before + format.think)
        thought = lark.until(text_without(format.end_think), format.end_think)
        starts.append(f"{opening} {thought} {gap}")
    header = "" if prompt.endswith(format.role_header) else format.role_header
    return f"{lark.optional(lark.marker(header))} {lark.either(starts)}"


def _stop(template: ChatTemplate) -> str:
    """Optional, since llguidance takes the tokenizer's own EOS only where a grammar may end."""
    return f"<[{','.join(map(str, template.stop_ids))}]>?"
