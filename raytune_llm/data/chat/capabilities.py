"""What a chat template can render, and adapting a conversation to that."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from raytune_llm.data.chat.thoughts import ThoughtFormat
from raytune_llm.data.groups import Call, Message, Notes
from raytune_llm.data.rows.shapes import Conversation
from raytune_llm.data.rows.turns import joined_turns
from raytune_llm.errors import BadRow

if TYPE_CHECKING:
    from raytune_llm.data.chat.template import ChatTemplate

DEFAULT_TOOLS = "tools in the default format"
STRAY_RESULT = "tool result given as the user's"


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """How one template wants reasoning, tool calls and turn order. `probe` finds these."""

    thought: ThoughtFormat = field(default_factory=ThoughtFormat)
    # These are what the template lacks, and `default_tools.jinja` writes for it.
    default_list: bool = False  # the schemas of the tools
    default_calls: bool = False  # calls and their results
    parallel_calls: bool = False
    text_arguments: bool = False
    one_text_before_call: bool = False  # a turn with calls may have reasoning or content, not both
    short_ids: bool = False  # each call needs an id of nine letters and digits
    repeats_roles: bool = False  # two turns in a row may have one role
    assistant_first: bool = False  # the assistant may speak before the user
    later_system: bool = False  # a system turn may come after the first turn
    skips_stray_results: bool = False  # it leaves out a tool's result that follows no `tool_calls`

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages with their reasoning and tool calls in the form that the template reads."""
        adapted, unanswered = [], []
        for index, message in enumerate(messages):
            is_last = index == len(messages) - 1
            if not is_last and self.thought.has_foreign_tags(message):
                reasoning, plain = self.thought.split(message)
                message = plain | {"reasoning_content": reasoning} if reasoning else plain
            if "reasoning_content" in message:
                message = self._with_reasoning(message, is_last)
            if "tool_calls" in message:
                calls = enumerate(message["tool_calls"])
                unanswered = [self._call(call, f"{index}.{number}") for number, call in calls]
                message = message | {"tool_calls": unanswered.copy()}
            elif message["role"] == "tool" and unanswered:
                message = self._result(message, unanswered.pop(0))
            adapted.append(message)
        return adapted

    def _with_reasoning(self, message: Message, is_last: bool) -> Message:
        """Whether an earlier turn keeps its reasoning is for the template to say."""
        if is_last and not self.thought.is_native:
            return self.thought.inline(*self.thought.split(message))
        reasoning = message["reasoning_content"]
        if self.one_text_before_call and "tool_calls" in message and message["content"]:
            reasoning = f"{reasoning}\n\n{message['content']}"
            message = message | {"reasoning_content": reasoning, "content": ""}
        return message | {"thinking": reasoning}  # gpt-oss's name for it

    def _call(self, call: Call, place: str) -> Call:
        if self.text_arguments:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return call | {"id": _short(call.get("id", place))} if self.short_ids else call

    def _result(self, message: Message, call: Call) -> Message:
        """Links a tool result to its call: if it names none, to the first that is still open."""
        if "tool_call_id" not in message:
            link = {"tool_call_id": call["id"]} if "id" in call else {}
            return {"name": call["function"]["name"]} | link | message
        if self.short_ids:
            return message | {"tool_call_id": _short(message["tool_call_id"])}
        return message


def _short(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]


def fit_to_template(
    conversation: Conversation, template: "ChatTemplate", notes: Notes
) -> Conversation:
    """Adapts or refuses what the template cannot render, which most would skip silently."""
    capabilities = template.capabilities
    _check_tools(conversation, capabilities, notes)
    if conversation.answers:
        sides = [
            fit_order([*conversation.prompt, a], capabilities, notes) for a in conversation.answers
        ]
        conversation = replace(conversation, prompt=sides[0][:-1], answers=[s[-1] for s in sides])
    else:
        conversation = replace(
            conversation, prompt=fit_order(conversation.prompt, capabilities, notes)
        )
    if template.kwargs.get("enable_thinking") is not False:
        return conversation
    prompt, answers = (
        [without_reasoning(message, capabilities.thought, notes) for message in messages]
        for messages in (conversation.prompt, conversation.answers)
    )
    return replace(conversation, prompt=prompt, answers=answers)


def fit_order(messages: list[Message], capabilities: Capabilities, notes: Notes) -> list[Message]:
    """The same texts, with roles merged or changed into an order that the template accepts."""
    fitted: list[Message] = []
    for message in fit_results(messages, capabilities, notes):
        role, earlier = message["role"], fitted[-1]["role"] if fitted else None
        is_opening = all(each["role"] == "system" for each in fitted)
        if role == "system" and not (is_opening or capabilities.later_system):
            notes["system turn given as the user's"] = "the template takes one only at the start"
            role, message = "user", message | {"role": "user"}
        may_repeat = capabilities.repeats_roles and (role != "system" or capabilities.later_system)
        if role == earlier and role != "tool" and not may_repeat:
            notes["turns joined"] = f"the template cannot write two {role} turns in a row"
            message = joined_turns(fitted.pop(), message)
        elif role == "assistant" and is_opening and not capabilities.assistant_first:
            notes["empty user turn added"] = "the template cannot start with the assistant"
            fitted.append({"role": "user", "content": ""})
        fitted.append(message)
    return fitted


def fit_results(messages: list[Message], capabilities: Capabilities, notes: Notes) -> list[Message]:
    """A result may answer a call that is only text, as in a ReAct row or after a malformed call."""
    if not capabilities.skips_stray_results:
        return messages
    fitted, follows_call = [], False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        elif not follows_call:
            notes[STRAY_RESULT] = "the template skips one without `tool_calls`"
            shown = {key: message[key] for key in ("content", "images") if key in message}
            message = {"role": "user"} | shown
        fitted.append(message)
    return fitted


def _check_tools(conversation: Conversation, capabilities: Capabilities, notes: Notes) -> None:
    messages = conversation.prompt + conversation.answers
    most_calls = max(len(message.get("tool_calls", ())) for message in messages)
    if most_calls > 1 and not capabilities.parallel_calls:
        raise BadRow("parallel tool calls", "the template writes one call in a turn; divide them")
    has_calls = most_calls or any(message["role"] == "tool" for message in messages)
    lacks = {
        "schemas": conversation.tools and capabilities.default_list,
        "calls": (conversation.tools or has_calls) and capabilities.default_calls,
    }
    if any(lacks.values()):
        parts = " or ".join(part for part, is_lacking in lacks.items() if is_lacking)
        notes[DEFAULT_TOOLS] = f"the template has no place for {parts}, so it is given one"


def without_reasoning(message: Message, thought: ThoughtFormat, notes: Notes) -> Message:
    if message["role"] != "assistant":
        return message
    reasoning, plain = thought.split(message)
    if reasoning:
        notes["reasoning left out"] = "thinking is off; set `enable_thinking` to train it"
    return plain
