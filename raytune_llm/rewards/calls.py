"""How users' functions are called. This runs in the process that holds them."""

import asyncio
import inspect
import json
import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol

from raytune_llm.data.groups import Message, Tool

_OF_THE_ANSWER = {
    "completions",
    "completion_ids",
    "response_token_ids",
    "messages",
    "rollout_infos",
}


class InvalidFunction(Exception):
    """The function can never work as it is. The message goes on from its name."""


class Loadable(Protocol):
    def get(self) -> Callable[..., Any]: ...


class CallFailure(NamedTuple):
    cause: str
    is_timeout: bool = False


class _Text(str):
    """It notes when it is taken for a list of messages, since the function may hide that error."""

    was_mistaken = False

    def __getitem__(self, key: Any) -> str:
        _Text.was_mistaken |= isinstance(key, str)
        found = super().__getitem__(key)
        return _Text(found) if isinstance(key, int) else found

    def __iter__(self) -> Iterator[str]:
        return map(_Text, super().__iter__())

    def __getattr__(self, name: str) -> Any:
        _Text.was_mistaken |= name == "get"
        raise AttributeError(f"'str' object has no attribute {name!r}")


class RewardResult(NamedTuple):
    values: list[float | None]
    takes_messages: bool
    metrics: dict[str, float]  # from `log_metric`
    shown: dict[str, list[str]]  # from `log_extra`


@dataclass(frozen=True)
class RewardCall:
    """It has the arguments of both TRL and ms-swift, and passes those that the function takes."""

    function: str
    arguments: dict[str, Any]  # with `prompts` and `completions` as texts
    as_messages: dict[str, Any]  # those two, as TRL gives them for conversations
    takes_messages: bool
    columns: frozenset[str]  # which of the arguments are the rows' own
    is_whole: bool  # whether it has whole groups, as a function may expect

    def run(self, function: Callable[..., Any]) -> RewardResult:
        _Text.was_mistaken = False
        try:
            found = self._run(function, self.takes_messages)
        except Exception as error:
            if isinstance(error, InvalidFunction) and not self.is_whole:
                raise ValueError(f"For one answer alone, it {error}.") from None
            if not _Text.was_mistaken:
                raise
        return self._run(function, takes_messages=True) if _Text.was_mistaken else found

    def _run(self, function: Callable[..., Any], takes_messages: bool) -> RewardResult:
        metrics: dict[str, float] = {}
        shown: dict[str, list[str]] = {}
        texts = {name: list(map(_Text, self.arguments[name])) for name in self.as_messages}
        arguments: dict[str, Any] = self.arguments | (self.as_messages if takes_messages else texts)
        arguments |= {
            "rollout_infos": list(map(_info, arguments["rollout_infos"])),
            "log_metric": lambda name, value: metrics.update({str(name): float(value)}),
            "log_extra": lambda column, values: shown.update({str(column): list(map(str, values))}),
        }
        found = _call(function, arguments, self.columns)
        return RewardResult(
            _numbers(found, len(arguments["completions"])), takes_messages, metrics, shown
        )


def _call(function: Callable[..., Any], arguments: dict[str, Any], columns: frozenset[str]) -> Any:
    parameters = list(inspect.signature(function).parameters.values())
    rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    names, left, first = {each.name for each in named}, dict(arguments), []
    if named and not names & _OF_THE_ANSWER:
        if (name := named[0].name) in columns:
            raise InvalidFunction(
                f"takes `{name}` first, and that is a column. Call the answers `completions`"
            )
        if name not in arguments:
            first, named = [left.pop("completions")], named[1:]  # as ms-swift passes them
    for each in named:
        if each.default is each.empty and each.name not in arguments:
            raise _lacking(each.name, arguments)
    try:
        return _awaited(function(*first, **{k: v for k, v in left.items() if rest or k in names}))
    except KeyError as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line or ""
        key = str(error.args[0]) if error.args else ""
        if key not in arguments and re.search(rf"\b{rest}\[.{re.escape(key)}.\]", line):
            raise _lacking(key, arguments) from None
        raise


def _lacking(name: str, arguments: dict[str, Any]) -> InvalidFunction:
    return InvalidFunction(
        f"needs `{name}`, which no row has. It can be given: {', '.join(arguments)}"
    )


def _numbers(found: Any, count: int) -> list[float | None]:
    try:
        if isinstance(found, str | dict):
            raise TypeError
        values = [None if value is None else float(value) for value in found]
    except (TypeError, ValueError):
        raise InvalidFunction(f"must return a list of numbers, and gave {found!r:.200}") from None
    if len(values) != count:
        raise InvalidFunction(f"gave {len(values)} rewards for {count} completions")
    return values


@dataclass
class Episode:
    """What a `multi_turn_scheduler` is given after each of the model's turns.

    It returns None to end the episode, messages to reply with, or a text to write on in the
    model's own turn.
    """

    messages: list[Message]  # the last is the model's, with any `tool_calls`
    tools: list[Tool]
    columns: dict[str, Any]  # the row's other columns
    turn: int  # from 1
    is_last: bool  # no turn can follow, so the reply is not used
    info: dict[str, Any] = field(default_factory=dict)  # yours; rewards get it in `rollout_infos`


class TurnResult(NamedTuple):
    reply: list[Message] | str | None
    info: bytes


@dataclass(frozen=True)
class TurnCall:
    function: str
    episode: Episode
    info: bytes  # pickled, since only these processes know the user's classes

    def run(self, function: Callable[..., Any]) -> TurnResult:
        self.episode.info = _info(self.info)
        reply = _awaited(function(self.episode))
        reply = [reply] if isinstance(reply, dict) else reply
        if not isinstance(reply, list | str | None):
            raise InvalidFunction(f"must return messages, a text or None, and gave {reply!r:.200}")
        return TurnResult(json.loads(json.dumps(reply)), pickle.dumps(self.episode.info))


Call = RewardCall | TurnCall


def _info(pickled: bytes) -> dict[str, Any]:
    return pickle.loads(pickled) if pickled else {}


def _awaited(found: Any) -> Any:
    return _loop().run_until_complete(found) if inspect.isawaitable(found) else found


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, because a client that a function keeps is tied to it."""
    return asyncio.new_event_loop()
