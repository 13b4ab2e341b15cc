"""Recognising a row's shape, and reading it as a conversation."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.problems import BadRow, Notes
from raytune_llm.data.rows.columns import Columns, plain_name
from raytune_llm.data.rows.tools import read_tools
from raytune_llm.data.rows.turns import TurnReader, check_order, exchange, media_refused, said
from raytune_llm.data.rows.values import is_blank, parse_json, structure_of, text_of

_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # as HH-RLHF writes a dialogue
_LABELS = {"true": True, "false": False}
_ASKING = ("messages", "prompt", "query", "instances", "history", "system", "tools")


@dataclass
class Conversation:
    prompt: list[Message] = field(default_factory=list)  # it ends with a user's or a tool's turn
    answers: list[Message] = field(default_factory=list)  # none, one, or chosen and rejected
    tools: list[Tool] = field(default_factory=list)
    text: str | None = None  # plain text, in place of all those
    is_desirable: bool | None = None  # KTO's label
    trains_history: bool = True  # false where the row sets its prompt apart from its completion


class Row:
    """A row's fields by name. It remembers which were read, so that the rest can be reported."""

    def __init__(self, text: str, columns: Columns) -> None:
        self.cells = parse_json(text, "the row")
        if not isinstance(self.cells, dict):
            raise BadRow("not an object", "a row must be a JSON object")
        # Tables that were merged have each other's columns, as nulls.
        filled = columns.find(tuple(name for name, cell in self.cells.items() if cell is not None))
        every = columns.find(tuple(self.cells))
        nulls = {f: name for f, name in every.items() if name not in filled.values()}
        self._columns = nulls | filled
        self.is_named = columns.is_named
        self._read: set[str] = set()
        self.turns = TurnReader(dict(columns.tags))
        self.shape = ""
        self.notes: Notes = {}

    def column(self, field: str) -> str:
        return self._columns.get(field, field)

    def peek(self, field: str) -> Any:
        return self.cells[self._columns[field]] if field in self._columns else None

    def has(self, field: str) -> bool:
        return not is_blank(self.peek(field))

    def take(self, field: str) -> Any:
        if field in self._columns:
            self._read.add(field)
        return self.peek(field)

    def ignore(self, field: str) -> None:
        self._columns.pop(field, None)

    def take_turns(self, field: str, role: str) -> list[Message]:
        return self.turns.read(self.take(field), self.column(field), role)

    @property
    def names(self) -> list[str]:
        return list(self.cells)

    @property
    def unread(self) -> list[str]:
        read = {self.column(field) for field in self._read}
        return [name for name in self.cells if name not in read]

    @property
    def extras(self) -> dict[str, Any]:
        """Every column that is not part of the prompt, a reference answer included."""
        asking = {self.column(field) for field in self._read.intersection(_ASKING)}
        return {name.strip(): cell for name, cell in self.cells.items() if name not in asking}


def read_conversation(row: Row) -> Conversation:
    for media in ("images", "videos", "audios"):
        if row.has(media) and row.peek(media) != "[]":
            raise media_refused(row.column(media))
    if (text := _plain_text(row)) is not None:
        row.shape = "text"
        return Conversation(text=text, is_desirable=read_label(row))

    turns = _turns(row)
    if [turn["role"] for turn in turns] == ["assistant"] and not row.has("rejected"):
        row.shape = "text"  # as ms-swift writes it
        if turns[0].get("loss") is False:
            raise BadRow("nothing to train", "its only turn has `loss: false`")
        return Conversation(text=turns[0]["content"], is_desirable=read_label(row))
    if row.has("chosen") or row.has("rejected"):
        turns, answers = _pair(row, turns)
    elif _lists_two_answers(row):
        answers = [said("assistant", side, row.column("response")) for side in row.take("response")]
    else:
        answers = [turns.pop()] if turns and turns[-1]["role"] == "assistant" else []

    conversation = Conversation(_with_system(row, turns), answers, is_desirable=read_label(row))
    conversation.tools = read_tools(row.take("tools"), row.column("tools"))
    conversation.trains_history = not (isinstance(row.peek("prompt"), list) and row.has("response"))
    check_order(conversation.prompt)
    row.shape += " pair" * (len(answers) == 2) + " with tools" * bool(conversation.tools)
    return conversation


