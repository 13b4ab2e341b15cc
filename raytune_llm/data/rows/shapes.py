"""Recognising a row's format (Alpaca, ShareGPT, messages, ...) and reading it as a conversation."""

import re
import shlex
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from raytune_llm.config.data import fault_in_kwargs
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.rows.columns import listed, plain_name
from raytune_llm.data.rows.content import media_refused, read_tools
from raytune_llm.data.rows.images import listed_images, load_image, looks_like_image, place_images
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.turns import (
    MASK_COLUMNS,
    check_order,
    exchange,
    read_weight,
    text_message,
    weight_of,
    without_marks,
)
from raytune_llm.data.rows.values import is_blank, number_of, structure_of, text_of
from raytune_llm.errors import BadRow

_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # as HH-RLHF writes a dialogue
_LABELS: dict[float | None, bool] = {1.0: True, 0.0: False, -1.0: False}


@dataclass
class Conversation:
    prompt: list[Message] = field(default_factory=list)
    answers: list[Message] = field(default_factory=list)  # none, one, or chosen and rejected
    tools: list[Tool] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    text: str | None = None  # plain text, in place of all those
    text_weight: float = 1.0
    is_desirable: bool | None = None  # KTO's label


def read_conversation(row: Row) -> Conversation:
    for media in ("videos", "audios"):
        if row.has(media) and row.peek(media) != "[]":
            raise media_refused(media.removesuffix("s"), row.column(media))
    if not row.turns.allows_empty_prompt and (text := _plain_text(row)) is not None:
        _refuse_images(row)
        row.shape = "text"
        return Conversation(text=text, is_desirable=read_label(row))

    turns = _turns(row)
    if [turn["role"] for turn in turns] == ["assistant"] and not row.has("rejected"):
        _refuse_images(row)
        row.shape = "text"  # as ms-swift writes it
        return Conversation(
            text=turns[0]["content"], text_weight=weight_of(turns[0]), is_desirable=read_label(row)
        )
    if row.has("chosen") or row.has("rejected"):
        turns, answers = _pair(row, turns)
    elif _lists_two_answers(row):
        answers = [
            text_message("assistant", side, row.column("response")) for side in row.take("response")
        ]
    else:
        answers = [turns.pop()] if turns and turns[-1]["role"] == "assistant" else []

    label = read_label(row, has_answer=len(answers) == 1)
    conversation = Conversation(_with_system(row, turns), answers, is_desirable=label)
    conversation.tools = read_tools(row.take("tools"), row.column("tools"))
    conversation.template_kwargs = _template_kwargs(row)
    check_order(conversation.prompt)
    if all(turn["role"] != "user" for turn in turns):
        raise BadRow("empty prompt", "no turn before the answer is the user's; write one")
    conversation.prompt = _with_images(row, conversation)
    row.has_images = any("images" in message for message in conversation.prompt)
    if not (row.has_images or row.is_named("images")):
        _note_unread_images(row)
    row.shape += " pair" * (len(answers) == 2) + " with tools" * bool(conversation.tools)
    return conversation


def read_single_answer(row: Row) -> Conversation:
    """For a stage that trains one answer. Prefers a row's own to its pair, as in UltraFeedback."""
    if row.has("rejected") and _has_own_answer(row):
        row.ignore("chosen")
        row.ignore("rejected")
    return read_conversation(row)


def read_text(row: Row) -> Conversation:
    """For pre-training. dataset_info.json may give its text as a prompt with no response."""
    _refuse_images(row)
    conversation = read_conversation(row)
    if row.has_images:
        raise _image_in_text()
    if conversation.text is None and row.is_named("prompt") and not conversation.answers:
        row.shape = "text"
        return Conversation(text=conversation.prompt[-1]["content"])
    return conversation


def read_margin(row: Row) -> float:
    value = row.take("margin")
    if (margin := 0.0 if is_blank(value) else number_of(value)) is None:
        raise BadRow("wrong type", f"`{row.column('margin')}` must be a number, such as 0.5")
    return margin


