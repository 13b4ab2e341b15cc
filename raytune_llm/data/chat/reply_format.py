"""Finding a model's reply format, from turns that its chat template writes.

The tokenizer's own `response_template` may describe another chat template than the one in use, or
read only a part of what that writes. So its text fields and its tool calls are each used unless
those that we infer read more of the turns back.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser

from raytune_llm.data.chat import call_format
from raytune_llm.data.chat.call_format import CALL_ID, NAME, TAG, ParsedCall, loosely, shared_start
from raytune_llm.data.chat.probe import ANSWER, QUESTION, REASONED
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.response_template import CALLS, OwnTemplate, ReplyFormat
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import TurnEncoder
from raytune_llm.data.groups import Message, Tool
from raytune_llm.errors import BadRow, first_line

log = logging.getLogger(__name__)

_CONTENT = ANSWER["content"]

# gpt-oss also writes headers that its template does not: the recipient may follow the channel, and
# a message before a call is on the channel `commentary`.
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_COMMENTARY = "<|channel|>commentary<|message|>"
_HARMONY_CALL = (
    rf"(?:<\|channel\|>\w{{1,16}} )?to=functions\.(?P<name>{NAME}) ?(?:<\|channel\|>\w{{1,16}})? ?"
    r"(?:<\|constrain\|>)?(?:json)?<\|message\|>\s{0,32}"
)
_HARMONY_HEAD = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"

_ARGUMENTS: dict[str, Any] = {"a": "75001", "b": " x'\"\n}", "c": {"d": [1.5, True, None]}, "e": 3}
_TYPES = {"a": "string", "b": "string", "c": "object", "e": "integer", "gecko": "string"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": type, "description": "."} for key, type in _TYPES.items()},
}
_TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": _PARAMETERS}}
    for name in ("egret", "great-egret")
]


def find_reply_format(template: ChatTemplate) -> ReplyFormat:
    found = _with_text_markers(template)
    found = replace(found, role_header=_role_header(template, found))
    markers = [*found.thoughts, *found.thoughts.values(), *found.skipped * found.has_headers]
    markers.append(found.role_header)
    found = replace(found, text_tokens=_added_tokens(template, " ".join(markers)))
    found = _with_calls(template, found)
    return _with_own(template, found) if template.response_template else found


def _written(template: ChatTemplate, answer: Message | None, tools: Sequence[Tool] = ()) -> str:
    """The text after the question, up to the stop token. Without an answer, the prompt's."""
    try:
        messages = [QUESTION, answer] if answer else [QUESTION]
        text = template.render(messages, tools, add_generation_prompt=not answer)
    except BadRow:
        return ""
    return text.rpartition(QUESTION["content"])[2]


def _beyond(text: str, prompt: str) -> str:
    """A finished turn from where it leaves the prompt, which may have opened reasoning."""
    if text.startswith(prompt):
        return text.removeprefix(prompt)
    return text.removeprefix(shared_start(text, prompt)).lstrip()


def _before_stop(template: ChatTemplate, text: str, answer: Message) -> str:
    stop = template.call_stop_id if CALLS in answer else None
    stops = [id for id in (stop, *template.stop_ids[:1]) if id is not None]
    token = next((token for id in stops if (token := template.id_to_token(id)) in text), None)
    return text.rpartition(token)[0] if token else text


def _with_text_markers(template: ChatTemplate) -> ReplyFormat:
    thought = template.capabilities.thought
    before, _, after = _written(template, ANSWER).partition(_CONTENT)
    found = ReplyFormat(thought.start, thought.end)
    lead = _without_empty_thought(_beyond(before, _written(template, None)), found)
    # A marker is removed wherever it stands, so plain words must not count as one.
    lead, end = (
        text if text.isspace() or TAG.search(text) or template.special_token_in(text) else ""
        for text in (lead, _before_stop(template, after, ANSWER))
    )
    end_think = thought.closing.strip().removesuffix(lead.strip()).strip() or thought.end
    return ReplyFormat(thought.start, end_think, lead, end)


def _role_header(template: ChatTemplate, found: ReplyFormat) -> str:
    """The start of the assistant's turn, where a prompt that ends with a tool's result lacks it."""
    result = {"role": "tool", "content": "Remora", "tool_call_id": CALL_ID}
    history = [QUESTION, _calling([("egret", {})]), result]
    template = template.with_kwargs({"enable_thinking": False})
    with suppress(BadRow):
        prompt = template.render(history, _TOOLS, add_generation_prompt=True)
        before = template.render([*history, ANSWER], _TOOLS).rpartition(_CONTENT)[0]
        header = _without_empty_thought(before.removeprefix(prompt), found)
        if template.special_token_in(header) and _written(template, None).endswith(header):
            return header
    return ""


def _without_empty_thought(text: str, format: ReplyFormat) -> str:
    for start, end in format.thoughts.items():
        text = regex.sub(rf"\A\s*(?:{loosely(start)})?\s*{loosely(end)}\s*", "", text)
    return text


