"""Tokenising single turns of a conversation, under any chat template.

No `{% generation %}` marker is needed. An assistant turn's prompt is what serving would render, and
its answer is what the finished conversation has beyond that.
"""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

from raytune_llm.data.chat.capabilities import END_THINK, split_reasoning
from raytune_llm.data.chat.template import ChatTemplate, Tokenized
from raytune_llm.data.groups import Message, Notes, Tool
from raytune_llm.errors import BadRow

NO_REASONING = "no reasoning after the template's <think>"

_DUMMY_HISTORY = [{"role": "user", "content": "?"}]
_THOUGHT = "Tapir"


_MARK = uuid.uuid4().hex  # which no message can hold


class Turn(NamedTuple):
    prompt: list[int]  # what the model is given when it serves this turn
    answer: list[int]  # what it should write, with one stop token at the end
    closing: list[int]  # what the template puts after that, such as a newline


class TurnEncoder:
    """Encodes the turns of one conversation. `notes` gets what the template changed or lost."""

    def __init__(self, template: ChatTemplate, tools: Sequence[Tool], notes: Notes) -> None:
        self._template = template
        self._tools = tools
        self._notes = notes
        self._known = Tokenized("", [])
        self._has_reasoning = False

    def turn(self, history: list[Message], answer: Message) -> Turn:
        template = self._template
        prompt_text, text = self._texts(history, template.escaped(answer))
        prompt = self._encode(prompt_text)
        whole = self._encode(prompt_text + text)
        if whole[: len(prompt)] == prompt:
            rest = whole[len(prompt) :]
        else:
            # A token spans the boundary, which cannot happen when the model writes the answer.
            rest = template.encode_continuation(text)

        stop = template.stop_ids[0]
        if "tool_calls" in answer and template.call_stop_id is not None:
            stop = template.call_stop_id
        end = len(rest) - rest[::-1].index(stop) if stop in rest else 0
        if not end or template.decode(rest[end:]).strip():  # then it does not end the turn
            return Turn(prompt, [*rest, stop], [])
        return Turn(prompt, rest[:end], rest[end:])

    def _encode(self, text: str) -> list[int]:
        self._known = Tokenized(text, self._template.encode_after(self._known, text))
        return self._known.ids

    def _texts(self, history: list[Message], answer: Message) -> tuple[str, str]:
        think_prefix = self._template.capabilities.think_prefix
        prompt = self._template.render(history, self._tools, add_generation_prompt=True)
        thought, plain = split_reasoning(answer)
        if not (think_prefix and prompt.endswith(think_prefix)):
            text = self._beyond(prompt, history, answer)
        else:
            text = thought + self._beyond(prompt.removesuffix(think_prefix), history, plain)
            if not thought and END_THINK not in think_prefix and think_prefix.strip():
                prompt = prompt.removesuffix(think_prefix)
                self._notes[NO_REASONING] = (
                    "it is trained as with `enable_thinking: false`, which becomes the result's "
                    "default if no row has reasoning"
                )
        self._has_reasoning |= bool(thought)
        if self._has_reasoning:
            self._notes.pop(NO_REASONING, None)

        if thought.partition(END_THINK)[0].strip() not in text:
            self._notes["reasoning left out"] = "the template does not write it in this turn"
        if plain["content"].strip() not in text:
            self._notes["answer changed by the template"] = "it leaves out or alters some text"
        return prompt, text

    def _beyond(self, prompt: str, history: list[Message], answer: Message) -> str:
        """The text that the template writes for `answer` after `prompt`."""
        template = self._template
        text = template.render([*history, answer], self._tools)
        if not text.startswith(prompt):
            # The template moves something, such as the system text, once there is an answer.
            # The answer itself is written just as it would be after any other question.
            prompt = template.render(_DUMMY_HISTORY, add_generation_prompt=True)
            prompt = prompt.removesuffix(template.capabilities.think_prefix)
            text = template.render([*_DUMMY_HISTORY, answer])
        if not text.startswith(prompt) and not split_reasoning(answer)[0]:
            # The prompt opens reasoning, and only a turn that has some is written to follow it.
            # So this one has an empty reasoning, as the model would have to write it.
            reasoned = answer | {"reasoning_content": _THOUGHT}
            text = template.render([*_DUMMY_HISTORY, reasoned]).replace(_THOUGHT, "", 1)
        if not text.startswith(prompt):
            raise BadRow(
                "refused by the template",
                "the chat template writes a finished turn differently from the prompt that asks "
                "for it, so training would not match serving",
            )
        return text[len(prompt) :]


def ids_between_turns(
    template: ChatTemplate, messages: list[Message], replies: list[Message], tools: Sequence[Tool]
) -> list[int]:
    """The tokens from the stop token of the last of `messages` to the model's next turn.

    They are `replies` and the generation prompt. The conversation is never tokenised again as a
    whole: a template may rewrite earlier turns, and training must see the very ids that were
    sampled.
    """
    text = template.render(
        [*messages[:-1], _marked(messages[-1]), *replies], tools, add_generation_prompt=True
    )
    after = text.partition(_MARK)[2]
    said = (template.escaped(reply)["content"] for reply in replies if reply["role"] != "tool")
    if not all(content.strip() in after for content in said):
        raise BadRow("refused by the template", "it leaves out a turn")
    ids = template.encode_continuation(after)
    ends = (at for at, id in enumerate(ids, 1) if id in (*template.stop_ids, template.call_stop_id))
    return ids[next(ends, 0) :]


def _marked(answer: Message) -> Message:
    """The answer, with a unique mark as the last thing that the model writes in it."""
    if "tool_calls" not in answer:
        return {"role": "assistant", "content": _MARK}
    *others, last = answer["tool_calls"]
    function = last["function"] | {"arguments": {"x": _MARK}}
    return answer | {"tool_calls": [*others, last | {"function": function}]}
