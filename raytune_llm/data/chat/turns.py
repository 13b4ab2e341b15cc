"""Tokenising single turns of a conversation, under any chat template.

No `{% generation %}` marker is needed. An assistant turn's prompt is always what serving would
render. Its answer is what the finished conversation has beyond that prompt.

Many templates write a finished turn that does not continue its own prompt, because the two differ
in the thought: the prompt opens one, or holds an empty one, and the finished turn has none. The
answer is then put together from the thought that the prompt still needs and the rest of the turn.
"""

import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raytune_llm.data.chat.capabilities import fit_results, without_reasoning
from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.images import images_of, texts_of
from raytune_llm.data.chat.long_text import overlong_part
from raytune_llm.data.chat.template import ChatTemplate, Tokenized
from raytune_llm.data.groups import Message, Notes, Tool
from raytune_llm.data.images.image import Image
from raytune_llm.errors import BadRow

_DUMMY_HISTORY = [{"role": "user", "content": "?"}]
_MARK = uuid.uuid4().hex  # which no message can hold


class Turn(NamedTuple):
    prompt: list[int]  # what the model is given when it serves this turn
    answer: list[int]  # what it should write, with one stop token at the end
    closing: list[int]  # what the template puts after that, such as a newline


class TurnEncoder:
    """Encodes the turns of one conversation. `notes` gets what the template changed or lost."""

    def __init__(
        self, template: ChatTemplate, tools: Sequence[Tool], notes: Notes, kept: int | None = None
    ) -> None:
        """If only a turn's last `kept` tokens are used, those far before them may be wrong."""
        self._kept = kept
        self._template = template
        self._tools = tools
        self._notes = notes
        self._known = Tokenized("", [])
        self._thought = template.capabilities.thought

    def turn(self, history: list[Message], answer: Message, is_scored: bool = False) -> Turn:
        """A turn that `is_scored` by a reward model gets no empty thought that the template lacks.

        No model generates it, and plain transformers scores the finished conversation.
        """
        template = self._template
        prompt_text, text = self._texts(history, answer, is_scored)
        images = images_of(history)
        text = overlong_part(template.tokenizer, text, self._kept) or text
        if not images:
            prompt_text = overlong_part(template.tokenizer, prompt_text, self._kept) or prompt_text
        prompt = self._encode(prompt_text, images)
        whole = self._encode(prompt_text + text, images)
        if whole[: len(prompt)] == prompt:
            rest = whole[len(prompt) :]
        else:
            # A token spans the boundary, which cannot happen when the model writes the answer.
            rest = template.encode_continuation(text)

        stop = template.stop_ids[0]
        if "tool_calls" in answer and template.call_stop_id is not None:
            stop = template.call_stop_id
        end = len(rest) - rest[::-1].index(stop) if stop in rest else 0
        closing = rest[end:]
        # Some templates ask for another answer even when they are not told to.
        if end and (not template.decode(closing).strip() or prompt[-len(closing) :] == closing):
            return Turn(prompt, rest[:end], closing)
        return Turn(prompt, [*rest, stop], [])

    def _encode(self, text: str, images: list[Image]) -> list[int]:
        self._known = Tokenized(text, self._template.encode_after(self._known, text, images))
        return self._known.ids

    def _texts(self, history: list[Message], answer: Message, is_scored: bool) -> tuple[str, str]:
        """The prompt, and the text that follows it."""
        template, thought = self._template, self._thought
        prompt = template.render(history, self._tools, add_generation_prompt=True)
        reasoning, plain = thought.split(answer)
        if answer != plain and (thought.is_closed(prompt) or not template.thinks):
            answer = without_reasoning(answer, thought, self._notes)
        elif not reasoning and thought.is_open(prompt):
            answer = plain  # its own empty thought would be a second one
        answer = template.escaped(answer)
        reasoning, plain = thought.split(answer)
        if is_scored and not reasoning and (bare := thought.before_thought(prompt)) != prompt:
            finished = template.render([*history, plain], self._tools)
            if finished.startswith(bare) and not finished.startswith(prompt):
                prompt = bare

        text = self._continuation(prompt, history, self._tools, answer)
        if text is None:
            text = self._put_together(prompt, answer)
        if plain["content"].strip() not in text:
            self._notes["answer changed by the template"] = "it leaves out or alters some text"
        return prompt, text

    def _continuation(
        self, prompt: str, history: list[Message], tools: Sequence[Tool], answer: Message
    ) -> str | None:
        """What the template itself writes after the prompt, if that is the whole answer."""
        thought = self._thought
        reasoning, is_open = thought.split(answer)[0].strip(), thought.is_open(prompt)
        for message in self._forms(answer, is_open):
            finished = self._template.render([*history, message], tools).replace(_MARK, "")
            text = finished[len(prompt) :]
            inside, end, _ = text.partition(thought.end)
            # Before a call, a thought may end in another way.
            has_thought = end or (not is_open and thought.start in inside)
            is_whole = has_thought and unescape(reasoning) in unescape(inside)
            if finished.startswith(prompt) and (is_whole or not (reasoning or is_open)):
                return text
        return None

    def _forms(self, answer: Message, is_open: bool) -> Iterator[Message]:
        """The ways to give an answer to the template, starting with the row's own."""
        thought = self._thought
        reasoning, plain = thought.split(answer)
        is_inline = answer["content"] != plain["content"]
        has_own_tags = thought.end in answer["content"] and "reasoning_content" not in answer
        if not is_inline or has_own_tags:
            yield answer
        if is_inline:
            yield plain | {"reasoning_content": reasoning} if reasoning else plain
        elif is_open and not reasoning and thought.is_native:
            # Many templates close a thought as a model must only if there is something in it.
            yield plain | {"reasoning_content": _MARK}

    def _put_together(self, prompt: str, answer: Message) -> str:
        """The thought that the prompt still needs, and the rest of the finished turn.

        That is taken from after another question, since a template may also move things once there
        is an answer, such as the system text or the tools.
        """
        template, thought = self._template, self._thought
        reasoning, plain = thought.split(answer)
        start = reasoning.strip() + thought.closing
        if not thought.is_open(prompt):
            start = thought.opening + start if reasoning else ""
        for tools in (self._tools, ()):
            asking = template.render(_DUMMY_HISTORY, tools, add_generation_prompt=True)
            finished = template.render([*_DUMMY_HISTORY, plain], tools)
            is_alike = all(
                has(asking) == has(prompt) for has in (thought.is_open, thought.is_closed)
            )
            may_continue = is_alike and (thought.is_native or finished.startswith(asking))
            if may_continue and (text := self._continuation(asking, _DUMMY_HISTORY, tools, answer)):
                return text
            for head in (asking, thought.before_thought(asking)):
                if finished.startswith(head):
                    return start + thought.after_empty_thought(finished[len(head) :])
        raise BadRow(
            "refused by the template",
            "the chat template writes a finished turn differently from the prompt that asks "
            "for it, so training would not match serving",
        )


