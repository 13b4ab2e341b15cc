"""Lists of turns, in any tool's spelling, as OpenAI-style messages."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from raytune_llm.data.groups import Message
from raytune_llm.data.problems import MAX_TURNS, BadRow
from raytune_llm.data.rows.columns import SPEAKER_TAGS, plain_name
from raytune_llm.data.rows.tools import read_calls
from raytune_llm.data.rows.values import is_blank, text_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
}
_MAY_FOLLOW = {
    "the start": ("system", "user"),
    "system": ("user",),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant", "user"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("image", "audio", "video", "file")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class TurnReader:
    tags: dict[str, str]

    @cached_property
    def _roles(self) -> dict[str, str]:
        tagged = {self.tags[tag]: role for tag, role in SPEAKER_TAGS.items() if tag in self.tags}
        return _ROLES | {plain_name(speaker): role for speaker, role in tagged.items()}

    def read(self, value: Any, column: str, role: str) -> list[Message]:
        """A list of turns, one turn, or the text of one turn in the given role."""
        if not isinstance(value, list | dict):
            return [said(role, value, column)]
        messages: list[Message] = []
        for index, turn in enumerate(value if isinstance(value, list) else [value]):
            field = f"{column}[{index}]"
            if not isinstance(turn, dict):
                raise BadRow("wrong type", f"`{field}` must be an object with a role and a text")
            if media := [key for key in _MEDIA_KEYS if not is_blank(turn.get(key))]:
                raise media_refused(f"{field}.{media[0]}")
            if "human" in turn:  # ms-swift's pair of turns
                if not is_blank(turn.get("system")):
                    messages.append(said("system", turn["system"], field))
                messages += exchange(turn.get("human"), turn.get("assistant"), field)
            else:
                self._add(messages, turn, field)
        return messages

    def _add(self, messages: list[Message], turn: dict[str, Any], field: str) -> None:
        speaker = _first(turn, self.tags.get("role_tag"), "role", "from")
        content = _first(turn, self.tags.get("content_tag"), "content", "value")
        if speaker is None and content is None:
            raise BadRow("wrong type", f"`{field}` must be text, or have `role` and `content`")
        role = self._roles.get(plain_name(speaker)) if isinstance(speaker, str) else None
        if role is None:
            raise BadRow(
                "unknown role",
                f"`{field}` has the role {speaker!r:.80}; use system, user, assistant or tool",
            )
        if role == "call":
            answer = _answer(turn | {"tool_calls": content}, "", field)
            if messages and messages[-1]["role"] == "assistant":  # one turn, written as several
                earlier = messages.pop()
                if earlier.get("loss") != answer.get("loss"):
                    raise BadRow(
                        "partly trained turn",
                        f"`{field}` continues the turn before it; give both the same `loss`",
                    )
                calls = earlier.get("tool_calls", []) + answer.get("tool_calls", [])
                answer = answer | earlier | ({"tool_calls": calls} if calls else {})
            messages.append(answer)
        elif role == "assistant":
            messages.append(_answer(turn, content, field))
        elif role == "tool":
            messages.append(_result(turn, content, field))
        else:
            messages.append(said(role, _parts(content, field)[0], field))


def said(role: str, value: Any, field: str) -> Message:
    text = text_of(value, field)
    if role == "user" and not text.strip():
        raise BadRow("empty prompt", f"`{field}` is empty; write the user's turn")
    return {"role": role, "content": text}


def exchange(question: Any, answer: Any, field: str) -> list[Message]:
    return [said("user", question, field), said("assistant", answer, field)]


def check_order(prompt: list[Message]) -> None:
    """The turns must be ones that an assistant could be asked to answer."""
    if len(prompt) >= MAX_TURNS:
        raise BadRow("too many turns", f"it has more than {MAX_TURNS:,} turns; divide it")
    roles = ["the start", *(message["role"] for message in prompt), "assistant"]
    for number, (earlier, role) in enumerate(pairwise(roles), 1):
        if role not in _MAY_FOLLOW[earlier]:
            raise BadRow(
                "wrong turn order",
                f"turn {number} is {role}, after {earlier}; an optional system turn comes first, "
                "then user (or tool) and assistant alternate",
            )


def _first(turn: dict[str, Any], *keys: str | None) -> Any:
    return next((turn[key] for key in keys if key and turn.get(key) is not None), None)


def _answer(turn: dict[str, Any], content: Any, field: str) -> Message:
    calls = read_calls(_first(turn, "tool_calls", "function_call"), f"{field}.tool_calls")
    text, reasoning = _parts("" if calls and content is None else content, field)
    message = said("assistant", text, field)
    if not is_blank(reasoning := reasoning or _first(turn, *_REASONING_KEYS)):
        message["reasoning_content"] = text_of(reasoning, f"{field}.reasoning_content")
    if calls:
        message["tool_calls"] = calls
    for key in ("loss", "weight"):  # ms-swift's spelling, and OpenAI's
        if turn.get(key) not in (None, 0, 1):
            raise BadRow("wrong type", f"`{field}.{key}` must be true or false, or 1 or 0")
        if turn.get(key) == 0:
            message["loss"] = False
    return message


def _result(turn: dict[str, Any], content: Any, field: str) -> Message:
    if isinstance(content, list) and content and all(map(_is_part, content)):
        content = _parts(content, field)[0]
    elif isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False)
    links = {key: text_of(turn[key], field) for key in ("name", "tool_call_id") if turn.get(key)}
    return said("tool", content, field) | links


def _is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and not {"text", *_MEDIA}.isdisjoint(kind.split("_"))


def _parts(content: Any, field: str) -> tuple[Any, str]:
    """The text and the reasoning of a turn whose content may be a list of typed parts."""
    if not isinstance(content, list):
        return content, ""
    text = reasoning = ""
    for part in content:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        if any(word in kind for word in _MEDIA):
            raise media_refused(f"{field} ({kind})")
        if kind in ("text", "input_text", "output_text"):
            text += text_of(_first(part, "text", "value"), field)
        elif kind in _REASONING_KEYS:
            reasoning += text_of(_first(part, kind, "text", "value"), field)
        else:
            raise BadRow("wrong type", f"`{field}` has a part of the type {kind!r:.80}; use text")
    return text, reasoning


def media_refused(field: str) -> BadRow:
    return BadRow("image, audio or video", f"`{field}` is not text, and only text is supported")
