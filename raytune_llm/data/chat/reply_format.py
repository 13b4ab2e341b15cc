"""How a model marks its reasoning and its tool calls, inferred from its chat template."""

import json
import os.path
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raytune_llm.data.chat.capabilities import END_THINK, THINK
from raytune_llm.data.chat.probe import ANSWER, QUESTION, REASONED
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import TurnEncoder
from raytune_llm.data.groups import Message, Tool
from raytune_llm.errors import BadRow

_CALLS = [("civet", {"gecko": "Vole", "heron": "Wren"}), ("dugong", {"gecko": "Yak"})]
_EMPTY_THOUGHT = re.compile(rf"^\s*(?:{THINK})?\s*{END_THINK}\s*")


class Tags(NamedTuple):
    """The tags around an argument, where the arguments are not written as one JSON object."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class CallFormat:
    opening: str  # all that comes before the first call's name
    before_name: str  # the part of that which every call has
    after_name: str
    ending: str  # the last word after the last call
    tags: Tags | None

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[list[tuple[str, Any]], str] | None:
        """Each call's name and arguments, and any text after them. None if a call is malformed."""
        schemas = {tool["function"].get("name"): tool["function"] for tool in tools}
        start, calls, at = re.compile(loosely(self.before_name) + r"\s*([\w.-]+)"), [], 0
        try:
            while found := start.search(text, at):
                following = start.search(text, found.end())
                end = following.start() if following else len(text)
                arguments, at = self._arguments(text, found.end(), end, schemas[found[1]])
                calls.append((found[1], arguments))
        except (KeyError, ValueError, RecursionError):
            return None
        _, ended, rest = text[at:].partition(self.ending) if self.ending else ("", " ", text[at:])
        return (calls, rest.strip()) if calls and ended else None

    def _arguments(self, text: str, start: int, end: int, schema: Any) -> tuple[Any, int]:
        if self.tags is None:
            return json.JSONDecoder().raw_decode(text, text.index("{", start))
        before_key, before_value, after_value = self.tags
        pair = loosely(before_key) + r"([^\s<>]+?)" + re.escape(before_value)
        pair += "(.*?)" + re.escape(after_value)
        arguments = {}
        for found in re.compile(pair, re.DOTALL).finditer(text, start, end):
            arguments[found[1]], start = _typed(found[2], found[1], schema), found.end()
        return arguments, start


@dataclass(frozen=True)
class ReplyFormat:
    think: str = THINK
    end_think: str = END_THINK
    before_content: str = ""
    calls: CallFormat | None = None
    special_ids: frozenset[int] = frozenset()  # the tokens in all of those


def loosely(marker: str) -> str:
    """A regular expression for the marker, in which white space is optional."""
    return r"\s*".join(map(re.escape, marker.split()))


def find_reply_format(template: ChatTemplate) -> ReplyFormat:
    found, texts = ReplyFormat(), [THINK, END_THINK]
    with suppress(BadRow):
        plain, reasoned = _written(template, ANSWER), _written(template, REASONED)
        before = plain.partition(ANSWER["content"])[0].strip()
        if template.special_token_in(before):
            found = replace(found, before_content=before)
            think, has_thought, rest = reasoned.partition(REASONED["reasoning_content"])
            if has_thought and END_THINK not in rest:
                found = replace(found, think=think.strip(), end_think=rest.rpartition(before)[0])
            texts += [plain, reasoned]
        if template.capabilities.calls:
            calls = _CALLS[: 1 + template.capabilities.parallel_calls]
            one, several = (_written(template, _calling(some)) for some in (calls[:1], calls))
            found = replace(found, calls=_call_format(one, several, calls))
            texts.append(several)
    return replace(found, special_ids=frozenset(template.encode(" ".join(texts))))


def _written(template: ChatTemplate, answer: Message) -> str:
    ids = TurnEncoder(template, [], {}).turn([QUESTION], answer).answer[:-1]
    return _EMPTY_THOUGHT.sub("", template.tokenizer.decode(ids, skip_special_tokens=False))


def _calling(calls: Sequence[tuple[str, Any]]) -> Message:
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _call_format(one: str, several: str, calls: list[tuple[str, Any]]) -> CallFormat | None:
    """Infers the format from rendered calls. None unless it parses those calls back."""
    parts = re.split("civet|gecko|Vole|heron|Wren", one)
    if len(parts) != 6:
        return None
    opening, to_key, to_value, between, _, closing = parts
    tags = None
    if not re.search(r'\{\s*"$', to_key):
        # Where two unlike tags end or start alike, only the whole ones count.
        key = re.sub(r"^[^<]*>", "", _common_end(to_key, between))
        value = re.sub(r"\s*(<[^>]*)?$", "", _common_start(between, closing))
        tags = Tags(key, to_value, value)
    found = CallFormat(
        opening=opening,
        before_name=_common_end(opening, several.partition(calls[-1][0])[0]),
        after_name=to_key.rpartition(tags.before_key or " " if tags else "{")[0],
        ending=(re.findall(r"<[^<>]+>|\S", closing[0 if tags else 2 :]) or [""])[-1],
        tags=tags,
    )
    tools = [{"function": {"name": name}} for name, _ in calls]
    return found if opening.strip() and found.parse(several, tools) == (calls, "") else None


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _common_end(first: str, second: str) -> str:
    return _common_start(first[::-1], second[::-1])[::-1]


def _typed(text: str, key: str, schema: Any) -> Any:
    """Between tags, only the tool's schema tells 75001 from "75001"."""
    with suppress(KeyError, TypeError, AttributeError):
        if _takes_text(schema["parameters"]["properties"][key]):
            return text
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _takes_text(schema: Any) -> bool:
    return (
        "string" in schema.get("type", ())
        or any(isinstance(value, str) for value in schema.get("enum", ()))
        or any(map(_takes_text, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))
    )