def _listed_images(row: Row) -> list[Any]:
    return listed_images(row.take("images"), row.column("images"))


def _with_images(row: Row, conversation: Conversation) -> list[Message]:
    """The prompt, with the images of the row's own column."""
    column, entries = row.column("images"), _listed_images(row)
    if listed_images(row.cells.get("rejected_images"), "rejected_images") not in ([], entries):
        raise BadRow("different prompts", "a pair shares its images; remove `rejected_images`")
    images = [load_image(entry, column, row.access) for entry in entries]
    messages = place_images(conversation.prompt + conversation.answers[:1], images, column)
    return messages[: len(conversation.prompt)]


def _note_unread_images(row: Row) -> None:
    for name, cell in row.cells.items():
        if looks_like_image(cell) and name in row.unread:
            flag = f"--columns.images {shlex.quote(name[:40])}"
            row.notes["image not shown"] = f"if the model should see `{name:.40}`, give {flag}"


def _refuse_images(row: Row) -> None:
    if _listed_images(row):
        raise _image_in_text()


def _image_in_text() -> BadRow:
    return BadRow(
        "image in plain text",
        "only a conversation can show images, and `pt` takes none; write a prompt and a response "
        "for `sft`, or give --columns.images '' to train on the text alone",
    )


def _template_kwargs(row: Row) -> dict[str, Any]:
    """Without nulls, which a table gives a row for the keys that only other rows have."""
    value, column = row.take("chat_template_kwargs"), row.column("chat_template_kwargs")
    if is_blank(value) or is_blank(value := structure_of(value, column)):
        return {}
    if not isinstance(value, dict):
        raise BadRow("wrong type", f'`{column}` must be an object, such as {{"key": "value"}}')
    if fault := fault_in_kwargs(value):
        raise BadRow("bad `chat_template_kwargs`", fault)
    return {key: item for key, item in value.items() if item is not None}


def _has_own_answer(row: Row) -> bool:
    if row.has("messages"):
        return [turn["role"] for turn in _messages(row)[-1:]] == ["assistant"]
    return row.has("response") and row.has("prompt")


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
        row.shape = "messages" if plain_name(row.column("messages")) == "messages" else "sharegpt"
        return _messages(row)
    if row.peek("prompt") is not None or row.peek("query") is not None:
        is_alpaca = plain_name(row.column("prompt")) == "instruction"
        row.shape = "alpaca" if is_alpaca else "prompt and response"
        return _history(row) + _question_and_answer(row)
    if row.turns.allows_empty_prompt:
        row.shape = "no prompt"
        return [{"role": "user", "content": ""}]
    lacks_prompt = isinstance(row.peek("chosen"), str) and row.column("prompt") in row.names
    if row.has("chosen") and not lacks_prompt:
        row.shape = "whole conversations"
        return []
    for empty in ("messages", "prompt"):
        if row.column(empty) in row.names:
            raise BadRow("empty prompt", f"`{row.column(empty)}` is empty; write the user's turn")
    lists = (cell for cell in row.cells.values() if isinstance(cell, list) and cell)
    if any(isinstance(cell[0], dict) for cell in lists):
        flags = row.flags_for("messages")
    else:
        flags = row.flags_for(*(["text"] if len(row.cells) == 1 else ["prompt", "response"]))
    raise BadRow(
        "unknown columns",
        f"found {listed(row.names)}; a row needs `instruction`, `prompt`, `messages`, "
        "`conversations` or `text`, or name yours in `columns`, as in "
        + (flags or "--columns.prompt NAME --columns.response NAME"),
    )


