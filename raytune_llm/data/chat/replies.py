"""Parsing a streamed completion into reasoning, content and tool calls."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from raytune_llm.data.chat.response_template import CALLS, ReplyFormat, is_reasoning
from raytune_llm.data.groups import Call, Tool

# Whenever it is fed, transformers' parser copies all the text so far, and searches all that it held
# back. After each marker, it searches the rest of the piece. Bounds on a piece's length keep the
# time linear: it has at least a character for each `_FED` so far, and for each `_HELD` held back.
_LONGEST_PIECE = 4096
_FED, _HELD = 2**14, 2**7


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)  # as OpenAI's API has them


@dataclass
class _Text:
    """Reasoning or content. White space at its end waits until more text shows it to be inside."""

    has_begun: bool = False
    space: list[str] = field(default_factory=list)
    ready: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        if words := text.rstrip():
            self.ready += [*self.space, words]
            self.space, self.has_begun = [], True
        self.space.append(text[len(words) :])

    def release_space(self, without_end: str = "") -> None:
        self.ready.append("".join(self.space).removesuffix(without_end))
        self.space = []

    def take(self) -> str:
        text, self.ready = "".join(self.ready), []
        return text


class ReplyReader:
    """An incremental parser. However the text is divided, the pieces add up to the same reply."""

    def __init__(
        self,
        format: ReplyFormat,
        tools: Sequence[Tool],
        prompt: str = "",
        start: str = "",
        most_calls: int | None = None,
        takes_any_name: bool = False,
        continues: bool = False,
    ) -> None:
        """`prompt` may leave reasoning open. `start` follows it, and counts as the model's text.

        A call of a tool that is not among `tools` stays text, unless it `takes_any_name`. A
        reply that `continues` a text of the prompt keeps its leading white space.
        """
        self._takes_any_name = takes_any_name
        self._format, self._most_calls = format, most_calls
        functions = (tool.get("function", tool) for tool in tools)
        self._schemas = {each.get("name"): each.get("parameters") for each in functions}
        template = format.response_template(with_calls=bool(tools))
        self._parser = ResponseParser(template, prefix=format.prefix(prompt))
        self._may_trim_end = CALLS in template["fields"] or bool(format.end_space)
        self._unfed, self._fed, self._held = start, 0, 0
        self._reasoning, self._content = _Text(), _Text()
        begun = self._reasoning if format.opened_by(prompt) else self._content
        begun.has_begun = continues
        self._is_prompts_thought = self._reasoning.has_begun
        self._calls_text: list[str] = []
        is_closed = prompt.endswith(tuple(format.thoughts.values()))
        self._has_thought = is_closed or bool(format.opened_by(prompt))

    def read(self, text: str, is_last: bool) -> Reply:
        """What the text adds to the reply. Calls come with the last text."""
        had_reasoning, had_content = self._reasoning.has_begun, self._content.has_begun
        self._feed(text, is_last)
        calls = self._finish() if is_last else []
        if is_last or (self._content.has_begun and not self._may_trim_end):
            self._content.release_space(self._format.end_space if is_last else "")
        reasoning, content = self._reasoning.take(), self._content.take()
        return Reply(
            reasoning if had_reasoning else reasoning.lstrip(),
            content if had_content else self._without_lead(content),
            calls,
        )

    def _feed(self, text: str, is_last: bool) -> None:
        self._unfed += text
        if len(self._unfed) < max(self._fed // _FED, self._held // _HELD) and not is_last:
            return
        text, self._unfed = self._unfed, ""
        for at in range(0, len(text), _LONGEST_PIECE):
            events = self._parser.feed(piece := text[at : at + _LONGEST_PIECE])
            self._fed += len(piece)
            self._held = 0 if events else self._held + len(piece)
            self._route(events)

    def _route(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            region, text = event["field"], event.get("text", "")
            if region == CALLS:
                self._calls_text.append(text)
            elif not is_reasoning(region):
                self._content.add(text)
            elif event["type"] == "region_open":
                self._has_thought |= not self._content.has_begun
                if not self._is_prompts_thought:
                    self._reasoning.add("\n")  # which separates it from an earlier thought
                self._is_prompts_thought = False
                if not self._content.has_begun:
                    self._content.space = []
            else:
                self._reasoning.add(text)

    def _without_lead(self, content: str) -> str:
        """Without the white space that a template puts before the content. An indent stays."""
        if not self._has_thought:
            return content.removeprefix(self._format.before_content)
        space = content[: len(content) - len(content.lstrip())]
        return content[1:] if space == " " else content[space.rfind("\n") + 1 :]

    def _finish(self) -> list[Call]:
        """If any call is malformed, the text of all of them stays content."""
        events = self._parser.finalize()[1]
        held = "".join(event.get("text", "") for event in events)
        is_first = not self._content.has_begun and all(e["field"] == "content" for e in events)
        if self._calls_text or not self._format.is_cut_marker(held, is_first):
            self._route(events)
        text = "".join(self._calls_text)
        if text and self._format.calls:
            with suppress(ValueError, RecursionError):
                found, texts = self._format.calls.read(text, self._schemas)
                if calls := [self._call(*each) for each in found]:
                    self._add_after_calls("\n".join(filter(None, map(str.strip, texts))))
                    return calls[: self._most_calls]
        self._content.add(text)
        return []

    def _add_after_calls(self, text: str) -> None:
        rest = ReplyReader(self._format, []).read(text, is_last=True)
        self._content.space = ["\n"] if self._content.has_begun and rest.content.strip() else []
        self._content.add(rest.content.strip())
        self._reasoning.add("\n" + rest.reasoning)

    def _call(self, name: Any, arguments: Any) -> Call:
        is_known = isinstance(name, str) and (self._takes_any_name or name in self._schemas)
        if not (is_known and isinstance(arguments, dict)):
            raise ValueError("not a call of one of the tools")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # raises for half of a surrogate pair, which no response could carry
        function = {"name": name, "arguments": text}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