def read_text(row: Row) -> Conversation:
    """For pre-training, which a registry also gives as a prompt with no response."""
    conversation = read_conversation(row)
    if conversation.text is None and row.is_named("prompt") and not conversation.answers:
        row.shape = "text"
        return Conversation(text=conversation.prompt[-1]["content"])
    return conversation


def read_margin(row: Row) -> float:
    value = row.take("margin")
    with suppress(TypeError, ValueError):
        if math.isfinite(margin := 0.0 if is_blank(value) else float(value)):
            return margin
    raise BadRow("wrong type", f"`{row.column('margin')}` must be a number, such as 0.5")


def _plain_text(row: Row) -> str | None:
    if row.peek("text") is not None:
        return text_of(row.take("text"), row.column("text"))
    fields = ("messages", "prompt", "query", "response", "chosen")
    given = [field for field in fields if row.peek(field) is not None]
    # A registry names pre-training text as a prompt that has no response.
    texts = {"response": ("text",), "prompt": ("text", "content")}
    if len(given) == 1 and plain_name(column := row.column(given[0])) in texts.get(given[0], ()):
        return text_of(row.take(given[0]), column)
    return None


def _turns(row: Row) -> list[Message]:
    """Every turn outside `chosen` and `rejected`."""
    if row.has("messages"):
        column = row.column("messages")
        row.shape = "messages" if plain_name(column) == "messages" else "sharegpt"
        return row.turns.read(structure_of(row.take("messages"), column), column, "user")
    if row.peek("prompt") is not None or row.peek("query") is not None:
        is_alpaca = plain_name(row.column("prompt")) == "instruction"
        row.shape = "alpaca" if is_alpaca else "prompt and response"
        return _history(row) + _question_and_answer(row)
    lacks_prompt = isinstance(row.peek("chosen"), str) and row.column("prompt") in row.names
    if row.has("chosen") and not lacks_prompt:
        row.shape = "whole conversations"
        return []
    for empty in ("messages", "prompt"):
        if row.column(empty) in row.names:
            raise BadRow("empty prompt", f"`{row.column(empty)}` is empty; write the user's turn")
    found = ", ".join(f"`{name:.40}`" for name in row.names[:20]) or "no column"
    raise BadRow(
        "unknown columns",
        f"found {found}; a row needs "
        "`instruction`, `prompt`, `messages`, `conversations` or `text`, or name yours in "
        "`columns`, as in --columns.prompt NAME --columns.response NAME",
    )


def _history(row: Row) -> list[Message]:
    column, value = row.column("history"), row.take("history")
    history = [] if is_blank(value) else structure_of(value, column)
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return row.turns.read(history, column, "user")
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise BadRow("wrong type", f"`{column}` must be a list of [user, assistant] pairs")
    return [turn for question, answer in history for turn in exchange(question, answer, column)]


def _question_and_answer(row: Row) -> list[Message]:
    if row.has("instances") and row.peek("response") is None:
        return _first_instance(row)
    if isinstance(row.peek("prompt"), list | dict):
        turns = row.take_turns("prompt", "user")
    else:
        parts = [(row.column(field), row.take(field)) for field in ("prompt", "query")]
        turns = [said("user", _joined(parts), row.column("prompt"))]
    if row.peek("response") is None or row.has("chosen") or _lists_two_answers(row):
        return turns
    return turns + row.take_turns("response", "assistant")


def _first_instance(row: Row) -> list[Message]:
    """Self-Instruct keeps a task's inputs and outputs in a list."""
    column = row.column("instances")
    instances = structure_of(row.take("instances"), column)
    if not (isinstance(instances, list) and instances and isinstance(instances[0], dict)):
        raise BadRow(
            "wrong type", f"`{column}` must be a list of objects with `input` and `output`"
        )
    if len(instances) > 1:
        row.notes["further instances left out"] = f"give each of `{column}` a row of its own"
    parts = [(row.column("prompt"), row.take("prompt")), (column, instances[0].get("input"))]
    return exchange(_joined(parts), instances[0].get("output"), column)


