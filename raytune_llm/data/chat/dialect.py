"""How one template wants reasoning and tool calls to be written, and what it cannot write."""

import hashlib
import json
import re
from dataclasses import dataclass

from raytune_llm.data.groups import Call, Message

THINK, END_THINK = "<think>", "</think>"

_THOUGHT = re.compile(rf"\s*(?:{THINK})?\s*(.*?{END_THINK}\s*)(.*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    opener: str = ""  # a `<think>` that ends each prompt, and that finished turns lack
    thinks: bool = True  # an answer may start with reasoning
    has_reasoning_field: bool = False  # without it, reasoning goes into the text
    lists_tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    text_arguments: bool = False
    short_ids: bool = False  # each call needs an id of nine letters and digits
    repeats_roles: bool = False  # two turns in a row may have one role
    opens_with_answer: bool = False  # the assistant may speak before the user
    later_system: bool = False  # a system turn may come after the first turn

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted, unanswered = [], []
        for index, message in enumerate(messages):
            if "reasoning_content" in message:
                message = self._with_reasoning(message)
            if "tool_calls" in message:
                calls = enumerate(message["tool_calls"])
                unanswered = [self._call(call, f"{index}.{number}") for number, call in calls]
                message = message | {"tool_calls": unanswered.copy()}
            elif message["role"] == "tool" and unanswered:
                message = self._result(message, unanswered.pop(0))
            adapted.append(message)
        return adapted

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = message["reasoning_content"]
        if self.has_reasoning_field or self.opener:  # then it follows the opener, or is forgotten
            return message | {"thinking": reasoning}  # gpt-oss's name for it
        text = f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{message['content']}"
        return _without(message, "reasoning_content") | {"content": text}

    def _call(self, call: Call, place: str) -> Call:
        if self.text_arguments:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return call | {"id": _short(call.get("id", place))} if self.short_ids else call

    def _result(self, message: Message, call: Call) -> Message:
        """A result that names no call answers the first that is still open."""
        if "tool_call_id" not in message:
            link = {"tool_call_id": call["id"]} if "id" in call else {}
            return {"name": call["function"]["name"]} | link | message
        if self.short_ids:
            return message | {"tool_call_id": _short(message["tool_call_id"])}
        return message


def split_thought(answer: Message) -> tuple[str, Message]:
    """An answer's reasoning as it would follow `<think>`, and the answer without it."""
    if "reasoning_content" in answer:
        thought = f"{answer['reasoning_content'].strip()}\n{END_THINK}\n\n"
        return thought, _without(answer, "reasoning_content")
    if END_THINK in answer["content"] and (match := _THOUGHT.fullmatch(answer["content"])):
        return match[1], answer | {"content": match[2]}
    return "", answer


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _short(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]
