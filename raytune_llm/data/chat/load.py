"""Building a ChatTemplate from a model's files and the settings, and writing it back."""

import difflib
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers

from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.paths import user_path, user_text
from raytune_llm.data.chat import patches, probe
from raytune_llm.data.chat.capabilities import DEFAULT_TOOLS, Capabilities
from raytune_llm.data.chat.markers import find_markers
from raytune_llm.data.chat.named import named_formats
from raytune_llm.data.chat.reply_format import is_for_another_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.thoughts import END_THINK, THINK, ThoughtFormat
from raytune_llm.data.chat.tokenizer import TokenizerSource, own_tokens
from raytune_llm.data.counts import RowCounts
from raytune_llm.data.images.processor_files import stored_template
from raytune_llm.errors import BadRow, UserError

log = logging.getLogger(__name__)

_AS_SAVED = TemplateSettings()
_OLD_NAMES = {"chatml": "qwen", "empty": "vanilla"}


def load_template(
    source: TokenizerSource, settings: TemplateSettings = _AS_SAVED, now: datetime | None = None
) -> ChatTemplate:
    """The model's chat template, patched and probed. `now` pins the date that it may print."""
    tokenizer = source.load()
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {source.repo} needs an end-of-sequence token.")
    jinja, named_stops = _choose(tokenizer, source, settings.template)
    # The probes compare renderings, so the clock stands still for them.
    template = _bare(tokenizer, source, jinja).at(now or datetime.now())
    try:
        template = _completed(template, tokenizer)
        if settings.template is None:
            template = _with_processors_template(template, tokenizer, source)
        if settings.default_system is not None:
            template = _edited(template, patches.with_default_system, settings.default_system)
        template = probe.with_capabilities(_with_kwargs(template, settings.template_kwargs))
    except BadRow as error:
        name = settings.template or f"of {source.repo}"
        raise UserError(f"The chat template {name} fails: {error.detail}") from None
    stops = [*template.stop_ids, *named_stops, tokenizer.eos_token_id, *_configured_stops(source)]
    template = replace(template, stop_ids=tuple(dict.fromkeys(stops)), now=now)
    return _with_markers(template, tokenizer)


def load_unchanged(source: TokenizerSource) -> ChatTemplate:
    """The template without patches, for a reward model that was trained elsewhere with it."""
    tokenizer = source.load()
    template = _bare(tokenizer, source, _choose(tokenizer, source, None)[0])
    as_given = Capabilities(thought=ThoughtFormat(is_native=True))
    return _with_markers(replace(template, capabilities=as_given), tokenizer)


def load_for_text(source: TokenizerSource) -> ChatTemplate:
    """A template for a stage that renders no conversation, whatever the model has or lacks."""
    return load_template(source, TemplateSettings(template="default"))


def as_trained(template: ChatTemplate, counts: Iterable[RowCounts] | None) -> ChatTemplate:
    """The template to save with a model that saw those rows. None stands for any rows.

    The default format for tools is written into it only if a row used that.
    """
    if counts is not None and not any(DEFAULT_TOOLS in each.noted for each in counts):
        return template
    capabilities = replace(template.capabilities, default_list=False, default_calls=False)
    return replace(template, jinja=template.complete_jinja, capabilities=capabilities)


def save_template(
    template: ChatTemplate | None, source: TokenizerSource, folder: Path, pad_id: int | None = None
) -> None:
    tokenizer = source.load()
    if template:
        tokenizer.chat_template = template.jinja
        if is_for_another_template(template):  # `parse_response` would misread every reply
            tokenizer.response_template = None
            tokenizer.init_kwargs.pop("response_template", None)
    if pad_id is not None:
        tokenizer.pad_token_id = pad_id
    tokenizer.save_pretrained(folder)


def _choose(tokenizer: Any, source: TokenizerSource, name: str | None) -> tuple[str, list[int]]:
    """The Jinja text, and any stop tokens that go with it."""
    if name is None and isinstance(own := tokenizer.chat_template, dict):
        return patches.either(own.get("tool_use"), tokenizer.get_chat_template()), []
    if name is None and tokenizer.chat_template:
        return tokenizer.chat_template, []
    if name is None:
        name = source.usual_template or "default"
        sample = " (Human: / Assistant:)" * (name == "default")
        log.warning("%s has no chat template, so it gets `%s`%s.", source.repo, name, sample)
    if name.lower().endswith((".jinja", ".jinja2", ".j2")):
        return user_text(user_path(name), "template"), []

    formats = named_formats()
    if named := formats.get(_OLD_NAMES.get(name, name)):
        return named.jinja(tokenizer), named.stop_ids(tokenizer)
    nearest = difflib.get_close_matches(name, formats, n=3, cutoff=0)
    raise UserError(
        f"There is no template named `{name}`. Leave `template` out to use the model's own, give "
        f"a .jinja file, or choose a name such as {', '.join(nearest)}."
    )


