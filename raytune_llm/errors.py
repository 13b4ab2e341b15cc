"""The errors that every package shares, and the helpers that word them and redact credentials."""

import errno
import os
import re
from collections.abc import Iterable
from typing import Any

_MASK = "***"

_USER_INFO = re.compile(
    r"""
    (?: (?<=s3://) [^\s/:@,]* : [^\s@]*             # people paste AWS keys with a bare `/` in them
      | (?<=://) [^\s/:@,]* : (?!\d+[/,"']) [^\s@]*  # user:password, but not host:port/path
      | (?: (?<=http://) | (?<=https://) ) [^\s/?#@,"']+  # a token as the user's name
    ) (?: @ [^\s/@]* (?=@) )* (?=@)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUERY_VALUE = re.compile(
    r"""
    ( [?&] [\w.-]*?
      (?: token | secret | signature | credential | password | passwd | pwd | pass | jwt
        | key (?:[_-]?id)? | sig | sas | auth | authorization | session (?:[_-]?id)? ) = )
    [^\s&#,"'`]* [^\s&#,"'`.:]  # up to a list's comma, or a sentence's punctuation
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MASKED_PARAMETER = re.compile(r"([?&])[\w.-]+=\*\*\*(?:&[\w.-]+=\*\*\*)*(&?)")


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class Refusal(UserError):
    """Every worker raises it alike and stays in a known state, so a client can go on."""


class WorkersLost(Exception):
    """A `TrainingClient` has lost its workers. The message says which state it has gone back to."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class StorageOutage(ConnectionError):
    """A store or a network disk is unreachable or overloaded. It is a fault, and may pass."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class BadRow(Exception):
    """A row that cannot be used. Rows are counted by `reason`; `detail` names field and fix."""

    def __init__(self, reason: str, detail: str, length: int | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.length = length  # in tokens, if the row was tokenised


class MicroBatchTooLarge(Exception):
    """A micro-batch that could be split ran out of memory. The argument is its token count."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a class of its own for this on a GPU, and only a message on a CPU."""
    return type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def with_disk_advice(cause: str, code: int | None = None) -> str:
    """Adds the fix if the errno `code`, or else the text, says that a disk or a quota is full."""
    if any(code == full or os.strerror(full) in cause for full in (errno.ENOSPC, errno.EDQUOT)):
        return f"{cause}. Free some space, and give the same command again."
    return cause


def some_of(names: Iterable[str], separator: str = ", ", most: int = 3) -> str:
    """The first few names in sorted order, and how many more there are."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return separator.join(ordered[:most]) + rest


def redact(text: str) -> str:
    """The text with the credentials in each URI masked, for a message."""
    return _QUERY_VALUE.sub(rf"\1{_MASK}", _USER_INFO.sub(_MASK, text))


def without_secrets(value: Any) -> Any:
    """A copy of JSON-like settings whose URIs have no credentials, for a saved file.

    They still name the same place, so they work with credentials from the environment, and they are
    equal after a key is rotated.
    """
    if isinstance(value, str):
        if (masked := redact(value)) == value:
            return value
        masked = masked.replace(f"://{_MASK}@", "://")
        return _MASKED_PARAMETER.sub(lambda found: found[1] if found[2] else "", masked)
    if isinstance(value, dict):
        return {without_secrets(key): without_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if isinstance(value, tuple):
        return tuple(map(without_secrets, value))
    return value