def _with_calls(template: ChatTemplate, found: ReplyFormat) -> ReplyFormat:
    prompt = _written(template, None, _TOOLS)

    def write_turn(calls: Sequence[ParsedCall], content: str = "") -> str:
        answer = _calling(calls, content)
        text = _beyond(_written(template, answer, _TOOLS), prompt)
        return _without_empty_thought(_before_stop(template, text, answer), found)

    def write(calls: Sequence[ParsedCall]) -> str:
        """Without any empty message before the calls, or what ends any message."""
        text = regex.sub(r"\A(?:\s*\L<markers>)+", "", write_turn(calls), markers=found.skipped)
        return text.removesuffix(found.after_content)

    some = [("egret", _ARGUMENTS), ("egret", {})]
    calls = call_format.find_call_format(write, found.end_think if found.has_headers else None)
    header, has_content, _ = write_turn(some[1:], _CONTENT).partition(_CONTENT)
    is_new = found.has_headers and has_content and header.strip() != found.think
    headers = (header,) if is_new and "egret" not in header else ()
    layout = calls.layout if calls else None
    if calls and layout and found.before_content == _HARMONY_FINAL:
        layout = replace(layout, other_heads=(_HARMONY_HEAD.format(layout.NAME),))
        head = call_format.at_message_start(found.end_think) + _HARMONY_CALL
        calls, headers = replace(calls, head=regex.compile(head)), (_HARMONY_COMMENTARY,)
    return replace(
        found,
        other_headers=headers,
        calls=calls,
        call_layout=layout,
        call_start=call_format.find_call_start(write_turn),
        call_tokens=_added_tokens(template, write_turn(some[:1]) + write_turn(some)),
    )


def _calling(calls: Sequence[ParsedCall], content: str = "") -> Message:
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"type": "function", "id": CALL_ID, "function": each} for each in functions]
    return {"role": "assistant", "content": content, CALLS: tool_calls}


def _added_tokens(template: ChatTemplate, text: str) -> dict[int, str]:
    added = template.tokenizer.get_added_tokens_decoder().items()
    return {id: each.content for id, each in added if each.content.strip() and each.content in text}


def is_for_another_template(template: ChatTemplate) -> bool:
    """Whether the tokenizer's response template expects a prompt to end in another way."""
    with suppress(TypeError, AttributeError, regex.error):
        own = OwnTemplate(template.response_template or {}, stop="")
        return own.after_anchor(_written(template, None)) is None
    return False


class _Example(NamedTuple):
    prompt: str
    completion: str
    answer: Message  # what it should be read as


def _with_own(template: ChatTemplate, inferred: ReplyFormat) -> ReplyFormat:
    stop = template.stop_ids[0] if template.call_stop_id is None else template.call_stop_id
    own = OwnTemplate(template.response_template or {}, template.id_to_token(stop))
    try:
        ResponseParser(own.spec, prefix="")
    except (ValueError, TypeError) as error:  # perhaps it is for a later version of transformers
        log.warning("The tokenizer's `response_template` is not used: %s", first_line(error))
        return inferred
    if is_for_another_template(template):
        return inferred

    def tokens(fields: Any) -> dict[int, str]:
        text = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        return _added_tokens(template, text)

    with_text = replace(
        inferred, own=own, text_tokens=inferred.text_tokens | tokens(own.text_fields)
    )
    candidates = [with_text, inferred]
    is_harmony = inferred.before_content == _HARMONY_FINAL  # no example shows its other headers
    if (calls := own.spec["fields"].get(CALLS)) and own.opening and not is_harmony:
        call_tokens = inferred.call_tokens | tokens(calls)
        candidates[:0] = [replace(each, calls=own, call_tokens=call_tokens) for each in candidates]
    examples = list(_examples(template.with_kwargs({"enable_thinking": True}), own))
    return max(candidates, key=lambda format: sum(map(partial(_reads_back, format), examples)))


def _examples(template: ChatTemplate, own: OwnTemplate) -> Iterator[_Example]:
    """Turns as they are trained. One call is also damaged, and should then stay content."""
    content = {"content": f"{_CONTENT}, f(x): <think> 1.\n\nIt is {{so}}."}
    simple = _calling([("egret", {"gecko": "Vole"})])
    closing = _written(template, simple, _TOOLS).rpartition("Vole")[2].replace(own.stop, "")
    answers = [
        ANSWER | content,
        REASONED | content,
        simple,
        _calling([("egret", _ARGUMENTS)]),
        _calling([("egret", {"a": closing})]),  # a text that looks like the end of its call
        _calling([("great-egret", {})], _CONTENT),
        _calling([("egret", {}), ("egret", {"e": 3})]),
    ]
    decode = partial(template.tokenizer.decode, skip_special_tokens=False)
    for answer in answers:
        with suppress(BadRow):
            turn = TurnEncoder(template, _TOOLS, {}).turn([QUESTION], answer)
            prompt, completion = decode(turn.prompt), decode(turn.answer[:-1])
            yield _Example(prompt, completion, answer)
            if answer is simple:
                yield _Example(prompt, regex.sub("(?s)gecko.", "gecko", completion), {})


def _reads_back(format: ReplyFormat, example: _Example) -> bool:
    """Also that text is streamed: a pattern that looks ahead may hold all of it until the end."""
    reader, answer = ReplyReader(format, _TOOLS, example.prompt), example.answer
    parts = [reader.read(character, is_last=False) for character in example.completion]
    parts.append(last := reader.read("", is_last=True))
    content = "".join(part.content for part in parts)
    if not answer:
        return not last.calls and "gecko" in content
    expected = [call["function"] for call in answer.get(CALLS, ())]
    functions = [call["function"] for call in last.calls]
    return (
        [each | {"arguments": json.loads(each["arguments"])} for each in functions] == expected
        and content == answer["content"]
        and "".join(part.reasoning for part in parts) == answer.get("reasoning_content", "")
        and (bool(expected) or _CONTENT not in last.content)
    )
