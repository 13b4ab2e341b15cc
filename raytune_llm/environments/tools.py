"""Tools and environments as TRL's `GRPOTrainer` defines them, inside an episode's process.

An environment with a `close` is made for one episode, and closed after it. Any other is made once
in its process, and only reset for each episode.
"""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from raytune_llm.config.online import OPENENV
from raytune_llm.config.paths import is_url
from raytune_llm.data.groups import Call, Tool
from raytune_llm.data.images.image import Image
from raytune_llm.data.rows.content import are_parts
from raytune_llm.environments.capacity import own_memory
from raytune_llm.environments.host import Host
from raytune_llm.errors import UserError, first_line
from raytune_llm.rewards.calls import InvalidFunction, RewardCall, RewardResult, awaited
from raytune_llm.rewards.pictures import as_data_uri

Content = str | list[dict[str, Any]]  # a text, or typed parts with images as data URIs

_LIVE, _KEPT = "environment", "kept environments"  # in `Host.state`


class ToolResult(NamedTuple):
    content: Content
    has_failed: bool
    is_shortened: bool


class Description(NamedTuple):
    schemas: list[Tool]
    reward_name: str | None  # that of the environment's class, if it has `get_reward`
    memory: int  # bytes, with the environment open


@dataclass(frozen=True)
class Toolbox:
    """The options `tools` and `environment_factory`. Its methods run in an episode's process."""

    tools: tuple[str, ...]
    factory: str | Mapping[str, str] | None
    timeout: float  # `tool_timeout`

    def describe(self, host: Host) -> dict[str | None, Description]:
        """By environment. Each is made and closed, but not reset."""
        found, importing = {}, 0
        for name in self._factories(host) or [None]:
            environment = self._open(name, host) if self.factory else None
            memory = own_memory()
            schemas = list(map(_schema, self._tools(host)))
            counts = Counter(each["function"]["name"] for each in schemas)
            if repeated := [tool for tool, count in counts.items() if count > 1]:
                raise UserError(f"Two tools are named `{repeated[0]}`. Rename one of them.")
            reward_name = (
                type(environment).__name__ if hasattr(type(environment), "get_reward") else None
            )
            found[name] = Description(schemas, reward_name, memory - importing)
            importing += own_memory() - memory  # transformers, which no episode needs
            with suppress(Exception):  # `close` may need what only `reset` makes
                host.cleanup.close()
        return found

    def reset(
        self, name: str | None, row: dict[str, Any], images: list[Image], host: Host
    ) -> Content | None:
        """Starts an episode, and returns the first observation."""
        reset = self._open(name, host).reset
        if images:
            pictures = [image.open() for image in images]
            row = {"image": pictures[0], "images": pictures} | row
        observation = awaited(reset(**_arguments_for(reset, row)))
        if not (isinstance(observation, str | None) or _is_content(observation)):
            raise InvalidFunction(
                f"must return a text, content parts or None, and gave {observation!r:.200}"
            )
        return observation and _content(observation)

    def call(self, calls: list[Call], most_characters: int, host: Host) -> list[ToolResult]:
        """Runs a turn's calls: the sync ones in order, and then the async ones together."""
        tools = {tool.__name__: tool for tool in self._tools(host)}
        outcomes = [_start(tools, **call["function"]) for call in calls]
        if any(inspect.isawaitable(each.value) for each in outcomes):
            outcomes = awaited(_finish_all(outcomes))
        results = []
        for value, has_failed in outcomes:
            content = shortened(whole := _content(value), most_characters)
            results.append(ToolResult(content, has_failed, content != whole))
        return results

    def _tools(self, host: Host) -> list[Callable[..., Any]]:
        tools: list[Callable[..., Any]] = []
        for reference in self.tools:
            given = host.functions[reference].resolve()
            tools += given if isinstance(given, list | tuple) else [given]
        environment = host.state.get(_LIVE)
        # On the class, since listing an instance's members would evaluate its properties.
        methods = inspect.getmembers(type(environment), inspect.isfunction)
        ours = {"reset", "get_reward", *["close"] * _closes(environment)}
        names = (name for name, _ in methods if not (name.startswith("_") or name in ours))
        return tools + [getattr(environment, name) for name in names]

    def _factories(self, host: Host) -> dict[str | None, Any]:
        if not isinstance(self.factory, str):
            return {name: self._resolve(f, host) for name, f in (self.factory or {}).items()}
        given = self._resolve(self.factory, host)
        return {str(n): f for n, f in given.items()} if isinstance(given, dict) else {None: given}

    def _resolve(self, factory: str, host: Host) -> Any:
        if is_url(factory):
            return partial(host.functions[OPENENV].resolve(), factory, self.timeout)
        return host.functions[factory].resolve()

    def _open(self, name: str | None, host: Host) -> Any:
        kept = host.state.setdefault(_KEPT, {})
        environment = kept[name] if name in kept else self._make(name, host)
        host.state[_LIVE] = environment
        host.cleanup.callback(host.state.pop, _LIVE)
        if _closes(environment):
            host.cleanup.callback(lambda: awaited(environment.close()))
        else:
            kept[name] = environment
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"The environment {type(environment).__name__} needs a `reset` method.")
        return environment

    def _make(self, name: str | None, host: Host) -> Any:
        if not callable(factory := self._factories(host)[name]):
            raise UserError(
                "`environment_factory` must make an environment when it is called, and is "
                f"{factory!r:.100}. Give the class, and not an instance."
            )
        return awaited(factory())


