"""Finding a chat template's capabilities by rendering a few made-up conversations."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from raytune_llm.data.chat import patches
from raytune_llm.data.chat.capabilities import Capabilities
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.thoughts import ThoughtFormat
from raytune_llm.data.groups import Call, Message, Tool
from raytune_llm.errors import BadRow

# Words that no template has in its own text.
QUESTION: Message = {"role": "user", "content": "Quokka"}
ANSWER: Message = {"role": "assistant", "content": "Axolotl"}
_SYSTEM: Message = {"role": "system", "content": "Skink"}
_FOLLOW_UP: Message = {"role": "user", "content": "Numbat"}
_RESULT: Message = {"role": "tool", "content": "Remora"}
REASONED = ANSWER | {"reasoning_content": "Tapir"}

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_LAST_TAG = re.compile(rf"(?:{_TAG})[^<>\[\]]*\Z")
# For a template that never writes reasoning, but opens it in a prompt or cuts it out of a turn.
_THINK_TAG = re.compile(r"</?([\w:]*(?:think|thought)\w*)>")
_OTHER_THOUGHTS = (
    ThoughtFormat("<|channel>thought\n", "\n<channel|>", "<channel|>"),
    ThoughtFormat("[THINK]", "[/THINK]", "[/THINK]"),
)


def _call(name: str) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": {"key": "Vole"}}}


_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_call("civet")]}
_CALLS = _CALL | {"tool_calls": [_call("civet"), _call("dugong")]}
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "egret",
        "description": "A bird.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def writes_text(template: ChatTemplate) -> bool:
    text = _try(template, [QUESTION, ANSWER])
    return QUESTION["content"] in text and ANSWER["content"] in text


def writes_system(template: ChatTemplate) -> bool:
    return _SYSTEM["content"] in _try(template, [_SYSTEM, QUESTION], add_generation_prompt=True)


def writes_images(template: ChatTemplate) -> bool:
    """Whether it reads typed parts, and writes something for an image."""
    text, image = {"type": "text", "text": QUESTION["content"]}, {"type": "image"}
    plain, showing = (_try(template, [QUESTION | {"content": c}]) for c in ([text], [image, text]))
    return QUESTION["content"] in showing and showing != plain and str(image) not in showing


def find_think_prefix(template: ChatTemplate) -> str:
    """What ends a generation prompt and is missing from a finished turn, such as `<think>`."""
    prompt, finished = template.render([QUESTION], add_generation_prompt=True), _finished(template)
    before = finished.rpartition(ANSWER["content"])[0]
    return prompt[len(before) :] if prompt.startswith(before) else ""


def asks_again(template: ChatTemplate) -> bool:
    """Whether a generation prompt follows the last answer, though none was asked for."""
    after = _finished(template).rpartition(ANSWER["content"])[2]
    return bool(template.decode(template.encode(after)).strip()) and after.endswith(
        template.generation_prompt
    )


def closes_otherwise(template: ChatTemplate) -> bool:
    """Whether a finished turn has an empty thought that is not the one which its prompt opens."""
    prompt = template.render([QUESTION], add_generation_prompt=True)
    is_continued = _finished(template).startswith(prompt) or find_think_prefix(template)
    return template.capabilities.thought.is_open(prompt) and not is_continued


def with_capabilities(template: ChatTemplate) -> ChatTemplate:
    """The template with its capabilities and stop tokens filled in."""
    _finished(template)
    template = replace(template, capabilities=_with_tools(template))
    capabilities = replace(template.capabilities, thought=_thought_format(template))
    template = replace(template, capabilities=capabilities)
    template = replace(template, capabilities=_with_orders(template))
    template = replace(template, capabilities=_with_texts_before_call(template))
    stop = _stop(template)
    if stop is None:
        stop = template.eos_id
    call_stop = None if capabilities.default_calls else _call_stop(template, stop)
    stops = (stop,) if call_stop is None else (stop, call_stop)
    return replace(template, stop_ids=stops, call_stop_id=call_stop)


def _finished(template: ChatTemplate) -> str:
    text = template.render([QUESTION, ANSWER])
    if QUESTION["content"] not in text or ANSWER["content"] not in text:
        raise BadRow("refused by the template", "it does not write the text of each turn")
    return text


def _try(
    template: ChatTemplate,
    messages: list[Message],
    tools: Sequence[Tool] = (),
    add_generation_prompt: bool = False,
) -> str:
    with suppress(BadRow):
        return template.render(messages, tools, add_generation_prompt=add_generation_prompt)
    return ""


def _thought_format(template: ChatTemplate) -> ThoughtFormat:
    """As the template writes reasoning, with thinking on."""
    as_given = replace(template.capabilities, thought=ThoughtFormat(is_native=True))
    template = replace(template, capabilities=as_given).with_kwargs({"enable_thinking": True})
    word = REASONED["reasoning_content"]

    def after_question(*answer: Message) -> str:
        text = _try(template, [QUESTION, *answer], add_generation_prompt=not answer)
        return text.rpartition(QUESTION["content"])[2]

    prompt = after_question()
    before, is_written, after = after_question(REASONED).partition(word)
    closing = after.partition(ANSWER["content"])[0]
    beyond = before.removeprefix(prompt) if before.startswith(prompt) else ""
    opening = beyond if beyond.strip() else "".join(_LAST_TAG.findall(before))
    if is_written and opening and closing.strip():
        tag = re.findall(_TAG, closing)[:1]
        # In gpt-oss's format, a thought's first closing tag ends a question too.
        end = tag[0] if tag and not prompt.lstrip().startswith(tag[0]) else closing.strip()
        return ThoughtFormat(opening, closing, end, is_native=True)

    found = _named_thought(prompt) or _named_thought(
        patches.edit_default_system(template.jinja, lambda _: "")
    )
    found = found or ThoughtFormat()
    if found.is_open(prompt):
        found = replace(found, opening=prompt[prompt.rindex(found.start) :])
    # A finished turn may still show how an empty thought is closed.
    _, end, rest = after_question(ANSWER).partition(ANSWER["content"])[0].partition(found.end)
    return replace(found, closing=end + rest) if end else found


def _named_thought(text: str) -> ThoughtFormat | None:
    if known := next((each for each in _OTHER_THOUGHTS if each.end in text), None):
        return known
    if not (tag := _THINK_TAG.search(text)):
        return None
    return ThoughtFormat(f"<{tag[1]}>\n", f"\n</{tag[1]}>\n\n", f"</{tag[1]}>")


def _with_tools(template: ChatTemplate) -> Capabilities:
    lists_tools = "egret" in _try(template, [QUESTION], [_TOOL], add_generation_prompt=True)
    found = Capabilities(default_list=not lists_tools)
    for short_ids, text_arguments in product((False, True), repeat=2):
        tried = Capabilities(short_ids=short_ids, text_arguments=text_arguments)
        candidate = replace(template, capabilities=tried)
        text = _try(candidate, [QUESTION, _CALL, _RESULT], [_TOOL], add_generation_prompt=True)
        if all(word in text for word in ("civet", "Vole", _RESULT["content"])):
            parallel = "dugong" in _try(candidate, [QUESTION, _CALLS], [_TOOL])
            return replace(
                found, short_ids=short_ids, text_arguments=text_arguments, parallel_calls=parallel
            )
    return replace(found, default_calls=True, parallel_calls=True)


def _with_texts_before_call(template: ChatTemplate) -> Capabilities:
    """gpt-oss may write both reasoning and content before a call, which its template refuses."""
    is_refused = not _try(template, [QUESTION, _CALL | REASONED], [_TOOL])
    return replace(template.capabilities, one_text_before_call=is_refused)


def _with_orders(template: ChatTemplate) -> Capabilities:
    """A template may refuse turns that do not alternate, leave some out, or mistake their role."""

    def written(*messages: Message) -> str:
        text = _try(template, list(messages), add_generation_prompt=True)
        return text if all(message["content"] in text for message in messages) else ""

    def after(message: Message, text: str) -> str:
        return text.partition(message["content"])[2]

    repeated = written(QUESTION, _FOLLOW_UP, ANSWER, ANSWER | {"content": "Okapi"}, QUESTION)
    later_system = _SYSTEM | {"content": "Gecko"}
    suffix = after(QUESTION, written(QUESTION))  # some formats have it inside each user turn
    usual = after(ANSWER, written(QUESTION, ANSWER, _FOLLOW_UP))
    openings = (after(ANSWER, written(*start, ANSWER, _FOLLOW_UP)) for start in ([], [_SYSTEM]))
    stray = _try(template, [QUESTION, ANSWER, _RESULT], add_generation_prompt=True)
    return replace(
        template.capabilities,
        skips_stray_results=bool(stray) and _RESULT["content"] not in stray,
        repeats_roles=not after(QUESTION, repeated).startswith(suffix) and bool(repeated),
        assistant_first=bool(usual) and all(opening == usual for opening in openings),
        later_system=bool(written(_SYSTEM, QUESTION, ANSWER, later_system, _FOLLOW_UP)),
    )


def _added_tokens(template: ChatTemplate, text: str) -> list[int]:
    added = template.tokenizer.get_added_tokens_decoder()
    return [id for id in template.encode(text) if id in added and added[id].content.strip()]


def _after_answer(template: ChatTemplate) -> list[int]:
    return _added_tokens(template, _finished(template).rpartition(ANSWER["content"])[2])


def _stop(template: ChatTemplate) -> int | None:
    """The first added token that follows an answer, and does not follow a thought as well.

    In GLM's format it starts the next turn.
    """
    inside = _added_tokens(template, template.capabilities.thought.closing)
    written = _after_answer(template)
    written = [id for id in written if id not in inside] or written
    return written[0] if written else _next_turn(template, ANSWER, ANSWER["content"], QUESTION)


def _next_turn(template: ChatTemplate, answer: Message, word: str, then: Message) -> int | None:
    """The added token that directly follows an answer whose last word is given."""
    end = template.render([QUESTION, answer]).rpartition(word)[2]
    longer = _try(template, [QUESTION, answer, then], add_generation_prompt=True)
    follows = longer.rpartition(word)[2].removeprefix(end)
    first = _added_tokens(template, follows)[:1]
    is_next = first and follows.startswith(template.id_to_token(first[0]))
    return first[0] if is_next else None


def _call_stop(template: ChatTemplate, stop: int) -> int | None:
    """The token that ends a tool call, where the one that ends an answer does not."""
    written = _added_tokens(template, template.render([QUESTION, _CALL]).rpartition("Vole")[2])
    if stop in written:
        return None
    if _after_answer(template):
        return written[-1] if written else None
    return _next_turn(template, _CALL, "Vole", _RESULT)