def _joined(parts: list[tuple[str, Any]]) -> str:
    texts = (text_of(value, column) for column, value in parts if value is not None)
    return "\n".join(filter(None, texts))


def _lists_two_answers(row: Row) -> bool:
    """LLaMA-Factory once wrote a pair as `"output": [chosen, rejected]`."""
    sides = row.peek("response")
    is_pair = isinstance(sides, list) and len(sides) == 2 and not row.has("messages")
    return is_pair and all(isinstance(side, str) for side in sides)


def _pair(row: Row, turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt, and the chosen and the rejected answer."""
    if not turns and isinstance(row.peek("chosen"), str):
        sides = _sides_of_texts(row)
    else:
        has_answer = bool(turns) and turns[-1]["role"] == "assistant"
        own = [turns.pop()] if has_answer else []  # ms-swift's chosen answer ends the turns
        chosen = own if own and not row.has("chosen") else row.take_turns("chosen", "assistant")
        sides = [chosen, row.take_turns("rejected", "assistant")]

    prompt = max(turns, sides[0][:-1], key=len)
    for side in sides:
        if not side or side[-1]["role"] != "assistant":
            raise BadRow(
                "wrong turn order", "`chosen` and `rejected` must end in an assistant turn"
            )
        if side[:-1] and side[:-1] != prompt[1 - len(side) :]:
            raise BadRow("different prompts", "`chosen` and `rejected` must share one prompt")
    if any(turn not in prompt for turn in turns):
        raise BadRow("different prompts", "`chosen` must repeat the row's prompt, or leave it out")
    return prompt, [side[-1] for side in sides]


def _sides_of_texts(row: Row) -> list[list[Message]]:
    """Two texts with no prompt beside them: what they start with is the prompt."""
    texts = [text_of(row.take(side), row.column(side)) for side in ("chosen", "rejected")]
    if all(_TRANSCRIPT.match(text) for text in texts):
        pieces = [_TRANSCRIPT.split(text)[1:] for text in texts]
        sides = [zip(each[::2], each[1::2], strict=True) for each in pieces]
        turns = [[{"role": role, "content": text} for role, text in side] for side in sides]
        return [row.turns.read(side, "chosen", "user") for side in turns]
    shared = commonprefix(texts)  # noqa: RUF071 (texts, not paths)
    if last_space := re.search(r"\s\S*\Z", shared[-100:]):  # an answer starts at a word
        shared = shared[: len(shared) - len(last_space[0])]
    if not shared.strip():
        raise BadRow("empty prompt", "`chosen` and `rejected` do not start alike; add `prompt`")
    row.notes["prompt taken from the sides"] = f"both start with {shared!r:.80}; or add `prompt`"
    return [exchange(shared, text[len(shared) :].lstrip(), "chosen") for text in texts]


def _with_system(row: Row, turns: list[Message]) -> list[Message]:
    if turns and turns[0]["role"] == "system":
        return turns
    system = row.take("system")
    return turns if is_blank(system) else [said("system", system, row.column("system")), *turns]


def read_label(row: Row, is_expected: bool = False) -> bool | None:
    """In a column that is only called `label`, 0 and 1 are more often classes than verdicts."""
    value = plain_name(str(row.peek("kto_tag")))
    is_explicit = (
        is_expected or row.is_named("kto_tag") or plain_name(row.column("kto_tag")) != "label"
    )
    label = (_LABELS | ({"1": True, "0": False} if is_explicit else {})).get(value)
    if label is not None:
        row.take("kto_tag")
        row.shape += " with a KTO label"
    elif is_explicit and row.has("kto_tag"):
        raise BadRow("wrong type", f"`{row.column('kto_tag')}` must be true or false")
    return label
