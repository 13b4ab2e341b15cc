"""What a conversation holds that its template has no way to write."""

from dataclasses import replace

from raytune_llm.data.chat.dialect import Dialect, split_thought
from raytune_llm.data.groups import Message
from raytune_llm.data.problems import BadRow, Notes
from raytune_llm.data.rows.shapes import Conversation

_OTHER_TEMPLATE = "use a model or a .jinja `template` that has"


def fit_to_template(conversation: Conversation, dialect: Dialect, notes: Notes) -> Conversation:
    """Left alone, most templates would skip such parts without a word."""
    _check_tools(conversation, dialect, notes)
    if dialect.thinks:
        return conversation
    return replace(
        conversation,
        prompt=[_without_reasoning(message, notes) for message in conversation.prompt],
        answers=[_without_reasoning(message, notes) for message in conversation.answers],
    )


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
