"""The one kind of error that is shown without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + f" and {len(ordered) - 3} more" * (len(ordered) > 3)