class BetweenTurns(NamedTuple):
    stop: int | None  # the stop token that the template writes before them, if it writes one
    ids: list[int]


def between_turns(
    template: ChatTemplate, messages: list[Message], replies: list[Message], tools: Sequence[Tool]
) -> BetweenTurns:
    """The tokens from the stop token of the last of `messages` to the model's next turn.

    They are `replies` and the generation prompt. The conversation is never tokenised again as a
    whole: a template may rewrite earlier turns, and training must see the very ids that were
    sampled.
    """
    if not template.capabilities.parallel_calls:  # the model has written them all the same
        messages = [
            each | {"tool_calls": each["tool_calls"][-1:]} if "tool_calls" in each else each
            for each in messages
        ]
    marked = [*messages[:-1], _marked(messages[-1]), *replies]
    marked = fit_results(marked, template.capabilities, {})
    text = template.render(marked, tools, add_generation_prompt=True)
    after = text.partition(_MARK)[2]
    said = (
        template.escape(text, reply["role"])
        for reply in replies
        if reply["role"] != "tool"
        for text in texts_of(reply)
    )
    if not all(content.strip() in after for content in said):
        raise BadRow("refused by the template", "it leaves out a turn")
    ids = template.encode_continuation(after, images := images_of(replies))
    ends = (at for at, id in enumerate(ids, 1) if id in (*template.stop_ids, template.call_stop_id))
    if end := next(ends, 0):
        return BetweenTurns(ids[end - 1], ids[end:])
    # Only a conversation's last turn has the stop token. The model wrote all that precedes it.
    last = template.render(marked[: len(messages)], tools).partition(_MARK)[2]
    written, has_stop, _ = last.partition(template.id_to_token(template.stop_ids[0]))
    if has_stop:
        ids = template.encode_continuation(after.removeprefix(written), images)
    return BetweenTurns(None, ids)


def _marked(answer: Message) -> Message:
    """The answer, with a unique mark as the last thing that the model writes in it."""
    if "tool_calls" not in answer:
        return {"role": "assistant", "content": _MARK}
    *others, last = answer["tool_calls"]
    function = last["function"] | {"arguments": {"x": _MARK}}
    return answer | {"tool_calls": [*others, last | {"function": function}]}
