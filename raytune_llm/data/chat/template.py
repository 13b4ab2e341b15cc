"""The one path from a conversation to token ids, for training, rollouts, scoring and serving."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from raytune_llm.data.chat import patches
from raytune_llm.data.chat.capabilities import Capabilities
from raytune_llm.data.chat.escaping import Escaper, Markers, unescape
from raytune_llm.data.chat.images import (
    images_of,
    render_with_images,
    untagged,
    with_image_tokens,
    without_tags,
)
from raytune_llm.data.chat.variables import kwargs_read_by
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.images.image import Image
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.tokens import ImageToken, vocabulary_ids, without_images
from raytune_llm.data.rows.columns import listed
from raytune_llm.errors import BadRow, UserError, first_line

_LONG = 20_000  # characters
_MAX_STRETCHES = 256  # that are cached; a processor may have thousands, each of thousands of ids
_QUESTION: Message = {"role": "user", "content": "Quokka"}
_DIRECTIVE = re.compile(r"(?<!\{)%[-_0^#]?[A-Za-z]")  # of strftime


class Tokenized(NamedTuple):
    text: str
    ids: list[int]


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer and a Jinja template. It unpickles without torch, as Ray Data's workers need."""

    tokenizer: Tokenizer
    jinja: str
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...] = ()  # the first one ends an answer
    call_stop_id: int | None = None  # ends a tool call, if that is another token
    capabilities: Capabilities = field(default_factory=Capabilities)
    markers: Markers = field(default_factory=Markers)
    response_template: dict[str, Any] | None = None  # the tokenizer's, which may not fit `jinja`
    now: datetime | None = None  # what `strftime_now` prints; unset, the time of each call
    kwargs: dict[str, Any] = field(default_factory=dict)  # variables that the template is given
    processor: ProcessorSource | None = None  # if the model takes images

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, since each process escapes markers in its own way."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def at(self, now: datetime | None) -> "ChatTemplate":
        return replace(self, now=now)

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "ChatTemplate":
        """The template with more variables, for one row or request. A null value sets nothing."""
        if not (given := {key: value for key, value in kwargs.items() if value is not None}):
            return self
        other = replace(self, kwargs=self.kwargs | given)
        slow_to_make = ("_escaper", "_program", "_directives", "_boundaries", "_stretches")
        vars(other).update({name: getattr(self, name) for name in slow_to_make})
        return other

    @property
    def variables(self) -> frozenset[str]:
        """The keys of `chat_template_kwargs` that the template reads."""
        return kwargs_read_by(self.jinja).difference(self.special_tokens)

    def describe_unread(self, keys: Collection[str]) -> str:
        """A clause that names the keys which the template never reads. Empty if there is none."""
        if not (keys and (unread := sorted(set(keys) - self.variables))):
            return ""
        others = f"it reads {listed(sorted(self.variables))}" if self.variables else "it takes none"
        return f"the chat template never reads {listed(unread)}; {others}"

    @cached_property
    def complete_jinja(self) -> str:
        """`jinja`, with the default format for tools where it has no place for them."""
        lists, calls = self.capabilities.default_list, self.capabilities.default_calls
        if not (lists or calls):
            return self.jinja
        return patches.with_default_tools(self.jinja, lists, calls)

    @cached_property
    def thinks(self) -> bool:
        """Whether an answer may start with reasoning."""
        is_off = self.kwargs.get("enable_thinking") is False
        return not (is_off or self.capabilities.thought.is_closed(self.generation_prompt))

    @cached_property
    def generation_prompt(self) -> str:
        """What stands between a user's text and the answer."""
        text = self.render([_QUESTION], add_generation_prompt=True)
        return text.rpartition(_QUESTION["content"])[2]

    @property
    def printed_dates(self) -> dict[str, str]:
        """The parts of `now` that the template may print, such as `%Y`. Most print none."""
        now = self.now or datetime.now()
        return {directive: now.strftime(directive) for directive in self._directives}

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        """A text for `encode`, in which the turn markers that came from a message are escaped.

        If the messages have images, `encode` needs those too.
        """
        render = partial(self._render_text, tools, add_generation_prompt)
        if images_of(messages):
            return render_with_images(messages, render, self.processor)
        return render(messages)

    def _render_text(
        self, tools: Sequence[Tool], add_generation_prompt: bool, messages: list[Message]
    ) -> str:
        try:
            return self._render(messages, tools, add_generation_prompt)
        except BadRow:
            if (completed := list(map(_with_optional_fields, tools))) == list(tools):
                raise
        return self._render(messages, completed, add_generation_prompt)

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], add_generation_prompt: bool
    ) -> str:
        try:
            texts, _ = render_jinja_template(
                [self.capabilities.adapt(list(map(self.escaped, messages)))],
                tools=self._escaper.escape(list(tools)) or None,
                chat_template=self._program,
                add_generation_prompt=add_generation_prompt,
                printed_dates=self.printed_dates,
                **self._escaper.escape(self.kwargs) | self.special_tokens,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow("refused by the template", unescape(first_line(error))) from None
        return texts[0]

    def render_for_server(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        """Text for a server's tokenizer, with a zero-width space in each marker from a message."""
        if images_of(messages):
            raise UserError("A server that reads text cannot be given a conversation's images.")
        text = self.render(messages, tools)
        return unescape(text, "\N{ZERO WIDTH SPACE}" * self._escaper.has_escapes(text))

    def escaped(self, message: Message) -> Message:
        """The message with its turn markers escaped, as its text appears in a rendering."""
        return self._escaper.escape_message(message)

    def escape(self, text: str, role: str = "") -> str:
        """Escapes the turn markers in a text that goes to `encode` without a template."""
        return self._escaper.escape(text, self.markers.kept.get(role, ()))

    def encode(self, text: str, is_plain: bool = False, images: Sequence[Image] = ()) -> list[int]:
        """Tokenises a rendered text, which already has its special tokens, and shows `images`.

        With `is_plain`, the tokenizer adds its own special tokens, and nothing is escaped: plain
        text has no messages, so each marker in it is a token.
        """
        if is_plain:
            return self._tokenize(text, add_special_tokens=True)
        text, shown = untagged(text, images)
        return self._showing(self._escaper.encode(text, self._tokenize), shown)

    def encode_plain(self, text: str, add_special_tokens: bool) -> list[int]:
        """Like `encode` with `is_plain`, where the tokenizer's own tokens may be unwanted."""
        return self._tokenize(text, add_special_tokens)

    def encode_continuation(self, text: str, images: Sequence[Image] = ()) -> list[int]:
        """Tokenises text that follows a special token, without a tokenizer's leading space."""
        return self.encode(self.id_to_token(self.stop_ids[0]) + text, images=images)[1:]

    def encode_after(self, known: Tokenized, text: str, images: Sequence[Image] = ()) -> list[int]:
        """The same as `encode`. What `text` shares with a known text is not tokenised again."""
        text, shown = untagged(text, images)
        if (known_text := without_tags(known.text)) != known.text:
            known = Tokenized(known_text, vocabulary_ids(known.ids))
        return self._showing(self._encode_after(known, text), shown)

    def _encode_after(self, known: Tokenized, text: str) -> list[int]:
        for index in reversed(range(len(known.ids))):
            if marker := self._boundaries.get(known.ids[index]):
                start = known.text.rfind(marker)
                if start >= 0 and text.startswith(known.text[: start + len(marker)]):
                    return known.ids[:index] + self.encode(text[start:])
                break
        return self.encode(text)

    def decode(self, ids: list[int]) -> str:
        """The text of a completion, without its stop token or any image."""
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.tokenizer.decode(without_images(ids), skip_special_tokens=True)

    def prompt_ids(self, messages: list[Message], tools: Sequence[Tool] = ()) -> list[int]:
        text = self.render(messages, tools, add_generation_prompt=True)
        return self.encode(text, images=images_of(messages))

    def id_to_token(self, id: int) -> str:
        """For an image, the placeholder."""
        return self.tokenizer.id_to_token(id.ids[0] if isinstance(id, ImageToken) else id) or ""

    def special_token_in(self, text: str) -> str | None:
        match = self._special_text.search(text)
        return match[0] if match else None

    @cached_property
    def bos_id(self) -> int | None:
        bos = self.special_tokens.get("bos_token")
        return self.tokenizer.token_to_id(bos) if bos else None

    @cached_property
    def eos_id(self) -> int:
        id = self.tokenizer.token_to_id(self.special_tokens["eos_token"])
        assert id is not None
        return id

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > _LONG:  # only the call for batches lets other threads run meanwhile
            batch = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return batch[0].ids
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _showing(self, ids: list[int], images: list[Image]) -> list[int]:
        if not (images and (processor := self.processor)):
            return ids
        tokens = [ImageToken(image, self._stretch(processor, image.size)) for image in images]
        return with_image_tokens(ids, tokens, processor.placeholder_id)

    def _stretch(self, processor: ProcessorSource, size: tuple[int, int]) -> tuple[int, ...]:
        """The ids of an image of that size, from its first placeholder to its last."""
        expansion, placeholder = processor.expansion(size), processor.placeholder_id
        if (stretch := self._stretches.get(expansion)) is None:
            if placeholder not in (ids := self._tokenize(expansion)):
                raise UserError(
                    f"The processor of {processor.repo} does not write token {placeholder}, which "
                    "the model's config gives for images. Use the model's own tokenizer."
                )
            stop = len(ids) - ids[::-1].index(placeholder)
            if len(self._stretches) >= _MAX_STRETCHES:
                self._stretches.clear()
            stretch = self._stretches[expansion] = tuple(ids[ids.index(placeholder) : stop])
        return stretch

    @cached_property
    def _stretches(self) -> dict[str, tuple[int, ...]]:
        return {}

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer, self.markers)

    @cached_property
    def _program(self) -> str:
        """The Jinja text that is run."""
        jinja = patches.edit_default_system(
            self.complete_jinja, lambda text: self.escape(text, "system")
        )
        return patches.with_given_date(jinja) if self._directives else jinja

    @cached_property
    def _directives(self) -> list[str]:
        return sorted(set(_DIRECTIVE.findall(self.jinja))) if "strftime_now" in self.jinja else []

    @cached_property
    def _boundaries(self) -> dict[int, str]:
        """Tokens at which the tokenizer splits a text first, so that no other token spans them."""
        return {
            id: token.content
            for id, token in self.tokenizer.get_added_tokens_decoder().items()
            if token.special and not token.single_word and not token.normalized
        }

    @cached_property
    def _special_text(self) -> re.Pattern[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(t.content) for t in added if t.special) or r"(?!)")


def _with_optional_fields(tool: Tool) -> Tool:
    """OpenAI's API lets a function leave these out, and some templates then fail."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in empty.items() if function.get(key) is None}
    return tool | {"function": function | missing}
