"""Reading turns in any dataset's format as OpenAI-style messages, with their loss weights."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from raytune_llm.data.groups import Message
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import IMAGE_MARK
from raytune_llm.data.rows.columns import SPEAKER_TAGS, plain_name
from raytune_llm.data.rows.content import (
    REASONING_KEYS,
    are_parts,
    is_result,
    media_refused,
    read_calls,
    read_content,
)
from raytune_llm.data.rows.images import (
    held_by,
    in_answer,
    listed_images,
    load_image,
    mismatch,
    with_images,
)
from raytune_llm.data.rows.values import first_of, is_blank, number_of, text_of
from raytune_llm.errors import BadRow, some_of

_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt gpt4 gpt-4 model ai bot chatbot bard bing claude",
    "call": "function_call function-call tool_call",
    "tool": "tool observation environment function ipython tool_response tool_result "
    "function_response function-response",
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers.split()}
_IMAGE_KEYS = ("images", "image")
_REFUSED_KEYS = ("audio", "audios", "video", "videos")
_WHOLE_IMAGES_ONLY = ImageAccess()

MAX_TURNS = 1000


# With each of these, 0 or false masks the turn. The first are clear enough to name a column too.
MASK_COLUMNS = ("loss_mask", "step_loss_mask", "loss_scale", "loss_weight", "trainable")
WEIGHT_KEYS = (*MASK_COLUMNS, "loss", "weight", "train", "training")
_KEYS = frozenset((*WEIGHT_KEYS, "mask", "masked"))
_SPAN_KEYS = ("train_detail", "training_detail")  # Axolotl's masks for stretches of a text


@dataclass(frozen=True)
class TurnReader:
    tags: dict[str, str]
    access: ImageAccess = _WHOLE_IMAGES_ONLY
    # Whether a typed part may only mark a place. Its image is then None, for `place_images`.
    has_listed_images: bool = False
    allows_empty_prompt: bool = False  # an environment's `reset` will write it

    @cached_property
    def _roles(self) -> dict[str, str]:
        tagged = {self.tags[tag]: role for tag, role in SPEAKER_TAGS.items() if tag in self.tags}
        return _ROLES | {plain_name(speaker): role for speaker, role in tagged.items()}

    def read(self, value: Any, column: str, role: str) -> list[Message]:
        """A list of turns, one turn, or the text of one turn in the given role."""
        if not isinstance(value, list | dict):
            return [text_message(role, value, column)]
        messages: list[Message] = []
        for index, turn in enumerate(value if isinstance(value, list) else [value]):
            field = f"{column}[{index}]"
            if not isinstance(turn, dict):
                raise BadRow("wrong type", f"`{field}` must be an object with a role and a text")
            if media := [key for key in _REFUSED_KEYS if not is_blank(turn.get(key))]:
                raise media_refused(media[0].removesuffix("s"), f"{field}.{media[0]}")
            if "human" in turn:  # ms-swift's pair of turns
                if not is_blank(turn.get("system")):
                    messages.append(text_message("system", turn["system"], field))
                question, answer = exchange(turn.get("human"), turn.get("assistant"), field)
                question = with_images(question, self._images(turn, [], field), field)
                messages += [question, answer | read_weight(turn, None, field)]
            else:
                self._add(messages, turn, field)
        return messages

    def text(self, role: str, value: Any, field: str) -> Message:
        if self.allows_empty_prompt and is_blank(value):
            return {"role": role, "content": value if isinstance(value, str) else ""}
        return text_message(role, value, field)

    def _add(self, messages: list[Message], turn: dict[str, Any], field: str) -> None:
        role = self._role(turn, field)
        content = first_of(turn, self.tags.get("content_tag"), "content", "value", "text")
        weight = read_weight(turn, content, field)
        if role in ("call", "assistant") and _own_images(turn, field):
            raise in_answer(field)
        if role == "call":
            answer = _answer(turn | {"tool_calls": content}, "", field) | weight
            if messages and messages[-1]["role"] == "assistant":  # one turn, written as several
                answer = joined_turns(messages.pop(), answer)
            messages.append(answer)
        elif role == "assistant":
            messages.append(_answer(turn, content, field) | weight)
        elif isinstance(content, list) and any(map(is_result, content)):  # as Anthropic has them
            for part in filter(is_result, content):
                link = {"tool_call_id": part.get("tool_use_id")}
                result = first_of(part, "content", "value")
                messages.append(self._result(link | part, result, field))
            others = [part for part in content if not is_result(part)]
            if others or _own_images(turn, field):
                messages.append(self._message(role, turn, others, field) | weight)
        elif role == "tool":
            messages.append(self._result(turn, content, field) | weight)
        else:
            messages.append(self._message(role, turn, content, field) | weight)

    def _result(self, turn: dict[str, Any], content: Any, field: str) -> Message:
        if isinstance(content, list | dict) and not are_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        links = {k: text_of(turn[k], field) for k in ("name", "tool_call_id") if turn.get(k)}
        return self._message("tool", turn, content, field) | links

    def _message(self, role: str, turn: dict[str, Any], content: Any, field: str) -> Message:
        """A turn that is not the assistant's."""
        parts = read_content(content, field)
        if parts.reasoning or parts.calls:
            raise BadRow(
                "wrong type", f"`{field}` has reasoning or a call; make it an assistant turn"
            )
        if not (images := self._images(turn, parts.images, field)):
            return self.text(role, parts.text, field)
        text = "" if parts.text is None else text_of(parts.text, field)
        return with_images({"role": role, "content": text}, images, field)

    def _images(self, turn: dict[str, Any], parts: list[Any], field: str) -> list[Any]:
        """Those of the typed parts, and those that the turn lists beside its content."""
        own, places = _own_images(turn, field), sum(held_by(part) is None for part in parts)
        is_left_to_row = self.has_listed_images and not own
        if parts and len(own) != places and not is_left_to_row:
            raise mismatch(field, len(own) + len(parts) - places, len(parts))
        listed = iter(own)
        entries = [next(listed, None) if held_by(part) is None else part for part in parts] or own
        return [None if each is None else load_image(each, field, self.access) for each in entries]

    def _role(self, turn: dict[str, Any], field: str) -> str:
        speaker = first_of(turn, self.tags.get("role_tag"), "role", "from", "speaker")
        if speaker is None:
            found = some_of([f"`{key:.40}`" for key in turn]) or "no key"
            raise BadRow("wrong type", f"`{field}` has {found}; a turn needs `role` and `content`")
        if not isinstance(speaker, str) or plain_name(speaker) not in self._roles:
            raise BadRow(
                "unknown role",
                f"`{field}` has the role {speaker!r:.80}; use system, user, assistant or tool",
            )
        return self._roles[plain_name(speaker)]


