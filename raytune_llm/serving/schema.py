"""The bodies of the HTTP API's requests. A field that would be ignored is refused instead."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_CHOICES = 16
MAX_TEXTS = 256
MAX_CHARACTERS = 1_000_000

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ChatMessage(_Body):
    role: Literal["system", "user", "assistant"]
    content: Text


class ChatRequest(_Body):
    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=0)
    stream: Literal[False] | None = False
    user: str | None = None


class ScoreRequest(_Body):
    model: str | None = None
    messages: list[Annotated[Text, Field(min_length=1)]] = Field(min_length=1, max_length=MAX_TEXTS)
    max_length: int | None = Field(None, ge=4)
