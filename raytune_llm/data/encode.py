"""From a row to token ids and loss weights.

A row is read as a conversation (`rows`), rendered with the chat template (`chat`), and becomes
groups: a prompt and its completions, with a loss weight for each completion token.

  plain text      every token after the first has weight 1, including an appended EOS
  supervised      each assistant turn has its weight (default 1), up to and including its stop
                  token; system, user and tool turns and the template's own text have weight 0
  pair, labelled  only the last assistant turn is a completion, with weight 1
  prompt          no completion; the stage samples it

`loss_scale` narrows supervised rows to the last turn or widens them to all tokens but an image's.
A row longer than `cutoff_len` is dropped, split or truncated (`truncation`).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from raytune_llm.config.data import LengthSettings, LossScale
from raytune_llm.config.train_config import PROMPTS, RowKind
from raytune_llm.data.chat.capabilities import fit_to_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import TurnEncoder
from raytune_llm.data.groups import Completion, Example, Group, Message, Notes
from raytune_llm.data.images.tokens import has_images
from raytune_llm.data.rows.images import with_images
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.shapes import (
    Conversation,
    read_conversation,
    read_margin,
    read_single_answer,
    read_text,
    wrong_label,
)
from raytune_llm.data.rows.turns import weight_of, without_marks
from raytune_llm.data.rows.values import is_blank, text_of
from raytune_llm.data.toolset import Toolset
from raytune_llm.data.truncation import Truncator, trained_whole
from raytune_llm.errors import BadRow

_READERS = {"text": read_text} | dict.fromkeys(
    ("supervised", "labelled", "answered prompt"), read_single_answer
)


class Encoded(NamedTuple):
    examples: list[Example]  # several only if the row was split
    length: int  # of its longest sequence, before truncation
    cut: str | None  # the `truncation_strategy` that shortened it


@dataclass(frozen=True)
class Encoder:
    """Encodes rows for one stage. `kind` says what that stage reads from a row."""

    template: ChatTemplate
    kind: RowKind
    length: LengthSettings
    scale: LossScale = "default"
    reads_teacher_prompt: bool = False
    toolset: Toolset | None = None  # the run's tools, which every prompt shows

    def __call__(self, row: Row) -> Encoded:
        """Raises BadRow if the row cannot be used. Lesser remarks go to `row.notes`."""
        if self.kind == "prompt" and isinstance(row.peek("response"), list | dict):
            row.ignore("response")  # only rewards read it, and it can be anything
        if self.toolset:
            conversation = _with_tools(row, self.toolset)
        else:
            conversation = _READERS.get(self.kind, read_conversation)(row)
        if not (kwargs := conversation.template_kwargs):
            return self._encode(row, conversation)
        if unread := self.template.describe_unread(kwargs):
            row.notes["`chat_template_kwargs` not read"] = unread
        return replace(self, template=self.template.with_kwargs(kwargs))._encode(row, conversation)

    def _encode(self, row: Row, conversation: Conversation) -> Encoded:
        columns = self._columns(row, conversation)
        if conversation.text is not None:
            groups = [self._text(conversation.text, conversation.text_weight)]
        else:
            conversation = fit_to_template(conversation, self.template, row.notes)
            groups = self._chat(conversation, row.notes)

        encoded = self._truncated(groups, is_text=conversation.text is not None)
        groups = encoded.examples[0].groups
        if self.kind in PROMPTS:
            messages = without_marks(conversation.prompt)
            messages = messages or [{"role": "user", "content": conversation.text}]
            if self.reads_teacher_prompt and (own := self._teacher_prompt(row, conversation)):
                groups = [groups[0].with_columns(teacher_prompt=own)]
            extras = row.extras
            if self.toolset and self.toolset.has_environments:
                extras |= _for_reset(row)
            context = messages, conversation.tools, extras, conversation.template_kwargs
            return encoded._replace(examples=[Example(groups, *context)])
        if columns:
            return encoded._replace(examples=[Example([groups[0].with_columns(**columns)])])
        return encoded

    def _columns(self, row: Row, conversation: Conversation) -> dict[str, Any]:
        """The stage's group columns, such as KTO's label. Refuses a row of the wrong kind."""
        answers, label = len(conversation.answers), conversation.is_desirable
        if self.kind == "text" and conversation.text is None:
            raise _wrong_kind("not plain text", '{"text": "..."}' + row.suggest("text"))
        if self.kind in ("text", "supervised") and label is False:
            raise BadRow(
                "labelled undesirable",
                f"this stage learns only from good answers; if `{row.column('kto_tag')}` means "
                "something else, give --columns.kto_tag ''",
            )
        if self.kind == "supervised" and answers == 2:
            raise _wrong_kind("preference pair", '{"prompt": "...", "completion": "..."}')
        if self.kind == "supervised" and conversation.text is None and not answers:
            _require_earlier_answer(row, conversation)
        if self.kind == "answered prompt" and answers != 1:
            advice = "add one, or set `lmbda: 1` to train only on sampled answers"
            raise BadRow("no answer", advice + row.suggest("response"))
        if self._is_pair and answers != 2:
            example = '{"prompt": "...", "chosen": "...", "rejected": "..."}'
            raise _wrong_kind("not a preference pair", example + row.suggest("chosen", "rejected"))
        if self.kind == "labelled":
            if label is None and answers == 1 and row.has("kto_tag"):
                raise wrong_label(row)
            if label is None or answers != 1:
                example = '{"prompt": "...", "completion": "...", "label": true}'
                advice = row.suggest("kto_tag" if answers else "response")
                raise _wrong_kind("not a labelled answer", example + advice)
            return {"desirable": label}
        if self.kind == "scored pair" and (margin := read_margin(row)):
            return {"margin": margin}
        return {}

    def _teacher_prompt(self, row: Row, conversation: Conversation) -> list[int] | None:
        """The prompt's ids with the `teacher_prompt` column in place of the last user turn."""
        if is_blank(given := row.extras.get("teacher_prompt")):
            return None
        text, messages = text_of(given, "teacher_prompt"), list(conversation.prompt)
        if conversation.text is None:
            last = max(n for n, message in enumerate(messages) if message["role"] == "user")
            images = messages[last].get("images", [])
            messages[last] = with_images(
                messages[last] | {"content": text}, images, "teacher_prompt"
            )
            ids = self.template.prompt_ids(messages, conversation.tools)
        else:
            ids = self.template.encode(text, is_plain=True)
        if len(ids) > self.length.cutoff_len:
            raise BadRow("long `teacher_prompt`", "shorten it, or raise `cutoff_len`", len(ids))
        return ids

    @property
    def _is_pair(self) -> bool:
        return self.kind in ("pair", "scored pair")

    def _text(self, text: str, weight: float) -> Group:
        if not (text.strip() and (ids := self.template.encode(text, is_plain=True))):
            raise BadRow("empty text", "it has no text; write it or remove the row")
        if ids[-1] == self.template.eos_id and len(ids) > 1:
            ids.pop()
        if self.kind == "prompt":
            return Group(ids, [])
        if not weight:
            raise BadRow("nothing to train", "its only turn is masked")
        return Group(ids[:1], [Completion([*ids[1:], self.template.eos_id], [weight] * len(ids))])

    def _chat(self, conversation: Conversation, notes: Notes) -> list[Group]:
        if self.kind == "prompt":
            return [Group(self.template.prompt_ids(conversation.prompt, conversation.tools), [])]
        turns = TurnEncoder(self.template, conversation.tools, notes)
        if self.kind != "supervised":
            _require_whole_weight(conversation.answers)
        if self._is_pair:
            return [_pair(turns, conversation, closes=self.kind == "scored pair")]
        if self.kind in ("labelled", "answered prompt"):
            return _supervised(turns, conversation, "last_round", notes)
        return _supervised(turns, conversation, self.scale, notes)

    def _truncated(self, groups: list[Group], is_text: bool) -> Encoded:
        """Applies `truncation_strategy` if a sequence is over `cutoff_len`, and `loss_scale`."""
        length = max(group.length for group in groups)
        if length <= self.length.cutoff_len:
            return Encoded([Example(self._with_loss_scale(groups))], length, None)

        splits_by_default = is_text and self.kind in ("text", "supervised")
        strategy = self.length.truncation_strategy or ("split" if splits_by_default else "delete")
        if strategy == "delete":
            sequences = (g.prompt + [id for c in g.completions for id in c.ids] for g in groups)
            raise self._truncator.too_long(length, any(map(has_images, sequences)))
        if strategy == "split":
            blocks = (
                block
                for group in self._with_loss_scale(groups)
                for block in self._truncator.split(group)
            )
            return Encoded([Example([block]) for block in blocks], length, strategy)
        if strategy == "right":
            groups = self._truncator.keep_start(groups)
        else:
            groups = [self._truncator.keep_end(group, is_text) for group in groups]
        if self._is_pair and groups[0].completions[0] == groups[0].completions[1]:
            raise BadRow(
                "equal sides after the cut",
                "they differ only past the limit; raise `cutoff_len` or `reserved_label_len`",
                length,
            )
        return Encoded([Example(self._with_loss_scale(groups))], length, strategy)

    def _with_loss_scale(self, groups: list[Group]) -> list[Group]:
        return list(map(trained_whole, groups)) if self.scale == "all" else groups

    @cached_property
    def _truncator(self) -> Truncator:
        template = self.template
        tokens, reserved = self.length.cutoff_len, self.length.reserved_label_len
        suffix = len(template.encode(template.generation_prompt))
        return Truncator(tokens, reserved, suffix, template.bos_id)