def own_reward(host: Host) -> float | None:
    reward = awaited(host.state[_LIVE].get_reward())
    try:
        return None if reward is None else float(reward)
    except (TypeError, ValueError):
        raise InvalidFunction(f"must return a number, and gave {reward!r:.200}") from None


def score_live(reference: str, call: RewardCall, host: Host) -> RewardResult:
    """For a reward function that reads `environments`."""
    return call.run(host.get(reference), [host.state[_LIVE]])


def shortened(content: Content, most_characters: int) -> Content:
    """Each longer text loses its middle. Errors and summaries tend to be at the end."""
    if isinstance(content, list):
        return [
            part | {"text": shortened(text, most_characters)} if (text := _text(part)) else part
            for part in content
        ]
    if len(content) <= most_characters:
        return content
    half = most_characters // 2
    return f"{content[:half]}[truncated]{content[len(content) - half :]}"


def longest_text(content: Content) -> int:
    return len(content) if isinstance(content, str) else max(len(_text(part)) for part in content)


def _text(part: dict[str, Any]) -> str:
    return text if isinstance(text := part.get("text"), str) else ""


class _Outcome(NamedTuple):
    value: Any
    has_failed: bool = False

    @classmethod
    def of_error(cls, error: BaseException) -> "_Outcome":
        return cls({"error": str(error) or type(error).__name__}, True)


def _start(tools: dict[str, Callable[..., Any]], name: str, arguments: dict[str, Any]) -> _Outcome:
    try:
        if name not in tools:
            raise ValueError(f"Tool {name} not found.")
        return _Outcome(tools[name](**arguments))
    except (Exception, SystemExit) as error:
        return _Outcome.of_error(error)


async def _finish_all(outcomes: list[_Outcome]) -> list[_Outcome]:
    async def finish(outcome: _Outcome) -> _Outcome:
        try:
            return _Outcome(await outcome.value) if inspect.isawaitable(outcome.value) else outcome
        except (Exception, SystemExit) as error:
            return _Outcome.of_error(error)

    return await asyncio.gather(*map(finish, outcomes))


def _content(value: Any) -> Content:
    """Half of a surrogate pair, as a file name may hold, becomes `?`: no tokenizer takes it."""
    if not _is_content(value):
        return str(value).encode(errors="replace").decode()
    text = json.dumps(value, default=as_data_uri, ensure_ascii=False)
    return json.loads(text.encode(errors="replace"))


def _is_content(value: Any) -> bool:
    """A list of records, such as [{"type": "file", "path": "a.py"}], is data and not parts."""
    return are_parts(value) and all(map(_holds_text_or_image, value))


def _holds_text_or_image(part: dict[str, Any]) -> bool:
    if "image" in part["type"]:
        return len(part) == 2 or "image" in part or "image_url" in part
    return "text" in part["type"] and isinstance(part.get("text"), str)


def _closes(environment: Any) -> bool:
    """A `close` that needs arguments, as in `close(ticket)`, is a tool."""
    if not callable(getattr(type(environment), "close", None)):
        return False
    try:
        inspect.signature(environment.close).bind()
    except TypeError:
        return False
    return True


def _arguments_for(reset: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(reset).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if missing := [
        each.name for each in named if each.default is each.empty and each.name not in row
    ]:
        raise InvalidFunction(f"needs `{missing[0]}`, and the row has only {', '.join(row)}")
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return row
    return {each.name: row[each.name] for each in named if each.name in row}


def _schema(tool: Any) -> Tool:
    from transformers.utils import get_json_schema  # slow to import, and only the probe needs it

    if not inspect.isroutine(tool):
        raise UserError(f"A tool must be a function or a method, and one is {tool!r:.100}.")
    if schema := getattr(tool, "json_schema", None):  # an OpenEnv server's own
        return schema
    try:
        return json.loads(json.dumps(get_json_schema(tool)))
    except Exception as error:
        raise UserError(
            f"The tool `{tool.__name__}` has no usable schema: {first_line(error).rstrip('.!')}. "
            "Give each argument a type hint, and describe it under `Args:` in the docstring. A "
            "method that is no tool needs a name that starts with `_`."
        ) from None
