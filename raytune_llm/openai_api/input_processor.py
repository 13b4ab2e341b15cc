"""From a caller's messages and sampling fields to the sampler's requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import transformers

from raytune_llm.config.data import fault_in_kwargs
from raytune_llm.config.sampling import FILLS_CONTEXT, GenerationSettings
from raytune_llm.config.serve import GeneratorConfig
from raytune_llm.data.chat.capabilities import fit_to_template
from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.images import images_of, refuse_images
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.long_text import overlong_part
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.chat.response_template import ReplyFormat
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.tokenizer import special_tokens
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.rows.content import read_tools
from raytune_llm.data.rows.images import listed_images, load_image, place_images
from raytune_llm.data.rows.shapes import Conversation
from raytune_llm.data.rows.turns import TurnReader, check_order
from raytune_llm.errors import BadRow, UserError
from raytune_llm.generation.bans import bad_word_ids
from raytune_llm.generation.protocol import Request, ServedAdapter
from raytune_llm.generation.sampler import PromptTooLong, require_room
from raytune_llm.generation.vllm_arguments import unscaled_length
from raytune_llm.models.source import ModelSource
from raytune_llm.openai_api import constraints, prompts
from raytune_llm.openai_api.images import image_refusal
from raytune_llm.openai_api.lark import Markers
from raytune_llm.openai_api.schema import ChatRequest, Rendering, Sampling
from raytune_llm.rewards.scorer import Chat, Scorable

_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_LEAST_TOKENISED = 2**16  # tokens that `/tokenize` takes, however short the context is


class ProcessedInput(NamedTuple):
    requests: list[Request]
    reader: Callable[..., ReplyReader]  # makes a parser for one completion
    conversation: Conversation  # as the template was given it
    forced: str  # the start of a tool call, with which the prompt ends


@dataclass(frozen=True)
class InputProcessor:
    """One served model's chat template and default sampling parameters."""

    name: str
    template: ChatTemplate
    positions: int | None
    defaults: Request
    do_sample: bool  # the default, where a request does not say
    image_refusal: str | None = None  # why it cannot see images
    steady_length: int | None = None  # past which its RoPE changes, and it is sampled unbatched
    is_trained: bool = False  # its completions are, so no grammar may change their distribution

    @classmethod
    def build(cls, name: str, source: ModelSource, config: GeneratorConfig) -> "InputProcessor":
        """Defaults come from our config, and otherwise from the model's generation config."""
        template, given = load_template(source.tokenizer, config.chat), config.generation
        try:
            model_config = _generation_config(source)
            keys = {key: getattr(model_config, key) for key in _SAMPLING_KEYS}
            keys = Sampling.model_validate(keys).model_dump(
                include=_SAMPLING_KEYS, exclude_none=True
            )
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The generation config of {source.name} is not valid: {error}"
            ) from None
        keys |= {k: v for k, v in vars(given).items() if k in _SAMPLING_KEYS and v is not None}
        defaults = Request(
            [],
            given.max_new_tokens,
            num_beams=given.num_beams,
            length_penalty=given.length_penalty,
            stop_ids=template.stop_ids,
            tempered=False,
            **keys,
        )
        by_default = bool(model_config.do_sample) and given.num_beams == 1
        do_sample = _should_sample(given, by_default)
        refusal = image_refusal(source, config.sampler)
        return cls(
            name, template, source.positions, defaults, do_sample, refusal, unscaled_length(source)
        )

    def with_adapter(self, adapter: ServedAdapter) -> "InputProcessor":
        return replace(self, defaults=replace(self.defaults, adapter=adapter))

    @cached_property
    def format(self) -> ReplyFormat:
        return find_reply_format(self.template)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return special_tokens(self.template.tokenizer)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.template.tokenizer)

    def worth_tokenising(self, text: str, body: Sampling, has_images: bool = False) -> str:
        """Refuses a prompt that is far too long, or leaves out what truncation is sure to drop."""
        tokenizer, at_end = self.template.tokenizer, body.truncation_side == "left"
        part = overlong_part(tokenizer, text, self.positions, at_end)
        if part and (has_images or body.truncate_prompt_tokens is None):
            raise PromptTooLong(
                f"The prompt has far more than the {self.positions} tokens that the model takes."
            )
        return part or text

    def limit_tokenised(self, text: str) -> str:
        """For a client that asks only for the tokens, maybe to cut the text to the context."""
        limit = max(self.positions or 0, _LEAST_TOKENISED)
        if overlong_part(self.template.tokenizer, text, limit):
            raise PromptTooLong(f"The text has far more than {limit:,} tokens. Send it in parts.")
        return text

    def requests(self, prompt: list[int], body: Sampling, **overrides: Any) -> list[Request]:
        """One request for each of the `n` completions."""
        limit = body.max_new_tokens or overrides.get("max_new_tokens", self.defaults.max_new_tokens)
        if body.min_tokens > limit:
            raise UserError(f"`min_tokens` must not be above `max_tokens`, which is {limit}.")
        room = body.min_tokens if limit == FILLS_CONTEXT else limit
        prompt = prompts.truncated(prompt, body, self.positions, room)
        require_room(prompt, self.positions)
        if "grammar" not in overrides:
            overrides["grammar"] = constraints.text_grammar(body, self.template, self._markers)
        if overrides["grammar"] and (body.min_tokens or body.ignore_eos or body.bad_words):
            raise UserError(
                "A constraint decides what is written, and where it ends. Leave `min_tokens`, "
                "`ignore_eos` and `bad_words` out."
            )
        fields = {"presence_penalty", "frequency_penalty", "logit_bias", *_SAMPLING_KEYS}
        fields |= {"max_new_tokens", "num_beams", "min_tokens"}
        given = overrides | body.model_dump(include=fields, exclude_none=True)
        request = self._with_stops(replace(self.defaults, prompt=prompt, **given), body)
        encode = partial(self.template.encode_plain, add_special_tokens=False)
        bad_words = bad_word_ids(body.bad_words, encode)
        request = replace(request, top_k=max(request.top_k, 0), bad_words=bad_words)
        if not _should_sample(body, self.do_sample or body.n > 1) or request.top_p == 0:
            request = replace(request, temperature=0.0, top_p=1.0)
        needs_logits: Any = (
            request.logit_bias or request.presence_penalty or request.frequency_penalty
        )
        needs_logits = needs_logits or request.top_log_probs or request.prompt_log_probs is not None
        needs_logits = needs_logits or request.min_tokens or request.bad_words or request.grammar
        if needs_logits or body.ignore_eos or not request.is_greedy:  # beam search has none of it
            request = replace(request, num_beams=1)
        if request.max_new_tokens == FILLS_CONTEXT:
            request = replace(request, max_new_tokens=self._open_limit(request))
        if body.seed is None:
            return [request] * body.n
        return [replace(request, seed=(body.seed + n) % 2**63) for n in range(body.n)]

    def _with_stops(self, request: Request, body: Sampling) -> Request:
        special, stop = self._special_ids, tuple(filter(None, body.stop))
        kept = request.kept_special_ids if body.skip_special_tokens else frozenset(special.values())
        # As a stop string, a special token that the text leaves out would never be found.
        unseen = [special[each] for each in stop if each in special and special[each] not in kept]
        own = () if body.ignore_eos else request.stop_ids
        return replace(
            request,
            stop=stop,
            stop_ids=(*own, *body.stop_token_ids, *unseen),
            keeps_stop=body.include_stop_str_in_output,
            kept_special_ids=kept,
        )

    def _open_limit(self, request: Request) -> int:
        """The rest of the context, unless only a shorter completion could share a batch."""
        usual = max(GenerationSettings.max_new_tokens, request.min_tokens)
        if request.num_beams > 1:
            return usual
        room = (self.steady_length or 0) - len(request.prompt)
        return room if room >= usual else (self.positions or FILLS_CONTEXT) - len(request.prompt)

    def chat(self, body: ChatRequest, messages: list[Message] | None = None) -> ProcessedInput:
        """`messages` are the body's, if the caller has read them already."""
        messages = messages or read_messages(body.messages, ImageAccess())
        if body.top_logprobs and not body.logprobs:
            raise UserError("`top_logprobs` needs `logprobs` to be true.")
        with _as_user_error():
            conversation = self._conversation(body, messages)
            limit = body.max_completion_tokens or body.max_tokens or self.defaults.max_new_tokens
            overrides = {"max_new_tokens": limit, "top_log_probs": body.top_logprobs}
            read = self.process(conversation, body, body.tool_choice, **overrides)
        most_calls = None if body.parallel_tool_calls else 1
        return read._replace(reader=partial(read.reader, most_calls=most_calls))

    def chat_prompt(self, body: ChatRequest, messages: list[Message]) -> list[int]:
        """The ids that `chat` would prompt with, however many they are."""
        with _as_user_error():
            conversation, text = self._render(self._conversation(body, messages), body)
            return self._encode(self.limit_tokenised(text), conversation, body)

    def _conversation(self, body: ChatRequest, messages: list[Message]) -> Conversation:
        if fault := fault_in_kwargs(body.chat_template_kwargs):
            raise UserError(f"{fault}.")
        kwargs = {k: value for k, value in body.chat_template_kwargs.items() if value is not None}
        if unread := self.template.describe_unread(kwargs):
            raise UserError(f"Cannot use these `chat_template_kwargs`: {unread}.")
        kwargs = prompts.effort_kwargs(body.reasoning_effort, self.template) | kwargs
        check_order(messages)
        tools = [] if body.tool_choice == "none" else read_tools(body.tools, "tools")
        return Conversation(messages, tools=tools, template_kwargs=kwargs)

    def process(
        self,
        conversation: Conversation,
        body: Sampling,
        tool_choice: Any = "auto",
        **overrides: Any,
    ) -> ProcessedInput:
        """Renders the prompt exactly as training does. Raises BadRow if it cannot."""
        rendering = body if isinstance(body, Rendering) else Rendering.model_validate({})
        if not rendering.starts_a_turn and tool_choice not in ("auto", "none"):
            raise UserError("That `tool_choice` needs a prompt that starts a new turn.")
        conversation, text = self._render(conversation, rendering)
        tools = conversation.tools
        grammar = self._grammar(body, conversation, tool_choice, text)
        if grammar and not rendering.starts_a_turn:
            raise UserError("A constraint on the output needs a prompt that starts a new turn.")
        prefix = "" if grammar else self._forced_prefix(tool_choice, tools, text)
        begun = conversation.prompt[-1]["content"] if rendering.continue_final_message else ""
        kept_special_ids = self.format.special_ids(with_calls=bool(tools))
        kept = self.worth_tokenising(text + prefix, body, bool(images_of(conversation.prompt)))
        ids = self._encode(kept, conversation, rendering)
        overrides |= {"grammar": grammar, "continues_text": bool(prefix or begun or grammar)}
        requests = self.requests(ids, body, kept_special_ids=kept_special_ids, **overrides)
        end = prompts.open_thought(self.format, begun) or text
        reader = partial(
            ReplyReader, self.format, tools, end, unescape(prefix), continues=bool(begun)
        )
        return ProcessedInput(requests, reader, conversation, prefix)

    def _render(self, conversation: Conversation, fields: Rendering) -> tuple[Conversation, str]:
        """The conversation as the template takes it, and its text."""
        refuse_images(conversation.prompt, self.image_refusal)
        template = self.template.with_kwargs(conversation.template_kwargs)
        conversation = fit_to_template(replace(conversation, answers=[]), template, {})
        prompt, tools = conversation.prompt, conversation.tools
        for function in (tool.get("function") for tool in tools):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise UserError("Each of `tools` must be a function with a name.")
        if not fields.continue_final_message:
            text = template.render(prompt, tools, add_generation_prompt=fields.starts_a_turn)
            return conversation, text
        if fields.add_generation_prompt:
            raise UserError("Set only one of `continue_final_message` and `add_generation_prompt`.")
        return conversation, prompts.render_unfinished(template, prompt, tools)

    def _encode(self, text: str, conversation: Conversation, fields: Rendering) -> list[int]:
        ids = self.template.encode(text, images=images_of(conversation.prompt))
        return prompts.with_special_tokens(ids, self.template) if fields.add_special_tokens else ids

    def _grammar(
        self, body: Sampling, conversation: Conversation, choice: Any, prompt: str
    ) -> str | None:
        if not self.is_trained:
            template = self.template.with_kwargs(conversation.template_kwargs)
            return constraints.reply_grammar(
                body, conversation.tools, choice, prompt, template, self.format, self._markers
            )
        if constraints.constrains_answer(body):
            raise UserError(
                "`response_format` and `structured_outputs` cannot be used in training, whose "
                "loss assumes that any token could be sampled. Ask for the format in the prompt, "
                "and reward it."
            )
        return None

    def _forced_prefix(self, choice: Any, tools: list[Tool], prompt: str) -> str:
        """Without a grammar, a call is forced by appending its opening tokens to the prompt."""
        if choice in ("auto", "none"):
            return ""
        if not (tools and self.format.calls and self.format.call_start):
            raise UserError("That `tool_choice` needs `tools`, and a template with tool calls.")
        names = constraints.callable_names(choice, tools)
        name = self.template.escape(names[0]) if len(names) == 1 else None
        return self.format.forced_call(prompt, name)


