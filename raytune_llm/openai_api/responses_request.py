"""A request of the Responses API, and the chat request that means the same. Nothing is stored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from raytune_llm.data.groups import Message
from raytune_llm.openai_api.choices import Json
from raytune_llm.openai_api.errors import ApiError, describe_invalid
from raytune_llm.openai_api.schema import Body, ChatRequest, Effort, Hints, Sampling

_STATEFUL = ("previous_response_id", "conversation", "store", "background", "prompt")


class _Item(Body):
    """Output that a client sends back has ids, statuses and its own parsed values, too."""

    model_config = ConfigDict(extra="ignore")


class _TextPart(_Item):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _ImagePart(_Item):
    type: Literal["input_image"]
    image_url: str


def _as_parts(value: Any) -> Any:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


_Part = Annotated[_TextPart | _ImagePart, Field(discriminator="type")]
_Parts = Annotated[list[_Part], BeforeValidator(_as_parts)]


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Thought(_Item):
    type: Literal["reasoning"]
    content: list[_TextPart] = Field([])
    summary: list[_TextPart] = Field([])


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


def _as_items(value: Any) -> Any:
    """A text is the user's message, and a message may leave out its `type`."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | each if isinstance(each, dict) else each for each in items]


_InputItem = Annotated[_Message | _Thought | _Call | _Result, Field(discriminator="type")]


class _Input(Body):
    """Checked apart from the body, and so on a thread: a long conversation takes a while."""

    input: list[_InputItem]


class _FunctionChoice(Body):
    type: Literal["function"]
    name: str


class _Function(_FunctionChoice):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # none is written: the reasoning comes in full


class _TextOptions(Body):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class _StreamOptions(Body):
    include_obfuscation: Literal[False] = False


class ResponsesRequest(Hints):
    model: str | None = None
    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(min_length=1, max_length=2**14)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    tools: list[_Function] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | _FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field([])  # it comes as plain text
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"

    # vLLM's. The chat request checks their values.
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json = Field({})

    # These need a server that stores responses, and are refused unless they are off.
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    prompt: Json | None = None
    store: bool = False
    background: bool = False

    def as_chat(self) -> ChatRequest:
        if name := next((each for each in _STATEFUL if getattr(self, each)), None):
            fix = "Leave it out, and send the whole conversation, earlier output too, as `input`."
            raise ApiError(400, f"`{name}` needs a server that stores responses. {fix}", param=name)
        shared = Sampling.model_fields.keys() - {"stream_options"}
        fields = self.model_dump(include=shared | {"parallel_tool_calls", "chat_template_kwargs"})
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        fields |= {
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(each.model_dump(exclude_none=True)) for each in self.tools],
            "tool_choice": choice if isinstance(choice, str) else _nested(choice.model_dump()),
            "reasoning_effort": self.reasoning.effort,
            "response_format": _nested(self.text.format),
        }
        try:
            messages = first + _messages(_Input.model_validate({"input": self.input}).input)
            return ChatRequest.model_validate(fields | {"messages": messages})
        except ValidationError as error:
            where, message = describe_invalid(error.errors())
            if where == "response_format":
                where, message = "text", message.replace(where, "text.format", 1)
            raise ApiError(400, message, param=where) from None


def _nested(flat: Json) -> Json:
    """The chat API keeps an object's fields under its type's name."""
    kind, rest = flat.get("type"), {key: value for key, value in flat.items() if key != "type"}
    return {"type": kind} | ({str(kind): rest} if rest else {})


def _messages(items: list[_InputItem]) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items."""
    messages: list[Message] = []

    def answer(*lacking: str) -> Message:
        last = messages[-1] if messages else {"role": ""}
        if last["role"] != "assistant" or any(map(last.get, lacking)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case _Thought():
                if text := "\n".join(part.text for part in item.content or item.summary):
                    turn = answer("reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = text
            case _Message(role="assistant"):
                answer("content")["content"] = _content(item.content)
            case _Message():
                messages.append({"role": item.role, "content": _content(item.content)})
            case _Call():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            case _Result():
                content = _content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
    return messages


def _content(parts: list[_Part]) -> str | list[Json]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in parts
    ] or ""
