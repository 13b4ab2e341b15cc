"""A chat completion as the Responses API's output items and events.

A whole response is built from the same steps as a stream, whose events are then not sent.
"""

import json
import time
import uuid
from typing import Any

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.openai_api.choices import Json
from raytune_llm.openai_api.errors import ApiError
from raytune_llm.openai_api.responses import ResponseWriter
from raytune_llm.openai_api.responses_request import ResponsesRequest

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("store", "temperature", "text", "tool_choice", "tools", "top_p", "truncation", "user"),
}
_PART_OF = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesWriter(ResponseWriter):
    """Takes over a chat request's one choice."""

    def __init__(
        self, chat: ResponseWriter, body: ResponsesRequest, template: ChatTemplate
    ) -> None:
        super().__init__(chat.body, chat.model, chat.requests, chat.choices)
        self._template, self._output = template, _Output(body.stream)
        self._response: Json = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{body.request_id or uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        for kind in ("created", "in_progress"):
            self._output.emit(kind, response=self._response)

    def _whole(self, choices: list[Json]) -> Json:
        self._chunks(choices)
        return self._response

    def _chunks(self, choices: list[Json]) -> str:
        for choice in choices:
            message = choice.get("delta") or choice.get("message", {})
            for kind, key in (("reasoning", "reasoning_content"), ("message", "content")):
                if text := message.get(key):
                    self._output.add_text(kind, text)
            for call in message.get("tool_calls", ()):
                self._output.add_call(call)
            if finish := choice["finish_reason"]:
                self._finish("incomplete" if finish == "length" else "completed")
        return self._output.take_events()

    def _failure(self, error: ApiError) -> str:
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.detail}}
        self._output.emit("failed", response=self._response)
        return self._output.take_events()

    def _closing(self) -> str:
        return ""

    def _finish(self, status: str) -> None:
        if not self._output.items:
            self._output.add_text("message", "")
        self._output.close(status)
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": self._tokens()}
        self._output.emit(status, response=self._response)

    def _tokens(self) -> Json:
        """The parser works on text, so the reasoning is tokenised again to be counted."""
        usage, items = self._usage(), self._output.items
        thoughts = (item["content"][0]["text"] for item in items if item["type"] == "reasoning")
        count = sum(len(self._template.encode_plain(text, False)) for text in thoughts)
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(count, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }


class _Output:
    """The items so far, of which only the last may be open, and the events that tell of them."""

    def __init__(self, is_streamed: bool) -> None:
        self.items: list[Json] = []
        self._is_streamed, self._count = is_streamed, 0
        self._events: list[str] = []
        self._open_kind: str | None = None
        self._pieces: list[str] = []

    def emit(self, kind: str, **fields: Any) -> None:
        if self._is_streamed:
            event = {"type": f"response.{kind}", "sequence_number": self._count} | fields
            self._events.append(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n")
            self._count += 1

    def take_events(self) -> str:
        text, self._events = "".join(self._events), []
        return text

    def add_text(self, kind: str, text: str) -> None:
        if kind != self._open_kind:
            part: Json = {"type": _PART_OF[kind], "text": ""}
            if kind == "message":
                self._open(kind, "msg", role="assistant", content=[])
                part |= {"annotations": [], "logprobs": []}
            else:
                self._open(kind, "rs", summary=[], content=[])
            self.items[-1]["content"].append(part)
            self._emit_in_item("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        self._emit_text("delta", delta=text)

    def add_call(self, call: Json) -> None:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self._open("function_call", "fc", call_id=call["id"], name=name, arguments="")
        self.items[-1]["arguments"] = arguments
        self._emit_in_item("function_call_arguments.delta", delta=arguments)
        self._emit_in_item("function_call_arguments.done", name=name, arguments=arguments)

    def close(self, status: str = "completed") -> None:
        if not self._open_kind:
            return
        item = self.items[-1]
        for part in item.get("content", ()):
            part["text"] = "".join(self._pieces)
            self._emit_text("done", text=part["text"])
            self._emit_in_item("content_part.done", content_index=0, part=part)
        item["status"], self._open_kind, self._pieces = status, None, []
        self.emit("output_item.done", output_index=len(self.items) - 1, item=item)

    def _open(self, kind: str, id_prefix: str, **fields: Any) -> None:
        self.close()
        item = {"id": f"{id_prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
        self.items.append(item | fields)
        self._open_kind = kind
        self.emit("output_item.added", output_index=len(self.items) - 1, item=self.items[-1])

    def _emit_text(self, step: str, **fields: Any) -> None:
        kind = self.items[-1]["type"]
        fields |= {"logprobs": []} if kind == "message" else {}
        self._emit_in_item(f"{_PART_OF[kind]}.{step}", content_index=0, **fields)

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        self.emit(kind, item_id=self.items[-1]["id"], output_index=len(self.items) - 1, **fields)
