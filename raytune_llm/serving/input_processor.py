"""A model as a caller sees it: from messages and sampling fields to the sampler's requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import transformers

from raytune_llm.config.serve import GeneratorConfig
from raytune_llm.data.chat.capabilities import THINK, fit_to_template
from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.reply_format import ReplyFormat, find_reply_format
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Message, Tool
from raytune_llm.data.rows.content import read_tools
from raytune_llm.data.rows.shapes import Conversation
from raytune_llm.data.rows.turns import TurnReader, check_order
from raytune_llm.errors import BadRow, UserError
from raytune_llm.generation.protocol import Request, ServedAdapter
from raytune_llm.generation.sampler import require_room
from raytune_llm.models.source import ModelSource
from raytune_llm.rewards.scorer import Chat, Scorable
from raytune_llm.serving.schema import ChatRequest, NamedTool, Sampling

_AS_GIVEN = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


class ProcessedInput(NamedTuple):
    requests: list[Request]
    reader: Callable[..., ReplyReader]  # a new one for each answer


@dataclass(frozen=True)
class InputProcessor:
    name: str
    template: ChatTemplate
    positions: int | None
    defaults: Request
    samples: bool  # where a request does not say

    @classmethod
    def build(cls, name: str, source: ModelSource, config: GeneratorConfig) -> "InputProcessor":
        template, given = load_template(source.tokenizer, config.chat), config.generation
        try:
            own = _generation_config(source)
            keys = {key: getattr(own, key) for key in _AS_GIVEN}
            keys = Sampling.model_validate(keys).model_dump(include=_AS_GIVEN, exclude_none=True)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The generation config of {source.name} is not valid: {error}"
            ) from None
        keys |= {k: v for k, v in vars(given).items() if k in _AS_GIVEN and v is not None}
        defaults = Request(
            [],
            given.max_new_tokens,
            num_beams=given.num_beams,
            length_penalty=given.length_penalty,
            stop_ids=template.stop_ids,
            tempered=False,
            **keys,
        )
        by_default = bool(own.do_sample) and given.num_beams == 1
        return cls(name, template, source.positions, defaults, _samples(given, by_default))

    def with_adapter(self, adapter: ServedAdapter) -> "InputProcessor":
        return replace(self, defaults=replace(self.defaults, adapter=adapter))

    @cached_property
    def format(self) -> ReplyFormat:
        return find_reply_format(self.template)

    def requests(self, prompt: list[int], asked: Sampling, **more: Any) -> list[Request]:
        """One for each of the `n` answers."""
        require_room(prompt, self.positions)
        fields = {"presence_penalty", "frequency_penalty", "logit_bias", *_AS_GIVEN}
        given = asked.model_dump(include=fields, exclude_none=True) | more
        request = replace(self.defaults, prompt=prompt, stop=tuple(asked.stop), **given)
        stop_ids = (*request.stop_ids, *asked.stop_token_ids)
        request = replace(request, top_k=max(request.top_k, 0), stop_ids=stop_ids)
        if not _samples(asked, self.samples or asked.n > 1) or request.top_p == 0:
            request = replace(request, temperature=0.0, top_p=1.0)
        has_more = request.logit_bias or request.presence_penalty or request.frequency_penalty
        has_more = has_more or request.top_log_probs or request.prompt_log_probs is not None
        if has_more or not request.is_greedy:
            request = replace(request, num_beams=1)
        if asked.seed is None:
            return [request] * asked.n
        return [replace(request, seed=(asked.seed + n) % 2**63) for n in range(asked.n)]

    def chat(self, asked: ChatRequest) -> ProcessedInput:
        if asked.top_logprobs and not asked.logprobs:
            raise UserError("`top_logprobs` needs `logprobs` to be true.")
        with _as_user_error():
            messages = TurnReader({}).read(asked.messages, "messages", "user")
            check_order(messages)
            conversation = Conversation(messages, tools=self._tools(asked))
            limit = asked.max_completion_tokens or asked.max_tokens or self.defaults.max_new_tokens
            more = {"max_new_tokens": limit, "top_log_probs": asked.top_logprobs}
            requests, reader = self.answer(conversation, asked, asked.tool_choice, **more)
        most_calls = None if asked.parallel_tool_calls else 1
        return ProcessedInput(requests, partial(reader, most_calls=most_calls))

    def answer(
        self, conversation: Conversation, asked: Sampling, tool_choice: Any = "auto", **more: Any
    ) -> ProcessedInput:
        """The prompt is rendered just as in training. Raises BadRow if it cannot be."""
        prompt = fit_to_template(
            replace(conversation, answers=[]), self.template.capabilities, {}
        ).prompt
        tools = conversation.tools
        for function in (tool.get("function") for tool in tools):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise UserError("Each of `tools` must be a function with a name.")
        text = self.template.render(prompt, tools, add_generation_prompt=True)
        is_thinking = text.rstrip().endswith(THINK)
        start = self._forced_start(tool_choice, tools, is_thinking)
        kept_special_ids = self.format.special_ids if tools else self._of_reasoning
        ids = self.template.encode(text + start)
        requests = self.requests(
            ids, asked, continues_text=bool(start), kept_special_ids=kept_special_ids, **more
        )
        return ProcessedInput(
            requests, partial(ReplyReader, self.format, tools, is_thinking, unescape(start))
        )

    @cached_property
    def _of_reasoning(self) -> frozenset[int]:
        markers = (self.format.think, self.format.end_think, self.format.before_content)
        return frozenset(self.template.encode(" ".join(markers)))

    def _tools(self, asked: ChatRequest) -> list[Tool]:
        tools = [] if asked.tool_choice == "none" else read_tools(asked.tools, "tools")
        if tools and not (
            self.template.capabilities.lists_tools or self.template.capabilities.calls
        ):
            raise UserError(f"The chat template of {self.name} has no place for `tools`.")
        return tools

    def _forced_start(self, choice: Any, tools: list[Tool], is_thinking: bool) -> str:
        """A call is forced by writing its first words for the model."""
        if choice in ("auto", "none"):
            return ""
        if not (tools and (calls := self.format.calls)):
            raise UserError("That `tool_choice` needs `tools`, and a template with tool calls.")
        names = [tool["function"]["name"] for tool in tools]
        if isinstance(choice, NamedTool):
            if choice.function.name not in names:
                raise UserError("`tool_choice` names a function that is not among `tools`.")
            names = [choice.function.name]
        name = (
            self.template.escape(names[0]) + calls.after_name.rstrip(" ") if len(names) == 1 else ""
        )
        return f"{self.format.end_think}\n\n" * is_thinking + calls.opening + name


def scorable(item: str | list[Message]) -> Scorable:
    """A text stays as it is. A conversation must end with the answer that is to be scored."""
    if isinstance(item, str):
        return item
    with _as_user_error():
        messages = TurnReader({}).read(item, "messages", "user")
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


def _samples(given: Any, by_default: bool) -> bool:
    """To set a temperature, top-p, top-k or min-p is to ask for sampling."""
    if given.do_sample is not None:
        return given.do_sample
    keys = _AS_GIVEN - {"repetition_penalty"}
    return by_default or any(getattr(given, key, None) is not None for key in keys)


def _generation_config(source: ModelSource) -> Any:
    """A run folder's, else its base's."""
    for repo in (*(each.repo for each in source.adapters[-1:]), source.base):
        with suppress(OSError):
            return transformers.GenerationConfig.from_pretrained(repo.location(), **repo.options)
    return transformers.GenerationConfig()
