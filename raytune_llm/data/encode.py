"""From a row to the groups that a stage trains on."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raytune_llm.config.data import LengthSettings, LossScale
from raytune_llm.config.train_config import PROMPTS, RowKind
from raytune_llm.data.chat.answers import TurnEncoder
from raytune_llm.data.chat.fitting import fit_to_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Example, Group, Message
from raytune_llm.data.length import Limit
from raytune_llm.data.problems import BadRow, Notes
from raytune_llm.data.rows.shapes import (
    Conversation,
    Row,
    read_conversation,
    read_label,
    read_margin,
    read_text,
)
from raytune_llm.data.rows.values import is_blank, text_of


class Encoded(NamedTuple):
    examples: list[Example]  # several only if the row was split
    length: int  # of its longest sequence, before any cut
    cut: str | None  # the strategy that shortened it


@dataclass(frozen=True)
class Encoder:
    template: ChatTemplate
    kind: RowKind
    length: LengthSettings
    scale: LossScale = "default"
    reads_teacher_prompt: bool = False

    def __call__(self, row: Row) -> Encoded:
        """Raises BadRow if the row cannot be used. What else should be said goes to its notes."""
        if self.kind == "prompt" and isinstance(row.peek("response"), list | dict):
            row.ignore("response")  # only rewards read it, and it can be anything
        conversation = (read_text if self.kind == "text" else read_conversation)(row)
        columns = self._columns(row, conversation)
        _note_special_tokens(self.template, conversation, row.notes)
        if conversation.text is not None:
            groups = [self._text(conversation.text)]
        else:
            conversation = fit_to_template(conversation, self.template.dialect, row.notes)
            groups = self._chat(conversation, row.notes)

        encoded = self._within_limit(groups, is_text=conversation.text is not None)
        groups = encoded.examples[0].groups
        if self.kind in PROMPTS:
            messages = conversation.prompt or [{"role": "user", "content": conversation.text}]
            if self.reads_teacher_prompt and (own := self._teacher_prompt(row, conversation)):
                groups = [groups[0].with_columns(teacher_prompt=own)]
            return encoded._replace(
                examples=[Example(groups, messages, conversation.tools, row.extras)]
            )
        if columns:
            return encoded._replace(examples=[Example([groups[0].with_columns(**columns)])])
        return encoded

    def _columns(self, row: Row, conversation: Conversation) -> dict[str, Any]:
        """What the stage reads beside the tokens. A row of another kind is refused."""
        answers, label = len(conversation.answers), conversation.is_desirable
        if self.kind == "text" and conversation.text is None:
            raise _wrong_kind("not plain text", '{"text": "..."}')
        if self.kind in ("text", "supervised") and label is False:
            raise BadRow("labelled undesirable", "this stage learns only from good answers")
        if self.kind == "supervised" and answers == 2:
            raise _wrong_kind("preference pair", '{"prompt": "...", "completion": "..."}')
        if self.kind == "answered prompt" and answers != 1:
            raise BadRow("no answer", "add one, or set `lmbda: 1` to train only on sampled answers")
        if self._is_pair and answers != 2:
            raise _wrong_kind(
                "not a preference pair", '{"prompt": "...", "chosen": "...", "rejected": "..."}'
            )
        if self.kind == "labelled":
            label = read_label(row, is_expected=True) if label is None else label
            if label is None or answers != 1:
                raise _wrong_kind(
                    "not a labelled answer", '{"prompt": "...", "completion": "...", "label": true}'
                )
            return {"desirable": label}
        if self.kind == "scored pair" and (margin := read_margin(row)):
            return {"margin": margin}
        return {}

    def _teacher_prompt(self, row: Row, conversation: Conversation) -> list[int] | None:
        """The prompt, with that column in place of the last user's turn."""
        if is_blank(given := row.extras.get("teacher_prompt")):
            return None
        text, messages = text_of(given, "teacher_prompt"), list(conversation.prompt)
        if conversation.text is None:
            last = max(n for n, message in enumerate(messages) if message["role"] == "user")
            messages[last] = messages[last] | {"content": text}
            ids = self.template.prompt_ids(messages, conversation.tools)
        else:
            ids = self.template.encode(text, is_plain=True)
        if len(ids) > self.length.cutoff_len:
            raise BadRow("long `teacher_prompt`", "shorten it, or raise `cutoff_len`", len(ids))
        return ids

    @property
    def _is_pair(self) -> bool:
        return self.kind in ("pair", "scored pair")

    def _text(self, text: str) -> Group:
        if not (text.strip() and (ids := self.template.encode(text, is_plain=True))):
            raise BadRow("empty text", "it has no text; write it or remove the row")
        if ids[-1] == self.template.eos_id and len(ids) > 1:
            ids.pop()
        if self.kind == "prompt":
            return Group(ids, [])
        return Group(ids[:1], [Completion.trained([*ids[1:], self.template.eos_id])])

    def _chat(self, conversation: Conversation, notes: Notes) -> list[Group]:
        if self.kind == "prompt":
            return [Group(self.template.prompt_ids(conversation.prompt, conversation.tools), [])]
        turns = TurnEncoder(self.template, conversation.tools, notes)
        if self._is_pair:
            return [_pair(turns, conversation, closes=self.kind == "scored pair")]
        if self.kind in ("labelled", "answered prompt"):
            return _supervised(turns, conversation, "last_round", notes)
        return _supervised(turns, conversation, self.scale, notes)

    def _within_limit(self, groups: list[Group], is_text: bool) -> Encoded:
        length = max(group.length for group in groups)
        if length <= self.length.cutoff_len:
            return Encoded([Example(self._scaled(groups))], length, None)

        splits_by_default = is_text and self.kind in ("text", "supervised")
        strategy = self.length.truncation_strategy or ("split" if splits_by_default else "delete")
        if strategy == "delete":
            raise self._limit.too_long(length)
        if strategy == "split":
            blocks = (block for group in self._scaled(groups) for block in self._limit.split(group))
            return Encoded([Example([block]) for block in blocks], length, strategy)
        if strategy == "right":
            groups = self._limit.keep_start(groups)
        else:
            groups = [self._limit.keep_end(group, is_text) for group in groups]
        if self._is_pair and groups[0].completions[0] == groups[0].completions[1]:
            raise BadRow(
                "equal sides after the cut",
                "they differ only past the limit; raise `cutoff_len` or `reserved_label_len`",
                length,
            )
        return Encoded([Example(self._scaled(groups))], length, strategy)

    def _scaled(self, groups: list[Group]) -> list[Group]:
        if self.scale != "all":
            return groups
        sequences = (group.prompt + group.completions[0].ids for group in groups)
        return [Group(ids[:1], [Completion.trained(ids[1:])]) for ids in sequences]

    @cached_property
    def _limit(self) -> Limit:
        template = self.template
        tokens, reserved = self.length.cutoff_len, self.length.reserved_label_len
        return Limit(tokens, reserved, template.cue_length, template.bos_id)