def read_messages(given: list[Message], access: ImageAccess, images: Any = None) -> list[Message]:
    """Decodes their images. Further `images` are placed as those of a row's column are."""
    with _as_user_error():
        listed = [load_image(each, "images", access) for each in listed_images(images, "images")]
        messages = TurnReader({}, access, bool(listed)).read(given, "messages", "user")
        if not listed:
            return messages
        if all(each["role"] != "user" for each in messages):
            raise UserError("`images` need a turn of the user's.")
        return place_images(messages, listed, "images")


def scorable(
    item: str | list[Message], access: ImageAccess, refusal: str | None = None
) -> Scorable:
    """Validates an item to score. A conversation must end with the assistant's turn."""
    if isinstance(item, str):
        return item
    messages = read_messages(item, access)
    refuse_images(messages, refusal)
    with _as_user_error():
        if not messages or messages[-1]["role"] != "assistant":
            raise UserError("A conversation must end with the assistant's turn to be scored.")
        check_order(messages[:-1])
    return Chat(messages)


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"Cannot use these messages ({error.reason}): {error.detail}.") from None


def _should_sample(given: Any, by_default: bool) -> bool:
    """Without `do_sample`, setting a temperature, top-p, top-k or min-p turns sampling on."""
    if given.do_sample is not None:
        return given.do_sample
    keys = _SAMPLING_KEYS - {"repetition_penalty"}
    return by_default or any(getattr(given, key, None) is not None for key in keys)


def _generation_config(source: ModelSource) -> Any:
    """The last adapter's if it has one, else the base model's."""
    for repo in (*(each.repo for each in source.adapters[-1:]), source.base):
        with suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(repo.location(), **repo.options)
    return transformers.GenerationConfig()
