"""Recognising a row's format, and reading it as a conversation."""

from dataclasses import dataclass
from typing import Any

from raytune_llm.data.groups import Message

Row = dict[str, Any]

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
# Training a row without these would teach something that it does not say.
_UNSUPPORTED = ("tools", "tool_calls", "reasoning_content", "images", "videos", "audios")


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`; `detail` names field and fix."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


@dataclass(frozen=True)
class Conversation:
    prompt: list[Message]  # it ends with a user turn
    answers: list[Message]  # none, one, or the chosen and the rejected


def read_conversation(row: Any) -> Conversation:
    if not isinstance(row, dict):
        raise BadRow("not an object", "a row must be a JSON object")
    _refuse_unsupported(row)
    turns = _turns(row)
    if row.get("system") and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, _message("system", row["system"], "system"))

    sides = _sides(row)
    if sides:
        chosen, rejected = sides
        if not turns:  # each side is a whole conversation
            turns = chosen[:-1]
        conversation = Conversation(turns, [_last(chosen, turns), _last(rejected, turns)])
    elif turns and turns[-1]["role"] == "assistant":
        conversation = Conversation(turns[:-1], turns[-1:])
    else:
        conversation = Conversation(turns, [])
    check_order(conversation.prompt)
    return conversation


def check_order(prompt: list[Message]) -> None:
    roles = [message["role"] for message in prompt]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if dialogue != ["user", "assistant"] * (len(dialogue) // 2) + ["user"]:
        raise BadRow(
            "wrong turn order",
            f"the turns before the answer are [{', '.join(roles)}]; after an optional system "
            "turn, user and assistant must alternate, from user to user",
        )


def _turns(row: Row) -> list[Message]:
    """Every turn outside `chosen` and `rejected`."""
    for column in ("messages", "conversations"):
        if row.get(column) is not None:
            return _messages(row[column], column, "user")
    if row.get("instruction") is not None:
        return _alpaca_turns(row)
    if row.get("prompt") is not None:
        turns = _messages(row["prompt"], "prompt", "user")
        if row.get("completion") is not None:
            turns += _messages(row["completion"], "completion", "assistant")
        return turns
    if isinstance(row.get("chosen"), list):
        return []
    raise BadRow(
        "unknown columns",
        f"found {', '.join(f'`{column}`' for column in row) or 'no column'}; a row needs "
        "`instruction`, `conversations`, `messages` or `prompt`",
    )


def _alpaca_turns(row: Row) -> list[Message]:
    history = row.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise BadRow("wrong type", "`history` must be a list of [user, assistant] pairs")
    turns = [
        _message(role, text, "history")
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    parts = [_text(row[key], key) for key in ("instruction", "input") if row.get(key) is not None]
    turns.append(_message("user", "\n".join(filter(None, parts)), "instruction"))
    if row.get("output") is not None and not isinstance(row["output"], list):
        turns.append({"role": "assistant", "content": _text(row["output"], "output")})
    return turns


def _sides(row: Row) -> list[list[Message]]:
    """The chosen and the rejected turns of a preference pair, or nothing."""
    if isinstance(row.get("output"), list):
        if len(row["output"]) != 2:
            raise BadRow("wrong type", "a list in `output` must be [chosen, rejected]")
        return [_messages(side, "output", "assistant") for side in row["output"]]
    if row.get("chosen") is None and row.get("rejected") is None:
        return []
    return [_messages(row.get(side), side, "assistant") for side in ("chosen", "rejected")]


def _last(side: list[Message], prompt: list[Message]) -> Message:
    """A side's answer. The side may repeat the prompt before it."""
    earlier = side[:-1]
    if not side or side[-1]["role"] != "assistant":
        raise BadRow("wrong turn order", "`chosen` and `rejected` must end in an assistant turn")
    if earlier and earlier != prompt[-len(earlier) :]:
        raise BadRow("different prompts", "`chosen` and `rejected` must share one prompt")
    return side[-1]


def _messages(value: Any, column: str, role: str) -> list[Message]:
    """A list of turns, one turn, or the text of one turn in the given role."""
    if not isinstance(value, list | dict):
        return [_message(role, value, column)]
    messages = []
    for index, turn in enumerate(value if isinstance(value, list) else [value]):
        field = f"{column}[{index}]"
        if not isinstance(turn, dict):
            raise BadRow("wrong type", f"`{field}` must be an object with a role and a text")
        _refuse_unsupported(turn)
        speaker = turn.get("role", turn.get("from"))
        if not isinstance(speaker, str) or speaker not in _ROLES:
            raise BadRow(
                "unknown role", f"`{field}` has the role {speaker!r}; use {', '.join(_ROLES)}"
            )
        messages.append(_message(_ROLES[speaker], turn.get("content", turn.get("value")), field))
    return messages


def _message(role: str, value: Any, field: str) -> Message:
    text = _text(value, field)
    if role == "user" and not text.strip():
        raise BadRow("empty prompt", f"`{field}` is empty; write the user's turn")
    return {"role": role, "content": text}


def _text(value: Any, field: str) -> str:
    if value is None:
        raise BadRow("missing text", f"`{field}` has no text; add it")
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        raise BadRow("wrong type", f"`{field}` is a {type(value).__name__}; it must be text")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise BadRow("broken text", f"`{field}` holds half of a surrogate pair") from None


def _refuse_unsupported(fields: Row) -> None:
    for name in _UNSUPPORTED:
        if fields.get(name) not in (None, "", "[]", []):
            raise BadRow("unsupported field", f"`{name}` cannot be trained on; remove it")
    if fields.get("loss") is False:
        raise BadRow("unsupported field", "`loss: false` cannot be honoured; remove the turn")