def _messages(row: Row) -> list[Message]:
    column = row.column("messages")
    turns = row.turns.read(structure_of(row.take("messages"), column), column, "user")
    # A column may list the masks, one for each turn or one for each answer.
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    for key in MASK_COLUMNS:
        if isinstance(masks := row.cells.get(key), list) and masks:
            masked = turns if len(masks) == len(turns) else answers
            if len(masks) != len(masked):
                raise BadRow("wrong type", f"`{key}` must have one value for each of `{column}`")
            for turn, mask in zip(masked, row.take_column(key), strict=True):
                turn |= read_weight({"weight": turn.get("weight"), key: mask}, None, column)
    return turns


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
        return _instance(row)
    if isinstance(row.peek("prompt"), list | dict):
        turns = row.take_turns("prompt", "user")
    else:
        turns = [row.turns.text("user", _question(row), row.column("prompt"))]
    if row.peek("response") is None or row.has("chosen") or _lists_two_answers(row):
        return turns
    # A row that sets its prompt apart does not have the answers in it trained.
    context = [turn | {"is_context": True} for turn in turns]
    return context + row.take_turns("response", "assistant")


def _question(row: Row) -> str:
    """The user's turn, from all the columns that hold some of it."""
    prompt, query = (_joined([(row.column(f), row.take(f))]) for f in ("prompt", "query"))
    is_general = plain_name(row.column("prompt")) == "instruction" or row.is_named("question")
    extra = [_text_beside(row, "context"), _text_beside(row, "question") if is_general else ""]
    # Some datasets have a finished prompt beside the columns that it was made from.
    extra = [text for text in extra if text.strip() not in prompt and text.strip() not in query]
    return "\n".join(filter(None, [prompt, *extra, query]))


def _text_beside(row: Row, field: str) -> str:
    """A text, or a list of them. Any other value is metadata, unless its column was named."""
    texts = value if isinstance(value := row.peek(field), list) else [value]
    if not (row.is_named(field) or all(isinstance(text, str) for text in texts)):
        return ""
    row.take(field)
    return _joined([(row.column(field), text) for text in texts])


def _instance(row: Row) -> list[Message]:
    """A Self-Instruct row. `Source` has already divided it into rows of one instance."""
    column = row.column("instances")
    instances = structure_of(row.take("instances"), column)
    if not (isinstance(instances, list) and instances and isinstance(instances[0], dict)):
        raise BadRow(
            "wrong type", f"`{column}` must be a list of objects with `input` and `output`"
        )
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
    if hint := row.suggest("rejected") or ("" if _has_own_answer(row) else row.suggest("chosen")):
        raise BadRow("missing text", f"a pair needs `chosen` and `rejected`{hint}")
    if not turns and isinstance(row.peek("chosen"), str):
        sides = _sides_of_texts(row)
    else:
        has_answer = bool(turns) and turns[-1]["role"] == "assistant"
        own = [turns.pop()] if has_answer else []  # ms-swift's chosen answer ends the turns
        chosen = own if own and not row.has("chosen") else row.take_turns("chosen", "assistant")
        sides = [chosen, row.take_turns("rejected", "assistant")]

    turns = without_marks(turns)  # nothing in a pair's prompt is trained
    sides = [without_marks(side[:-1]) + side[-1:] for side in sides]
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
    return (
        turns
        if is_blank(system)
        else [text_message("system", system, row.column("system")), *turns]
    )


def read_label(row: Row, has_answer: bool = False) -> bool | None:
    """KTO's label. Beside plain text, 0 and 1 in a column named only `label` are classes."""
    value = row.peek("kto_tag")
    word = plain_name(str(value))
    is_explicit = row.is_named("kto_tag") or plain_name(row.column("kto_tag")) != "label"
    label = None
    if is_explicit or has_answer or word in ("true", "false"):
        label = _LABELS.get(number_of(value))
    if is_explicit and label is None and row.has("kto_tag"):
        raise wrong_label(row)
    if label is not None:
        row.take("kto_tag")
        row.shape += " with a KTO label"
    return label


def wrong_label(row: Row) -> BadRow:
    return BadRow("wrong type", f"`{row.column('kto_tag')}` must be true or false, or 1 or 0")
