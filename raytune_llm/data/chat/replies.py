"""Parsing a streamed completion into reasoning, content and tool calls."""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import regex

from raytune_llm.data.chat.reply_format import ReplyFormat, loosely
from raytune_llm.data.groups import Call, Tool


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)  # as OpenAI's API has them


class ReplyReader:
    """An incremental parser. However the text is divided, the pieces add up to the same reply."""

    def __init__(
        self,
        format: ReplyFormat,
        tools: Sequence[Tool],
        is_thinking: bool = False,
        start: str = "",
        most_calls: int | None = None,
    ) -> None:
        """`is_thinking` and `start` say what the prompt has already written of the answer."""
        self._format, self._tools, self._most_calls = format, tools, most_calls
        self._text = start
        self._is_last = False
        self._reply = Reply()
        # Each part reads what it can, and returns whether the next may start.
        self._parts: list[Callable[[], bool]] = [self._lead, self._content, self._calls]
        self._parts[:0] = self._thought() if is_thinking else [self._opening]

    def read(self, text: str, is_last: bool) -> Reply:
        self._text += text
        self._is_last, self._reply = is_last, Reply()
        while self._parts[0]():
            del self._parts[0]
        return self._reply

    def _thought(self) -> list[Callable[[], bool]]:
        return [self._space, self._reasoning, self._space]

    def _opening(self) -> bool:
        found = self._skip(self._format.think)
        if found:
            self._parts[1:1] = self._thought()
        return found is not None

    def _space(self) -> bool:
        self._text = self._text.lstrip()
        return bool(self._text)

    def _reasoning(self) -> bool:
        self._reply.reasoning, has_ended = self._until(self._format.end_think)
        return has_ended and bool(self._skip(self._format.end_think))

    def _lead(self) -> bool:
        marker = self._format.before_content
        return not marker or self._skip(marker) is not None

    def _content(self) -> bool:
        if not (self._tools and self._format.calls):
            self._reply.content, self._text = self._text, ""
            return False
        self._reply.content, has_ended = self._until(self._format.calls.opening)
        return has_ended

    def _calls(self) -> bool:
        """Calls are parsed at the end of the text, and stay content if they are malformed."""
        if self._is_last and self._format.calls:
            calls, rest = self._format.calls.parse(self._text, self._tools) or ([], self._text)
            self._reply.content += rest
            for name, arguments in calls[: self._most_calls]:
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                id = f"call_{uuid.uuid4().hex[:24]}"
                self._reply.calls.append({"id": id, "type": "function", "function": function})
        return False

    def _skip(self, marker: str) -> bool | None:
        """Consumes a leading marker. Returns whether there was one, or None if undecided."""
        found = regex.match(rf"\s*{loosely(marker)}", self._text, partial=not self._is_last)
        if found and not found.partial:
            self._text = self._text[found.end() :]
        return None if found and found.partial else bool(found)

    def _until(self, marker: str) -> tuple[str, bool]:
        """Consumes the text that is surely before the marker. Also returns whether that came."""
        pattern = rf"(?<!\s)\s*+{loosely(marker)}"
        found = regex.search(pattern, self._text, partial=not self._is_last)
        end = found.start() if found else len(self._text)
        before, self._text = self._text[:end], self._text[end:]
        return before, bool(found and not found.partial)