def text_message(role: str, value: Any, field: str) -> Message:
    text = text_of(value, field)
    if role == "user" and not text.strip():
        raise BadRow("empty prompt", f"`{field}` is empty; write the user's turn")
    return {"role": role, "content": text}


def exchange(question: Any, answer: Any, field: str) -> list[Message]:
    return [text_message("user", question, field), text_message("assistant", answer, field)]


def joined_turns(earlier: Message, later: Message) -> Message:
    """Merges two consecutive turns of one role."""
    if "tool_calls" in earlier and later["content"]:
        raise BadRow("wrong turn order", "an answer follows a tool call; add the tool's result")
    marks = {(weight_of(turn), turn.get("is_context")) for turn in (earlier, later)}
    if later["role"] == "assistant" and len(marks) > 1:
        raise BadRow(
            "partly trained turn", "two answers in a row make one turn; train both or neither"
        )
    joined = later | earlier
    for key in ("content", "reasoning_content"):
        if earlier.get(key) and later.get(key):
            joined[key] = f"{earlier[key]}\n\n{later[key]}"
        elif later.get(key):
            joined[key] = later[key]
    if calls := earlier.get("tool_calls", []) + later.get("tool_calls", []):
        joined["tool_calls"] = calls
    if images := earlier.get("images", []) + later.get("images", []):
        if (count := joined["content"].count(IMAGE_MARK)) != len(images):
            raise mismatch(f"{later['role']} turns in a row", len(images), count)
        joined["images"] = images
    return joined


