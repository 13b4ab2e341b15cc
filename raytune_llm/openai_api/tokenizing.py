"""vLLM's `/tokenize` and `/detokenize`. The ids are those of a completion's prompt."""

from typing import Any

from fastapi.responses import JSONResponse, Response
from pydantic import Field, model_validator

from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.tokens import vocabulary_ids
from raytune_llm.openai_api.choices import Json
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.input_processor import InputProcessor, read_messages
from raytune_llm.openai_api.schema import Body, ChatRequest, Rendering, TokenId

_OF_MESSAGES = {"messages", "tools", *Rendering.model_fields} - {"add_special_tokens"}


class TokenizeRequest(Rendering):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = Field(None, min_length=1)
    tools: list[Json] = Field([], max_length=128)
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Any:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either `prompt` or `messages`")
        if self.prompt is not None:
            if unused := _OF_MESSAGES & self.model_fields_set:
                raise ValueError(f"`{min(unused)}` needs `messages`")
            if "add_special_tokens" not in self.model_fields_set:
                self.add_special_tokens = True
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[TokenId]


def tokenize(body: TokenizeRequest, processor: InputProcessor, access: ImageAccess) -> Response:
    template = processor.template
    if body.prompt is not None:
        ids = template.encode_plain(processor.limit_tokenised(body.prompt), body.add_special_tokens)
    else:
        chat = ChatRequest(**body.model_dump(exclude={"prompt", "return_token_strs"}))
        ids = vocabulary_ids(processor.chat_prompt(chat, read_messages(chat.messages, access)))
    texts = list(map(template.id_to_token, ids)) if body.return_token_strs else None
    sizes = {"count": len(ids), "max_model_len": processor.positions}
    return JSONResponse(sizes | {"tokens": ids, "token_strs": texts})


def detokenize(body: DetokenizeRequest, processor: InputProcessor) -> Json:
    template = processor.template
    if not all(map(template.id_to_token, set(body.tokens))):
        raise ApiError(400, "`tokens` has an id that no token has.", param="tokens")
    (text,) = template.tokenizer.decode_batch([body.tokens], False)  # which lets other threads run
    return {"prompt": text}
