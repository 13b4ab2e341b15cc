"""The tokens between an answer that was sampled and the model's next turn.

The conversation is never rendered again as a whole: a template may rewrite earlier turns, and
training must see the very ids that were sampled.
"""

import uuid
from collections.abc import Sequence

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.problems import BadRow

_MARK = uuid.uuid4().hex  # which no message can hold


def bridge_ids(
    template: ChatTemplate, messages: list[Message], replies: list[Message], tools: Sequence[Tool]
) -> list[int]:
    """What follows the stop token of the last of `messages`: `replies`, and the cue to answer."""
    text = template.render([*messages[:-1], _marked(messages[-1]), *replies], tools, to_answer=True)
    after = text.partition(_MARK)[2]
    said = (template.escaped(reply)["content"] for reply in replies if reply["role"] != "tool")
    if not all(content.strip() in after for content in said):
        raise BadRow("refused by the template", "it leaves out a turn")
    ids = template.encode_continuation(after)
    ends = (at for at, id in enumerate(ids, 1) if id in (*template.stop_ids, template.call_stop_id))
    return ids[next(ends, 0) :]


def _marked(answer: Message) -> Message:
    """The mark is the last thing in it that the model writes."""
    if "tool_calls" not in answer:
        return {"role": "assistant", "content": _MARK}
    *others, last = answer["tool_calls"]
    function = last["function"] | {"arguments": {"x": _MARK}}
    return answer | {"tool_calls": [*others, last | {"function": function}]}
