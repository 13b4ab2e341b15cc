"""The one kind of error that is shown without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Iterable[str], separator: str = ", ", most: int = 3) -> str:
    ordered = sorted(names)
    return separator.join(ordered[:most]) + f" and {len(ordered) - most} more" * (
        len(ordered) > most
    )