def _with_tools(row: Row, toolset: Toolset) -> Conversation:
    row.turns = replace(row.turns, allows_empty_prompt=toolset.has_environments)
    conversation = read_conversation(row)
    if conversation.text is not None:
        raise _wrong_kind("plain text, which cannot show tools", '{"prompt": "..."}')
    if conversation.tools:
        row.notes["the row's `tools` not shown"] = "the model is shown those that the run can call"
    return replace(conversation, tools=toolset.schemas[toolset.environment_of(row.extras)])


def _for_reset(row: Row) -> dict[str, Any]:
    """The columns that went into the prompt under another name than TRL's, such as `question`."""
    fields = ("prompt", "query", "system")
    names = {row.column(field) for field in fields} & row.cells.keys() - {"prompt"}
    return {name: row.cells[name] for name in sorted(names) if isinstance(row.cells[name], str)}


def scored_group(
    turns: TurnEncoder, prompt: list[Message], answers: list[Message], closes: bool = True
) -> Group:
    """The group that a reward model reads, in training and in use.

    Each answer runs to the template's very end, because plain transformers scores the last token of
    `apply_chat_template` and must get the same score. Without `closes`, each answer ends at its
    stop token, as a model would generate it.
    """
    sides = [turns.turn(prompt, answer, is_scored=closes) for answer in answers]
    # For a reward model, only a side with reasoning may have the <think> that ends the prompt.
    shared = min((side.prompt for side in sides), key=len)
    ends = ((side.prompt + side.answer + side.closing * closes)[len(shared) :] for side in sides)
    return Group(shared, list(map(Completion.trained, ends)))


