"""Showing a user's mistake as itself, from under whatever Ray has wrapped it in."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayTaskError

from raytune_llm.errors import UserError


@contextmanager
def user_errors_unwrapped() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if mistake := _find_user_error(error):
            raise UserError(*mistake.args) from None
        raise


def _find_user_error(error: BaseException | None) -> UserError | None:
    if error is None or (isinstance(error, UserError) and not isinstance(error, RayTaskError)):
        return error
    inner = [getattr(error, "cause", None), error.__cause__]
    inner += getattr(error, "worker_failures", {}).values()
    return next(filter(None, map(_find_user_error, inner)), None)
