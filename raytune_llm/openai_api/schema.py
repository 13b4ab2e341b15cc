"""The HTTP API's request bodies. A field that would be ignored is rejected instead."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

MAX_CHOICES = 128  # over all of a request's prompts
MAX_TEXTS = 256

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_Object = dict[str, Any]
_Text = Annotated[str, Field(min_length=1)]
_Stop = Annotated[str, Field(max_length=256)]  # an empty one stops nothing


def _as_list(value: Any) -> Any:
    """One text, or one list of token ids, may stand for a list of them."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_ids else value


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        json.dumps(body, ensure_ascii=False, default=str).encode()  # refuses half a surrogate pair
        return {key: value for key, value in body.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    schema_: _Object = Field({"type": "object"}, alias="schema")
    strict: bool = False  # the schema is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("`json_schema` and that `type` need each other")
        return self


class StructuredOutputs(Body):
    json_: _Object | str | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = Field(None, min_length=1)
    choice: list[_Text] | None = Field(None, min_length=1, max_length=4096)

    @model_validator(mode="after")
    def _has_one(self) -> "StructuredOutputs":
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of `json`, `json_object`, `regex` and `choice`")
        return self


class Hints(Body):
    """Fields that do not affect the completion."""

    user: str | None = None
    metadata: dict[str, str] = {}
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: _Object = {}
    request_id: str | None = Field(None, max_length=256)  # vLLM's, like the next two
    session_id: str | None = None
    priority: Literal[0] = 0


class Sampling(Hints):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_as_list)] = Field([], max_length=64)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # These are not OpenAI's. vLLM and LLaMA-Factory have them.
    do_sample: bool | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    stop_token_ids: list[TokenId] = Field([], max_length=64)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    bad_words: list[Annotated[_Stop, Field(pattern=r"\S")]] = Field([], max_length=64)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"

    # lm-eval passes these on from a task's settings for transformers, beside its own `max_tokens`.
    max_new_tokens: int | None = Field(None, ge=1)
    num_beams: Literal[1] | None = None


class _Named(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: _Named


class Rendering(Body):
    """vLLM's fields for how messages become a prompt."""

    chat_template_kwargs: _Object = Field({}, max_length=64)
    add_generation_prompt: bool | None = None  # unset: true, unless the last message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def starts_a_turn(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message


class ChatRequest(Sampling, Rendering):
    messages: list[_Object] = Field(min_length=1, examples=[[{"role": "user", "content": "Hi"}]])
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[_Object] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]
    reasoning_effort: Effort | None = None
    verbosity: Literal["medium"] = "medium"
    prediction: _Object | None = None  # which could only make the same completion faster


class CompletionRequest(Sampling):
    prompt: Annotated[list[str] | list[list[StrictInt]], BeforeValidator(_as_list)] = Field(
        min_length=1, max_length=MAX_CHOICES
    )
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    prompt_logprobs: int | None = Field(None, ge=0, le=128)
    best_of: Literal[1] = 1
    add_special_tokens: bool = True


def _not_a_turn(item: Any) -> Any:
    if isinstance(item, dict):
        raise ValueError("give texts or whole conversations, as [[turn, turn], ...]")
    return item


_Scored = Annotated[_Text | list[_Object], BeforeValidator(_not_a_turn)]


class ScoreRequest(Body):
    model: str | None = None
    messages: list[_Scored] = Field(min_length=1, max_length=MAX_TEXTS)
    max_length: int | None = Field(None, ge=4)


class UnloadRequest(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadRequest(UnloadRequest):
    lora_path: str | None = Field(None, max_length=4096, pattern=r"^[^\x00]+$")
    load_inplace: bool = False