def scored_group(
    turns: TurnEncoder, prompt: list[Message], answers: list[Message], closes: bool = True
) -> Group:
    """What a reward model reads, in training and in use: each answer to the template's very end.

    Plain transformers scores the last token of `apply_chat_template`, and so gets the same score.
    Without `closes`, each answer ends at its stop token, as a model would write it.
    """
    sides = [turns.turn(prompt, answer) for answer in answers]
    # Only a side with reasoning has the template's <think>, which then belongs to that side.
    shared = min((side.prompt for side in sides), key=len)
    ends = ((side.prompt + side.answer + side.closing * closes)[len(shared) :] for side in sides)
    return Group(shared, list(map(Completion.trained, ends)))


def _supervised(
    turns: TurnEncoder, conversation: Conversation, scale: LossScale, notes: Notes
) -> list[Group]:
    if scale == "default" and not conversation.trains_history:
        scale = "last_round"
    messages = conversation.prompt + conversation.answers
    groups: list[Group] = []
    for index in _trained_turns(messages, scale):
        _require_text(messages[index])
        turn = turns.turn(messages[:index], messages[index])
        _add_turn(groups, turn.prompt, turn.answer)
    if scale == "all" and len(groups) > 1:
        notes["earlier turns rewritten"] = "they are trained as the last prompt holds them"
        del groups[:-1]
    if not conversation.answers:
        notes["last turn unanswered"] = "the turns after the last answer are left out"
    return groups


def _trained_turns(messages: list[Message], scale: LossScale) -> list[int]:
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise BadRow("no answer", "add `output`, or end the conversation with an assistant turn")
    wanted = [index for index in answers if messages[index].get("loss", True)]
    if scale == "all" and wanted != answers:
        raise BadRow("turn not to be trained", "`loss: false` contradicts `loss_scale: all`")
    if scale == "last_round":
        wanted = [index for index in wanted if index == answers[-1]]
    if not wanted:
        raise BadRow("nothing to train", "each answer that would be trained has `loss: false`")
    return wanted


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


def _pair(turns: TurnEncoder, conversation: Conversation, closes: bool) -> Group:
    for answer in conversation.answers:
        _require_text(answer)
    group = scored_group(turns, conversation.prompt, conversation.answers, closes)
    if group.completions[0] == group.completions[1]:
        raise BadRow("equal sides", "`chosen` and `rejected` are the same")
    return group


def _wrong_kind(reason: str, example: str) -> BadRow:
    return BadRow(reason, f"this stage needs rows such as {example}")


def _require_text(answer: Message) -> None:
    if not (answer["content"].strip() or "tool_calls" in answer):
        raise BadRow("empty answer", "an assistant turn is empty; write it or remove it")


def _note_special_tokens(template: ChatTemplate, conversation: Conversation, notes: Notes) -> None:
    if token := template.special_token_in(json.dumps(vars(conversation), ensure_ascii=False)):
        notes["spells a special token"] = f"{token} is read as that token, and not as text"
