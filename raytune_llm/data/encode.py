"""From a row's text to the groups that a stage trains on."""

import json
from dataclasses import dataclass

from raytune_llm.config.stages import RowKind
from raytune_llm.data.groups import Completion, Example, Group, Message
from raytune_llm.data.rows import BadRow, Conversation, read_conversation
from raytune_llm.data.template import ChatTemplate


@dataclass(frozen=True)
class Encoder:
    template: ChatTemplate
    kind: RowKind
    max_length: int

    def __call__(self, text: str) -> Example:
        """Raises BadRow if the row cannot be used."""
        try:
            # A number is trained as it was written: 1.50 does not become 1.5.
            row = json.loads(text, parse_float=str, parse_int=str)
        except (json.JSONDecodeError, RecursionError) as error:
            raise BadRow("not valid JSON", str(error)) from None
        example = _ENCODERS[self.kind](self.template, read_conversation(row))
        length = max(group.length for group in example.groups)
        if length > self.max_length:
            raise BadRow(
                "too long",
                f"it has {length} tokens and the limit is {self.max_length}; "
                "raise `cutoff_len` or shorten it",
            )
        return example


def scored_group(template: ChatTemplate, prompt: list[Message], answers: list[Message]) -> Group:
    """What a reward model reads, in training and in use: each answer to the template's very end.

    Plain transformers scores the last token of `apply_chat_template`, and so gets the same score.
    """
    turns = [template.turn(prompt, answer) for answer in answers]
    return Group(turns[0].prompt, [Completion.trained(t.answer + t.closing) for t in turns])


def _supervised(template: ChatTemplate, conversation: Conversation) -> Example:
    if len(conversation.answers) == 2:
        raise BadRow("preference pair", "pairs are for `stage: rm`; this stage needs one answer")
    if not conversation.answers:
        raise BadRow("no answer", "add `output`, or end the conversation with an assistant turn")
    messages = conversation.prompt + conversation.answers
    groups: list[Group] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            _require_text(message)
            turn = template.turn(messages[:index], message)
            _add_turn(groups, turn.prompt, turn.answer)
    return Example(groups)


def _add_turn(groups: list[Group], prompt: list[int], answer: list[int]) -> None:
    """Extend the last group, unless the template has rewritten what that group holds."""
    if groups:
        last = groups[-1].completions[0]
        seen = groups[-1].prompt + last.ids
        if prompt[: len(seen)] == seen:
            between = prompt[len(seen) :]
            last.ids.extend(between + answer)
            last.weights.extend([0.0] * len(between) + [1.0] * len(answer))
            return
    groups.append(Group(prompt, [Completion.trained(answer)]))


def _pair(template: ChatTemplate, conversation: Conversation) -> Example:
    if len(conversation.answers) != 2:
        raise BadRow(
            "not a preference pair",
            'this stage needs rows such as {"prompt": "...", "chosen": "...", "rejected": "..."}',
        )
    for answer in conversation.answers:
        _require_text(answer)
    group = scored_group(template, conversation.prompt, conversation.answers)
    if group.completions[0] == group.completions[1]:
        raise BadRow("equal sides", "`chosen` and `rejected` are the same")
    return Example([group])


def _prompt(template: ChatTemplate, conversation: Conversation) -> Example:
    return Example([Group(template.prompt_ids(conversation.prompt), [])], conversation.prompt)


def _require_text(answer: Message) -> None:
    if not answer["content"].strip():
        raise BadRow("empty answer", "an assistant turn is empty; write it or remove it")


_ENCODERS = {"supervised": _supervised, "pair": _pair, "prompt": _prompt}
