"""The errors that every package shares, and helpers for their messages."""

from collections.abc import Iterable

from raytune_llm.redaction import redact


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class PassTooLarge(Exception):
    """A pass ran out of memory, and can be divided. Its argument is the tokens that it had."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for that on a GPU, and only a text on a CPU."""
    return type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Iterable[str], separator: str = ", ", most: int = 3) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return separator.join(ordered[:most]) + rest
