"""`ChatModel`: chat with a model in this process, without Ray."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any, TypeVar

import pydantic
import transformers

from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_serve_config
from raytune_llm.config.option import changed, warn_of_unused
from raytune_llm.config.paths import is_url
from raytune_llm.config.serve import ServeConfig
from raytune_llm.console import show_messages
from raytune_llm.data.chat.replies import Reply
from raytune_llm.data.groups import Call, Message
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import raise_errors
from raytune_llm.generation.sampler import load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.openai_api.errors import describe_invalid
from raytune_llm.openai_api.input_processor import ProcessedInput, read_messages, scorable
from raytune_llm.openai_api.schema import ChatRequest, ScoreRequest
from raytune_llm.rewards.scorer import Scorer, load_scorer
from raytune_llm.serving.registry import ModelSources, in_memory

_Body = TypeVar("_Body", bound=pydantic.BaseModel)
_ONLY_OVER_HTTP = {"stream", "stream_options", "logprobs", "top_logprobs", "return_token_ids"}


@dataclass(frozen=True)
class Response:
    response_text: str
    reasoning: str
    tool_calls: list[Call]
    finish_reason: str  # stop, length or tool_calls
    prompt_length: int
    response_length: int


class _LocalImages(ImageAccess):
    def load(self, given: Any) -> Image:
        if isinstance(given, str) and is_url(given.strip()):
            raise UserError("No URL is fetched here. Download the image, and give that.")
        return super().load(given)


class ChatModel:
    """It takes the config of `serve`. Calls from several threads share one batch.

    `messages` are OpenAI's, or one user's text. Other keywords are fields of the chat route, such
    as `model`, `temperature`, `max_tokens`, `n`, `stop` and `tools`.

    An image is a PIL image, a path, a file's bytes or a data URI. It goes in a typed part, or in
    `images`: then it is shown at an `<image>` mark, or else at the start of the first user turn.
    """

    def __init__(self, config: str | PathLike[str] | None = None, /, **keys: Any) -> None:
        show_messages()
        self._start(load_serve_config(read_file(config), keys))

    def _start(self, given: ServeConfig) -> None:
        self._find(given)
        self._load()

    def _find(self, given: ServeConfig) -> None:
        """Checks all that can be checked without the model's weights."""
        unused = [key for part in (given.api, given.serving, given.ref) for key in changed(part)]
        warn_of_unused(dict.fromkeys(unused, "it is for a server"))
        self._sources = ModelSources.find(given)
        transformers.logging.disable_progress_bar()
        self._hardware = Hardware.detect(given.model.torch_dtype)
        self._processors = self._sources.processors(in_memory)

    def _load(self) -> None:
        if self._processors:
            self._sampler = load_sampler(self._sources.base, self._sources.sampler, self._hardware)

    def chat(
        self,
        messages: str | Sequence[Message],
        system: str | None = None,
        *,
        images: Any = None,
        **fields: Any,
    ) -> list[Response]:
        """One response, or `n`."""
        requests, reader, *_ = self._process(messages, system, images, fields)
        responses = []
        for request, sample in zip(requests, self._sampler.sample(requests), strict=True):
            reply = reader().read(sample.text, is_last=True)
            finish = "tool_calls" if reply.calls else str(sample.finish)
            parts = reply.content, reply.reasoning, reply.calls
            responses.append(Response(*parts, finish, len(request.prompt), len(sample.ids)))
        return responses

    def stream_chat(
        self,
        messages: str | Sequence[Message],
        system: str | None = None,
        *,
        images: Any = None,
        **fields: Any,
    ) -> Iterator[str]:
        """Yields `response_text` in parts, as it is generated."""
        if fields.get("tools"):
            raise UserError("A stream of text cannot hold tool calls. Use `chat`.")
        replies = self._replies(messages, system, images, fields)
        return (each.content for each in replies if each.content)

    def get_scores(
        self, items: Sequence[str | Sequence[Message]], max_length: int | None = None
    ) -> list[float]:
        """The reward model's score for each text or conversation."""
        if isinstance(items, str):
            raise UserError("`get_scores` takes a list of texts or conversations.")
        bodies = [
            _validated(ScoreRequest, messages=[each], max_length=max_length) for each in items
        ]
        access, refusal = _LocalImages.local(), self._sources.reward_image_refusal
        scorables = [scorable(body.messages[0], access, refusal) for body in bodies]
        return [score.value for score in self._scorer.score(scorables, max_length)]

    @cached_property
    def _scorer(self) -> Scorer:
        if not self._sources.reward:
            raise UserError("There is no reward model. Set `reward_model`.")
        return load_scorer(self._sources.reward, self._hardware)

    def _replies(
        self, messages: Any, system: str | None, images: Any, fields: Any
    ) -> Generator[Reply, None, None]:
        requests, make_reader, *_ = self._process(messages, system, images, fields)
        if len(requests) > 1:
            raise UserError("A stream has one response. Use `chat` for `n` of them.")
        reader = make_reader()
        with closing(self._sampler.stream(requests)) as deltas:
            for _, delta in deltas:
                yield reader.read(raise_errors([delta])[0].text, bool(delta.finish))

    def _process(
        self, messages: Any, system: str | None, images: Any, fields: dict[str, Any]
    ) -> ProcessedInput:
        if not self._processors:
            raise UserError("A reward model cannot write text. Use `get_scores`.")
        if unsupported := _ONLY_OVER_HTTP & fields.keys():
            raise UserError(f"`{min(unsupported)}` is only for the HTTP API.")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        first = [{"role": "system", "content": system}] if system else []
        fields = {key.replace("max_new_", "max_"): value for key, value in fields.items()}
        body = _validated(ChatRequest, messages=[*first, *turns], **fields)
        if not (processor := self._processors.get(body.model or next(iter(self._processors)))):
            raise UserError(f"There is no model {body.model}, only {', '.join(self._processors)}.")
        return processor.chat(body, read_messages(body.messages, _LocalImages.local(), images))


def _validated(body: type[_Body], **fields: Any) -> _Body:
    try:
        return body(**fields)
    except pydantic.ValidationError as error:
        raise UserError(describe_invalid(error.errors())[1]) from None
