"""The fields of a request that change its prompt, as vLLM defines them."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from raytune_llm.data.chat.response_template import ReplyFormat
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.images.tokens import has_images
from raytune_llm.errors import UserError
from raytune_llm.openai_api.schema import Sampling

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_NAMES_NO_EFFORT = re.compile(r"""["']none["']""")


def effort_kwargs(effort: str | None, template: ChatTemplate) -> dict[str, Any]:
    """`reasoning_effort` as the template's variables: its own levels, and its on-off switch."""
    if effort is None:
        return {}
    read = template.variables
    kwargs: dict[str, Any] = {key: effort != "none" for key in _THINKING_SWITCHES if key in read}
    if "reasoning_effort" in read and (effort != "none" or _NAMES_NO_EFFORT.search(template.jinja)):
        kwargs["reasoning_effort"] = effort
    if not kwargs:
        raise UserError(
            f"The chat template has no setting for `reasoning_effort: {effort}`. Leave it out."
        )
    return kwargs


def render_unfinished(
    template: ChatTemplate, messages: list[Message], tools: Sequence[Tool]
) -> str:
    """The rendering up to the end of the last message's text, for `continue_final_message`."""
    *earlier, last = messages
    if last.get("tool_calls"):
        raise UserError("`continue_final_message` cannot continue a turn with tool calls.")
    mark = uuid.uuid4().hex
    marked = last | {"content": f"{last['content']}{mark} "}
    text, found, rest = template.render([*earlier, marked], tools).rpartition(mark)
    if not found:
        raise UserError("`continue_final_message` needs a template that shows the last message.")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims its turns


def open_thought(format: ReplyFormat, text: str) -> str:
    """The marker of reasoning that the unfinished text starts with and does not close, or ""."""
    thoughts = format.thoughts.items()
    return next((a for a, z in thoughts if text.lstrip().startswith(a) and z not in text), "")


def with_special_tokens(ids: list[int], template: ChatTemplate) -> list[int]:
    """Between the tokens that the tokenizer itself adds to a text. A BOS is never doubled."""
    probe = template.tokenizer.encode("a")
    own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    before, after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
    return ([] if ids[: len(before)] == before else before) + ids + after


def truncated(ids: list[int], body: Sampling, positions: int | None, room: int) -> list[int]:
    """Applies `truncate_prompt_tokens`. Its -1 leaves `room` for the completion."""
    if (count := body.truncate_prompt_tokens) == -1:
        count = positions and positions - max(room, 1)
        if count is not None and count < 1:
            raise UserError("`max_tokens` leaves no room for a prompt. Lower it.")
    if count is None or len(ids) <= count:
        return ids
    if has_images(ids):
        raise UserError("`truncate_prompt_tokens` cannot cut a prompt with images. Shorten it.")
    return ids[-count:] if body.truncation_side == "left" else ids[:count]
