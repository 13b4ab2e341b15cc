"""An OpenEnv server as an environment: each episode is one session, and its rewards are summed."""

import json
import random
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import Any

import httpx
from openenv.core import GenericEnvClient

from raytune_llm.data.groups import Tool
from raytune_llm.errors import UserError, first_line, redact

_NOT_SENT = ("prompt", "image", "images")  # of what `reset` is given; the rest are columns
_ACTIONS_FAULTS = ("VALIDATION_ERROR", "EXECUTION_ERROR")  # the session outlives these


class _Client(GenericEnvClient):
    async def _ensure_connected(self) -> None:
        """OpenEnv would reconnect in silence, and play the rest of the episode in a new session."""


class OpenEnv:
    """`connect` adds a method for each of the server's tools."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._client: Any = None
        self._reward = 0.0
        self._is_done = False
        self._fault: str | None = None

    def reset(self, **row: Any) -> str | None:
        columns = {name: cell for name, cell in row.items() if name not in _NOT_SENT}
        sent = json.loads(json.dumps(columns, default=str))
        result = self._start(lambda client: client.reset(**sent))
        self._is_done = result.done
        if not (text := _as_text(result.observation)):
            return None
        return f"\n\n{text}" if row.get("prompt") and row["prompt"][-1]["content"] else text

    def get_reward(self) -> float:
        """Raises if the session was lost: the rewards until then are not the episode's."""
        if self._fault:
            raise ConnectionError(self._fault)
        return self._reward

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _start(self, first_request: Callable[[Any], Any]) -> Any:
        """Opens a session. A full server says so only in reply to a request."""
        deadline = time.monotonic() + 0.9 * self._timeout  # before `tool_timeout` hides the cause
        while True:
            self._client = _Client(self._url, message_timeout_s=self._timeout).sync()
            try:
                return first_request(self._client.connect())
            except Exception as error:
                self.close()
                if "CAPACITY_REACHED" not in str(error):
                    raise ConnectionError(self._described(error)) from None
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The OpenEnv server {redact(self._url)} has no free session. Raise its "
                    "`max_concurrent_envs`, or lower `max_concurrent_episodes`."
                )
            time.sleep(random.SystemRandom().uniform(0.05, 0.3))  # forks share `random`'s state

    def _step(self, action: dict[str, Any]) -> str:
        if self._is_done or self._fault:
            raise ValueError("The episode is over.")
        try:
            result = self._client.step(action)
        except Exception as error:
            if any(code in str(error) for code in _ACTIONS_FAULTS):
                raise
            self._fault = self._described(error)
            raise ValueError("The episode is over.") from None
        self._reward += result.reward or 0
        self._is_done = result.done
        is_mcp = action.get("type") == "call_tool"
        text = (_tools_output if is_mcp else _as_text)(result.observation)
        return f"{text}\nThe episode is over." if result.done else text

    def _described(self, error: Exception) -> str:
        return redact(f"The OpenEnv server {self._url} failed: {first_line(error)}")


def connect(url: str, timeout: float) -> OpenEnv:
    return _class_for(url, timeout)(url, timeout)


@cache
def _class_for(url: str, timeout: float) -> type[OpenEnv]:
    """An MCP environment has tools of its own. Any other has one, `step`, that takes an action."""
    try:
        response = httpx.get(f"{url.rstrip('/')}/schema", timeout=timeout / 2)
        action = response.raise_for_status().json()["action"]
        fields = {name: each for name, each in action["properties"].items() if name != "metadata"}
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"No OpenEnv server answers at {url}: {first_line(error)}. Start it, or correct "
            "`environment_factory`."
        ) from None
    if {"tool_name", "arguments"} <= fields.keys():
        with closing(OpenEnv(url, timeout)) as session:
            listed = session._start(lambda client: client.step({"type": "list_tools"}))
        methods = [
            _method(tool["name"], tool["description"], tool["input_schema"], is_mcp=True)
            for tool in listed.observation["tools"]
        ]
    else:
        kept = {key: action[key] for key in ("type", "required", "$defs") if key in action}
        description = action.get("description", "Takes an action in the environment.")
        methods = [_method("step", description, kept | {"properties": fields}, is_mcp=False)]
    return type("OpenEnv", (OpenEnv,), {method.__name__: method for method in methods})


def _method(name: str, description: str, parameters: Tool, is_mcp: bool) -> Callable[..., str]:
    def method(self: OpenEnv, /, **arguments: Any) -> str:
        call = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        return self._step(call if is_mcp else arguments)

    function = {"name": name, "description": description, "parameters": parameters}
    method.__name__ = name
    vars(method)["json_schema"] = {"type": "function", "function": function}
    return method


def _as_text(observation: dict[str, Any]) -> str:
    """`metadata` is left out, since it may hold what the model must not see."""
    shown = {k: v for k, v in observation.items() if k != "metadata" and v not in (None, "")}
    match list(shown.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(shown, ensure_ascii=False)


def _tools_output(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        raise ValueError(error["message"])
    match observation.get("result"):
        case {"content": list(parts)}:
            return "\n".join(part["text"] for part in parts if "text" in part)
        case result:
            return _as_text({"result": result})