def _supervised(
    turns: TurnEncoder, conversation: Conversation, scale: LossScale, notes: Notes
) -> list[Group]:
    """Encodes the trained turns: one group, unless the template rewrites earlier turns."""
    messages = conversation.prompt + conversation.answers
    groups: list[Group] = []
    for index in _trained_turns(messages, scale, notes):
        _require_text(messages[index])
        try:
            turn = turns.turn(messages[:index], messages[index])
        except BadRow:
            if any(message["role"] == "user" for message in messages[:index]):
                raise
            notes["opening answer not trained"] = "the template cannot ask for it; it is context"
            continue
        _add_turn(groups, turn.prompt, turn.answer, weight_of(messages[index]))
    if not groups:
        raise BadRow("no answer", "end the conversation with an assistant turn")
    if scale == "all" and len(groups) > 1:
        notes["earlier turns rewritten"] = "they are trained as the last prompt holds them"
        del groups[:-1]
    if not conversation.answers:
        notes["last turn unanswered"] = "the turns after the last answer are left out"
    return groups


def _trained_turns(messages: list[Message], scale: LossScale, notes: Notes) -> list[int]:
    """The indices of the assistant turns that the loss covers."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if scale == "all":
        if any(weight_of(message) != 1 for message in messages):
            raise BadRow("turn not to be trained", "its mask contradicts `loss_scale: all`")
        return answers
    if any(each["role"] != "assistant" and each.get("weight") for each in messages):
        notes["weight outside the answers"] = "only `train_on_prompt` trains the other turns"
    answers = answers[-1:] if scale == "last_round" else answers
    wanted = [n for n in answers if weight_of(messages[n]) and not messages[n].get("is_context")]
    if not wanted:
        raise BadRow("nothing to train", "each answer that would be trained is masked")
    return wanted


def _add_turn(groups: list[Group], prompt: list[int], answer: list[int], weight: float) -> None:
    """Appends a turn to the last group, with weight 0 on the tokens between the two answers.

    If the template has rewritten what that group holds, for instance by removing earlier reasoning,
    the turn starts a new group.
    """
    if groups:
        last = groups[-1].completions[0]
        seen = groups[-1].prompt + last.ids
        if prompt[: len(seen)] == seen:
            between = prompt[len(seen) :]
            last.ids.extend(between + answer)
            last.weights.extend([0.0] * len(between) + [weight] * len(answer))
            return
    groups.append(Group(prompt, [Completion(answer, [weight] * len(answer))]))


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


def _require_earlier_answer(row: Row, conversation: Conversation) -> None:
    """`messages` may end with a user turn. A lone prompt more likely has a misnamed response."""
    hint = "" if row.has("messages") else row.suggest("response")
    is_apart = hint and not isinstance(row.peek("prompt"), list)
    if is_apart or all(turn["role"] != "assistant" for turn in conversation.prompt):
        raise BadRow(
            "no answer", f"add `output`, or end the conversation with an assistant turn{hint}"
        )


def _require_whole_weight(answers: list[Message]) -> None:
    """Only sft weights turns. The other stages compare or score whole answers."""
    if not all(map(weight_of, answers)):
        raise BadRow("nothing to train", "its answer is masked")
    if any(weight_of(answer) != 1 for answer in answers):
        raise BadRow("weighted answer", "only sft weighs turns; give it the weight 1")
