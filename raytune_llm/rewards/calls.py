"""A call of a reward function, as a `FunctionPool` worker runs it.

A call is pickled in the trainer, and its `run` executes in the worker that holds the user's code.
"""

import asyncio
import inspect
import pickle
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

from raytune_llm.rewards.pictures import Pictures
from raytune_llm.rewards.verl import batched_if_verls

_COMPLETION_ARGUMENTS = {
    "completions",
    "completion_ids",
    "response_token_ids",
    "messages",
    "rollout_infos",
    "environments",
}
_MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "name")


class InvalidFunction(Exception):
    """The function's signature or return value is wrong, so no retry can help.

    The message continues a sentence that starts with the function's name: "needs `solution`".
    """


class Loadable(Protocol):
    """A picklable reference to a function: a built-in reward, or a user's `file.py:name`."""

    def get(self) -> Callable[..., Any]: ...


class CallFailure(NamedTuple):
    """Returned in place of a result if the function raised, timed out or crashed."""

    cause: str
    is_timeout: bool = False


class DriverCall(NamedTuple):
    """A worker asks its pool to run this on the driver's node, such as to read an image there."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _WatchedText(str):
    """A text that records when a function indexes it like a list of messages.

    Functions written for TRL may expect either form, and may catch the error that the wrong one
    causes. So the misuse itself is the signal to call again with messages.
    """

    was_used_as_messages = False
    was_measured = False  # `len` takes either form, and so cannot show which is meant

    def __len__(self) -> int:
        _WatchedText.was_measured = True
        return super().__len__()

    def __bool__(self) -> bool:
        return self != ""

    def __getitem__(self, key: Any) -> str:
        _WatchedText.was_used_as_messages |= isinstance(key, str)
        result = super().__getitem__(key)
        return _WatchedCharacter(result) if isinstance(key, int) else result

    def __iter__(self) -> Iterator[str]:
        return map(_WatchedCharacter, super().__iter__())

    def __getattr__(self, name: str) -> Any:
        _WatchedText.was_used_as_messages |= name == "get"
        raise AttributeError(f"'str' object has no attribute {name!r}")


class _WatchedCharacter(_WatchedText):
    """What a function gets in place of a message. `"tool_calls" in message` raises no error."""

    def __contains__(self, key: Any) -> bool:
        _WatchedText.was_used_as_messages |= key in _MESSAGE_KEYS
        return super().__contains__(key)


class _ReadsEnvironments(BaseException):
    """Of this class, so that a function's own `except Exception` does not hide it."""


class _AbsentEnvironments(Sequence[Any]):
    """Stands in for `environments` outside their episodes, to find the functions that read them."""

    def __len__(self) -> int:
        raise _ReadsEnvironments

    def __getitem__(self, index: Any) -> Any:
        raise _ReadsEnvironments


class RewardResult(NamedTuple):
    values: list[float | None]
    takes_messages: bool  # the function expects message lists, not texts
    metrics: dict[str, float]  # from `log_metric`
    extras: dict[str, list[str]]  # from `log_extra`
    needs_environments: bool = False  # so it has no values, and must run inside the episodes
    measures_text: bool = False  # it took the `len` of a prompt or a completion


