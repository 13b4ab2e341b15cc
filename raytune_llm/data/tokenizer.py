"""Building a ChatTemplate from a model's files, and writing it back.

Whatever we add to the model's format goes into the Jinja text itself. The saved template then
gives plain transformers the ids that were trained.
"""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import transformers

from raytune_llm.data.rows import BadRow
from raytune_llm.data.template import ChatTemplate
from raytune_llm.errors import UserError, first_line

log = logging.getLogger(__name__)

_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}


def load_tokenizer(origin: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"Cannot load the tokenizer of {origin}: {first_line(error)}") from None
    # Without tokenizer files, transformers makes one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{origin} has no tokenizer files. Save the model's tokenizer beside it.")
    return tokenizer


def load_template(origin: str, default_system: str | None = None) -> ChatTemplate:
    tokenizer = load_tokenizer(origin)
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise UserError(f"{origin} needs a tokenizer.json with an end-of-sequence token.")
    if tokenizer.chat_template:
        jinja = tokenizer.get_chat_template()
    else:
        log.warning("%s has no chat template, so it gets `default` (Human: / Assistant:).", origin)
        jinja = resources.files("raytune_llm.data").joinpath("templates/default.jinja").read_text()
    if default_system is not None:
        jinja = _system_prelude(default_system) + jinja

    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    template = ChatTemplate(origin, backend, jinja, tokenizer.special_tokens_map, stop_ids=())
    try:
        if _lacks_bos(template, tokenizer):
            template = replace(template, jinja="{{ bos_token }}" + jinja)
        stops = [*_end_of_turn(template), tokenizer.eos_token_id, *_configured_stops(origin)]
    except BadRow as error:
        raise UserError(f"The chat template of {origin} fails: {error.detail}") from None
    return replace(template, stop_ids=tuple(dict.fromkeys(stops)))


def save_template(template: ChatTemplate, folder: Path, pad_id: int | None = None) -> None:
    tokenizer = load_tokenizer(template.origin)
    tokenizer.chat_template = template.jinja
    if pad_id is not None:
        tokenizer.pad_token_id = pad_id
    tokenizer.save_pretrained(folder)


def _system_prelude(text: str) -> str:
    # A JSON string is also a Jinja string, so the text cannot become template code.
    system = json.dumps({"role": "system", "content": text}, ensure_ascii=False)
    return (
        '{% if messages[0]["role"] != "system" %}'
        f"{{% set messages = [{system}] + messages %}}"
        "{% endif +%}"
    )


def _lacks_bos(template: ChatTemplate, tokenizer: Any) -> bool:
    """Whether the tokenizer would start a text with BOS and the template does not."""
    bos = [tokenizer.bos_token_id]
    return tokenizer.encode("a")[:1] == bos and template.prompt_ids([_QUESTION])[:1] != bos


def _end_of_turn(template: ChatTemplate) -> list[int]:
    """The first special token after an answer, if the template writes one."""
    after = template.render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])[2]
    added = template.tokenizer.get_added_tokens_decoder()
    return [id for id in template.encode(after) if id in added and added[id].content.strip()][:1]


def _configured_stops(origin: str) -> list[int]:
    stops = None
    with suppress(OSError):  # the file is optional
        stops = transformers.GenerationConfig.from_pretrained(origin).eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])
