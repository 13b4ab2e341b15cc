"""The one kind of error that is shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
