"""What a conversation holds that its template has no way to write."""

from dataclasses import replace

from raytune_llm.data.chat.dialect import Dialect, split_thought
from raytune_llm.data.groups import Message
from raytune_llm.data.problems import BadRow, Notes
from raytune_llm.data.rows.shapes import Conversation
from raytune_llm.data.rows.turns import joined_turns

_OTHER_TEMPLATE = "use a model or a .jinja `template` that has"


def fit_to_template(conversation: Conversation, dialect: Dialect, notes: Notes) -> Conversation:
    """Left alone, most templates would skip such parts without a word."""
    _check_tools(conversation, dialect, notes)
    if conversation.answers:
        sides = [fit_order([*conversation.prompt, a], dialect, notes) for a in conversation.answers]
        conversation = replace(conversation, prompt=sides[0][:-1], answers=[s[-1] for s in sides])
    else:
        conversation = replace(conversation, prompt=fit_order(conversation.prompt, dialect, notes))
    if dialect.thinks:
        return conversation
    return replace(
        conversation,
        prompt=[_without_reasoning(message, notes) for message in conversation.prompt],
        answers=[_without_reasoning(message, notes) for message in conversation.answers],
    )


def fit_order(messages: list[Message], dialect: Dialect, notes: Notes) -> list[Message]:
    """The same texts, in turns that the template takes."""
    fitted: list[Message] = []
    for message in messages:
        role, earlier = message["role"], fitted[-1]["role"] if fitted else None
        is_opening = all(each["role"] == "system" for each in fitted)
        if role == "system" and not (is_opening or dialect.later_system):
            notes["system turn given as the user's"] = "the template takes one only at the start"
            role, message = "user", message | {"role": "user"}
        may_repeat = dialect.repeats_roles and (role != "system" or dialect.later_system)
        if role == earlier and role != "tool" and not may_repeat:
            notes["turns joined"] = f"the template cannot write two {role} turns in a row"
            message = joined_turns(fitted.pop(), message)
        elif role == "assistant" and is_opening and not dialect.opens_with_answer:
            notes["empty user turn added"] = "the template cannot start with the assistant"
            fitted.append({"role": "user", "content": ""})
        fitted.append(message)
    return fitted


def _check_tools(conversation: Conversation, dialect: Dialect, notes: Notes) -> None:
    messages = conversation.prompt + conversation.answers
    most_calls = max(len(message.get("tool_calls", ())) for message in messages)
    has_results = any(message["role"] == "tool" for message in messages)
    if (most_calls or has_results) and not dialect.calls:
        raise BadRow("tool calls", f"the template cannot write them; {_OTHER_TEMPLATE} them")
    if most_calls > 1 and not dialect.parallel_calls:
        raise BadRow("parallel tool calls", "the template writes one call in a turn; divide them")
    if conversation.tools and not dialect.lists_tools:
        notes["tools not shown"] = (
            f"the template does not list `tools`; put them in the system text, or "
            f"{_OTHER_TEMPLATE} a place for them"
        )


def _without_reasoning(message: Message, notes: Notes) -> Message:
    if message["role"] != "assistant":
        return message
    thought, plain = split_thought(message)
    if thought:
        notes["reasoning left out"] = "thinking is off; set `enable_thinking` to train it"
    return plain