def without_marks(messages: list[Message]) -> list[Message]:
    """The messages without their training annotations, `weight` and `is_context`."""
    marks = ("weight", "is_context")
    return [{key: value for key, value in each.items() if key not in marks} for each in messages]


def check_order(prompt: list[Message]) -> None:
    """Allows any order of roles, except a tool result that follows no possible call."""
    if len(prompt) >= MAX_TURNS:
        raise BadRow("too many turns", f"it has more than {MAX_TURNS:,} turns; divide it")
    roles = ["the start", *(message["role"] for message in prompt)]
    for number, (earlier, role) in enumerate(pairwise(roles), 1):
        if role == "tool" and earlier not in ("assistant", "tool"):
            raise BadRow(
                "wrong turn order",
                f"turn {number} is tool, after {earlier}; a result must follow its call",
            )


def _answer(turn: dict[str, Any], content: Any, field: str) -> Message:
    calls = read_calls(first_of(turn, "tool_calls", "function_call"), f"{field}.tool_calls")
    parts = read_content("" if calls and content is None else content, field)
    if parts.images:
        raise in_answer(field)
    message = text_message("assistant", parts.text, field)
    if not is_blank(reasoning := parts.reasoning or first_of(turn, *REASONING_KEYS)):
        message["reasoning_content"] = text_of(reasoning, f"{field}.reasoning_content")
    if calls := calls + [call for call in parts.calls if call not in calls]:
        message["tool_calls"] = calls
    return message


def _own_images(turn: dict[str, Any], field: str) -> list[Any]:
    found = (listed_images(turn[key], f"{field}.{key}") for key in _IMAGE_KEYS if key in turn)
    return next(filter(None, found), [])


def read_weight(turn: dict[str, Any], content: Any, field: str) -> dict[str, float]:
    """The `weight` key of the turn's message, if the turn or its typed parts give one."""
    if any(not is_blank(turn.get(key)) for key in _SPAN_KEYS):
        raise _partly_masked(field)
    of_parts = {_weight(part, field) for part in content} if are_parts(content) else set()
    own = _weight(turn, field)
    weights = {own if weight is None else weight for weight in of_parts} or {own}
    if weights == {None}:
        return {}
    first, *others = {1.0 if weight is None else weight for weight in weights}
    if others:
        raise _partly_masked(field)
    return {"weight": first}


def weight_of(message: Message) -> float:
    return message.get("weight", 1.0)


def _partly_masked(field: str) -> BadRow:
    return BadRow("partly trained turn", f"`{field}` masks some of its text; mask all or none")


def _weight(turn: dict[str, Any], field: str) -> float | None:
    """The product of the turn's weight keys, so any of them can mask it. None if it has none."""
    if _KEYS.isdisjoint(turn):
        return None
    if number_of(turn.get("mask")) is not None:
        raise BadRow(
            "ambiguous mask",
            f"`{field}.mask` has opposite meanings in different datasets; call it `loss_mask` if 1 "
            "means trained, or `masked` if it means not trained",
        )
    weight = None
    for key in (*WEIGHT_KEYS, "masked"):
        if is_blank(turn.get(key)):
            continue
        if (number := number_of(turn[key])) is None or number < 0:
            raise BadRow("wrong type", f"`{field}.{key}` must be true, false or a number from 0")
        factor = float(not number) if key == "masked" else number  # torchtune's
        weight = factor if weight is None else weight * factor
    return weight
