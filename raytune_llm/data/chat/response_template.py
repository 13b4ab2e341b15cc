"""How a model marks its reasoning, content and tool calls, as a response template.

That is what transformers' `ResponseParser` takes. Here it only divides a completion into regions of
text. The region of tool calls runs from the first call to the end and is read afterwards, so its
text is still there if a call is malformed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

from raytune_llm.data.chat.call_format import (
    SPACE,
    CallFormat,
    CallLayout,
    CallStart,
    ParsedCall,
    loosely,
)
from raytune_llm.data.chat.thoughts import END_THINK, THINK

Json = dict[str, Any]

CALLS = "tool_calls"

_PROMPT_END = 500  # characters, in which a prompt starts the assistant's turn


def is_reasoning(region: str) -> bool:
    return regex.search("reason|think|thought", region) is not None


@dataclass(frozen=True)
class OwnTemplate:
    """The `response_template` that a tokenizer comes with."""

    spec: Json
    stop: str  # the token after a call, which the sampler leaves out and a pattern may expect

    @property
    def opening(self) -> str:
        """A regular expression for the start of the first call."""
        return _pattern(self.spec["fields"][CALLS], "open")

    @cached_property
    def text_fields(self) -> Json:
        """Its other fields, each as plain text."""
        fields = {}
        for name, own in self.spec["fields"].items():
            patterns = {f"{end}_pattern": _pattern(own, end) for end in ("open", "close")}
            if name != CALLS:
                region = f"own {name}" if patterns["open_pattern"] else "content"
                fields[region] = _text_field(**{k: v for k, v in patterns.items() if v})
        return fields

    def after_anchor(self, prompt: str) -> str | None:
        """What the prompt has written of the turn. None if it starts none in this format."""
        prompt = prompt[-_PROMPT_END:]
        anchors = list(regex.finditer("(?s)" + _pattern(self.spec, "start_anchor"), prompt))
        return prompt[anchors[-1].end() :] if anchors else None

    def read(self, text: str, schemas: Mapping[str, Any]) -> tuple[list[ParsedCall], list[str]]:
        """The calls, and the texts around them. Raises ValueError if one is malformed."""
        tools: list[Any] = [{"name": name, "parameters": each} for name, each in schemas.items()]
        text += self.stop
        calls: list[Any] = []
        texts = [""]
        try:
            parser = ResponseParser(self.spec, prefix="", tools=tools)
            events = parser.feed(text) + parser.finalize()[1]
            for event in events:
                if event["field"] != CALLS:
                    texts[-1] += event.get("text", "")
                elif event["type"] == "region_close":
                    value = event["value"]
                    calls += map(_parsed_call, value if isinstance(value, list) else [value])
                    texts.append("")
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError("the call is not as the response template describes it") from error
        # The parser closes a region at the end of the text, also one that was cut short.
        close = _pattern(self.spec["fields"][CALLS], "close")
        if close and len(regex.findall(f"(?s){close}", text)) < len(texts) - 1:
            raise ValueError("the call is truncated")
        return calls, [*texts[:-1], texts[-1].removesuffix(self.stop)]


@dataclass(frozen=True)
class ReplyFormat:
    think: str = THINK
    end_think: str = END_THINK
    before_content: str = ""  # white space, or a header if a turn is made of several messages
    after_content: str = ""
    other_headers: tuple[str, ...] = ()  # such as that of the content before a call
    role_header: str = ""  # the model may have to start its own turn
    own: OwnTemplate | None = None
    calls: CallFormat | OwnTemplate | None = None
    call_start: CallStart | None = None
    call_layout: CallLayout | None = None
    # The added tokens in those markers, by id. A completion's text keeps them, even if special.
    text_tokens: dict[int, str] = field(default_factory=dict)
    call_tokens: dict[int, str] = field(default_factory=dict)

    @property
    def has_headers(self) -> bool:
        return bool(self.before_content.strip())

    @property
    def end_space(self) -> str:
        """The white space that the template writes just before the stop token."""
        return self.after_content[len(self.after_content.rstrip()) :]

    @property
    def thoughts(self) -> dict[str, str]:
        """The markers that open reasoning, each with the one that closes it."""
        return {THINK: END_THINK, self.think: self.end_think}

    @cached_property
    def skipped(self) -> list[str]:
        """The markers outside reasoning and calls. None is the start of another."""
        between = self.end_think * self.has_headers
        if self.after_content.strip():
            between = between.removeprefix(self.after_content)
        markers = (self.before_content, *self.other_headers, self.after_content, between)
        # A tokenizer may drop the space that a completion starts with.
        forms = (form for each in markers for form in (each.rstrip(), each.strip()))
        return list(dict.fromkeys(filter(None, [*forms, self.role_header])))

    def special_ids(self, with_calls: bool = True) -> frozenset[int]:
        return frozenset([*self.text_tokens, *(self.call_tokens if with_calls else ())])

    def response_template(self, with_calls: bool) -> Json:
        fields = {"content": _text_field(close=self.skipped) if self.skipped else _text_field()}
        for number, (start, end) in enumerate(self.thoughts.items()):
            # Later in a turn, a tag is text that mentions it. A header is one wherever it is.
            is_header = self.has_headers and start == self.think
            place = "" if is_header else rf"\A(?:{regex.escape(self.role_header)})?{SPACE}"
            fields[f"reasoning {number}"] = _text_field(
                open_pattern=place + loosely(start), close_pattern=loosely(end)
            )
        if self.own:
            fields |= self.own.text_fields
        if with_calls and self.calls:
            fields[CALLS] = _text_field(open_pattern=f"(?={self.calls.opening})")
        return {"start_anchor_pattern": r"\A", "fields": fields}

    def opened_by(self, prompt: str) -> str:
        """The marker that ends the prompt, if that opens reasoning. Otherwise ""."""
        end = prompt.rstrip()
        start = next(filter(end.endswith, self.thoughts), None)
        return start + prompt[len(end) :] if start else ""

    def prefix(self, prompt: str) -> str:
        """The end of the prompt that the parser needs, to know where the completion starts."""
        return self.opened_by(prompt) or (self.own and self.own.after_anchor(prompt)) or ""

    def forced_call(self, prompt: str, name: str | None) -> str:
        """What to add to a prompt so that the model calls a tool: the one named, or any."""
        assert self.call_start
        end = self.thoughts.get(self.opened_by(prompt).strip(), "")
        return end + "\n\n" * (end == END_THINK) + self.call_start.text(name)

    def is_cut_marker(self, text: str, is_first: bool) -> bool:
        """Whether the end of a truncated completion is surely the first part of a marker."""
        markers = (*self.thoughts, *self.thoughts.values(), *self.skipped)
        has_token = any(token in text for token in self.text_tokens.values())
        is_sure = has_token or (is_first and self.has_headers)
        return is_sure and any(marker.startswith(text.strip()) for marker in markers)


def _text_field(**markers: Any) -> Json:
    return markers | {"transform": "{content}"}  # without one, a pattern may not name groups


def _pattern(spec: Json, key: str) -> str:
    """A response template gives each marker as a text, several texts or a regular expression."""
    if key in spec:
        texts = [spec[key]] if isinstance(spec[key], str) else spec[key]
        return "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
    # Without a bound, a long run of spaces is scanned again from each of them.
    return spec.get(f"{key}_pattern", "").replace(r"\s*", r"\s{0,32}")


def _parsed_call(call: Any) -> ParsedCall:
    function = call.get("function", call)
    return function["name"], function["arguments"]