@dataclass(frozen=True)
class RewardCall:
    """Holds the arguments of both TRL and ms-swift, and passes those that the function takes."""

    function: str
    arguments: dict[str, Any]  # with `prompts` and `completions` as texts
    as_messages: dict[str, Any]  # those two as message lists, as TRL passes them for chats
    takes_messages: bool
    columns: frozenset[str]  # the arguments that are columns of the dataset
    has_whole_groups: bool  # false when a failed group is retried one completion at a time
    has_environments: bool = False  # the run has an `environment_factory`

    def run(self, function: Callable[..., Any], environments: Sequence[Any] = ()) -> RewardResult:
        """Only an episode's own process can give the live `environments`."""
        if not self.has_environments:
            return self._run_either_way(function)
        if environments or not _names_environments(function):
            given = {"environments": environments or _AbsentEnvironments()}
            with suppress(_ReadsEnvironments):
                return replace(self, arguments=self.arguments | given)._run_either_way(function)
        return RewardResult([], False, {}, {}, needs_environments=True)

    def _run_either_way(self, function: Callable[..., Any]) -> RewardResult:
        """With texts, or else with messages."""
        _WatchedText.was_used_as_messages = _WatchedText.was_measured = False
        try:
            result = self._run(function, self.takes_messages)
        except Exception as error:
            if isinstance(error, InvalidFunction) and not self.has_whole_groups:
                raise ValueError(f"For a single completion, it {error}.") from None
            if not _WatchedText.was_used_as_messages:
                raise
        if _WatchedText.was_used_as_messages:
            return self._run(function, takes_messages=True)
        return result._replace(measures_text=_WatchedText.was_measured)

    def _run(self, function: Callable[..., Any], takes_messages: bool) -> RewardResult:
        metrics: dict[str, float] = {}
        extras: dict[str, list[str]] = {}
        texts = {name: list(map(_WatchedText, self.arguments[name])) for name in self.as_messages}
        arguments: dict[str, Any] = self.arguments | (self.as_messages if takes_messages else texts)
        arguments |= {
            "rollout_infos": list(map(unpickle_info, arguments["rollout_infos"])),
            "log_metric": lambda name, value: metrics.update({str(name): float(value)}),
            "log_extra": lambda name, values: extras.update({str(name): list(map(str, values))}),
        }
        if "images" not in self.columns:
            arguments["images"] = Pictures(arguments["images"])
        result = _call(batched_if_verls(function), arguments, self.columns)
        return RewardResult(
            _as_rewards(result, len(arguments["completions"])), takes_messages, metrics, extras
        )


def _names_environments(function: Callable[..., Any]) -> bool:
    """In its signature, or as in `kwargs["environments"]`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    constants = code.co_consts if code else ()
    return "environments" in (*inspect.signature(function).parameters, *constants)


def _call(function: Callable[..., Any], arguments: dict[str, Any], columns: frozenset[str]) -> Any:
    """Matches the arguments to the function's signature, and awaits the result if it is async."""
    parameters = list(inspect.signature(function).parameters.values())
    kwargs_name = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    names, keywords, positional = {each.name for each in named}, dict(arguments), []
    if named and not names & _COMPLETION_ARGUMENTS:
        if (name := named[0].name) in columns:
            raise InvalidFunction(
                f"takes `{name}` first, and that is a column. Take `completions` first"
            )
        if name not in arguments:
            positional, named = [keywords.pop("completions")], named[1:]  # as ms-swift passes them
    for each in named:
        if each.default is each.empty and each.name not in arguments:
            raise _missing_argument(each.name, arguments)
    keywords = {key: value for key, value in keywords.items() if kwargs_name or key in names}
    if "images" in names:  # a function that takes only `**kwargs` may never read them
        keywords["images"] = list(keywords["images"])
    try:
        return awaited(function(*positional, **keywords))
    except KeyError as error:  # `kwargs["solution"]` also asks for a column
        line = traceback.extract_tb(error.__traceback__)[-1].line or ""
        key = str(error.args[0]) if error.args else ""
        if key not in arguments and re.search(rf"\b{kwargs_name}\[.{re.escape(key)}.\]", line):
            raise _missing_argument(key, arguments) from None
        raise


def _missing_argument(name: str, arguments: dict[str, Any]) -> InvalidFunction:
    return InvalidFunction(
        f"needs `{name}`, which no row has. It can be given: {', '.join(arguments)}"
    )


def _as_rewards(result: Any, count: int) -> list[float | None]:
    try:
        if isinstance(result, str | dict):
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise InvalidFunction(f"must return a list of numbers, and gave {result!r:.200}") from None
    if len(values) != count:
        raise InvalidFunction(f"gave {len(values)} rewards for {count} completions")
    return values


def unpickle_info(pickled: bytes) -> dict[str, Any]:
    return pickle.loads(pickled) if pickled else {}


def awaited(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, because an async client that a function keeps is bound to it."""
    return asyncio.new_event_loop()