def _bare(tokenizer: Any, source: TokenizerSource, jinja: str) -> ChatTemplate:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    own = getattr(tokenizer, "response_template", None)
    template = ChatTemplate(backend, jinja, tokenizer.special_tokens_map, response_template=own)
    return replace(template, kwargs=patches.saved_kwargs(jinja), processor=source.processor)


def _with_markers(template: ChatTemplate, tokenizer: Any) -> ChatTemplate:
    listed = getattr(tokenizer, "chat_control_tokens", None) or ()
    return replace(template, markers=find_markers(template, own_tokens(tokenizer), listed))


def _edited(template: ChatTemplate, edit: Any, *arguments: Any) -> ChatTemplate:
    return replace(template, jinja=edit(template.jinja, *arguments))


def _completed(template: ChatTemplate, tokenizer: Any) -> ChatTemplate:
    """Patches in plain text as content, the tokenizer's BOS, and a place for the system prompt."""
    typed = _edited(template, patches.with_typed_content)
    if not probe.writes_text(template) and probe.writes_text(typed):
        template = typed
    bos = [tokenizer.bos_token_id]
    first = template.prompt_ids([probe.QUESTION])[:1]
    if tokenizer.encode("a")[:1] == bos and first != bos:
        template = _edited(template, patches.with_bos)
    if not probe.writes_system(template):
        log.info("The template has no system turn, so a system text starts the first user turn.")
        template = _edited(template, patches.with_system_in_user_turn)
    return template


def _with_processors_template(
    template: ChatTemplate, tokenizer: Any, source: TokenizerSource
) -> ChatTemplate:
    """Some tokenizers keep their text model's template, and only the processor's writes images."""
    if not source.processor or probe.writes_images(template):
        return template
    other = replace(template, jinja=stored_template(source.repo) or "")
    if not probe.writes_images(other):
        return template
    for_images = _completed(other, tokenizer).jinja
    return replace(template, jinja=patches.either_for_images(for_images, template.jinja))


def _with_kwargs(template: ChatTemplate, kwargs: dict[str, Any]) -> ChatTemplate:
    """Writes in those that the template reads, and warns of the others."""
    if not kwargs:
        return template
    if "enable_thinking" in kwargs:
        template, kwargs = _with_thinking_switch(template, kwargs)
    if unread := template.describe_unread(kwargs.keys() - {"enable_thinking"}):
        log.warning("Some `chat_template_kwargs` have no effect: %s.", unread)
    read = {key: kwargs[key] for key in sorted(kwargs.keys() & template.variables)}
    return _edited(template, patches.with_kwargs, read).with_kwargs(kwargs)


def _with_thinking_switch(
    template: ChatTemplate, kwargs: dict[str, Any]
) -> tuple[ChatTemplate, dict[str, Any]]:
    """Makes `enable_thinking` work where the switch has another name, or a thought always opens."""
    has_switch, enabled = "enable_thinking" in template.variables, kwargs["enable_thinking"]
    if not has_switch and "thinking" in template.variables:
        others = {key: value for key, value in kwargs.items() if key != "enable_thinking"}
        return template, {"thinking": enabled} | others
    think_prefix = probe.find_think_prefix(template.with_kwargs({"enable_thinking": False}))
    if THINK in think_prefix and END_THINK not in think_prefix:
        template = _edited(template, patches.with_optional_think_prefix, think_prefix)
    elif not has_switch:
        effect = "has no effect" if enabled else "only removes reasoning from the data"
        log.warning("`enable_thinking` %s, because the template has no such switch.", effect)
    return template, kwargs


def _configured_stops(source: TokenizerSource) -> list[int]:
    stops, repo = None, source.repo
    with suppress(OSError):  # the file is optional
        config = transformers.GenerationConfig.from_pretrained(repo.location(), **repo.options)
        stops = config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])
