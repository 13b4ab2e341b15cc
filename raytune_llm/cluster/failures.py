"""Telling a user's mistake from a fault, under whatever Ray has wrapped it in."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError
from ray.train.v2._internal.exceptions import RayTrainError

from raytune_llm.errors import UserError, first_line

E = TypeVar("E", bound=BaseException)

# torch raises plain RuntimeErrors for a peer that has gone and for a failing device.
_OF_A_MACHINE = re.compile(r"gloo|NCCL|CUDA error|Connection (reset|closed|refused)")
_OF_A_PEER = re.compile(r"Connection (reset|closed) by peer")
_OF_A_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO


@contextmanager
def user_errors_unwrapped() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if mistake := find_cause(error, UserError):
            raise UserError(*mistake.args) from None
        if (cause := find_cause(error, OSError)) and cause.errno in _OF_A_DISK:
            raise cause from None
        raise


def find_cause(error: BaseException, kind: type[E]) -> E | None:
    found = (each for each in _chain(error) if not isinstance(each, RayTaskError))
    return next((each for each in found if isinstance(each, kind)), None)


def describe_fault(error: BaseException) -> str | None:
    """None if to run it again would only repeat it."""
    if find_cause(error, UserError):
        return None
    workers = getattr(error, "worker_failures", {})
    for rank, failure in workers.items():
        if isinstance(failure, RayTrainError):  # the others' errors only follow from this
            return f"Worker {rank} was lost."
    fault = next((each for each in _chain(error) if _is_fault(each)), None)
    if fault and _OF_A_PEER.search(str(fault)):
        return "A worker was lost; the others cannot reach it."
    return f"The workers failed: {first_line(fault)}" if fault else None


def _is_fault(error: BaseException) -> bool:
    if isinstance(error, RayTaskError) or _inner(error):
        return isinstance(error, RayError) and not isinstance(error, RayTaskError)
    if isinstance(error, RayError | RayTrainError | ConnectionError):
        return True
    return isinstance(error, RuntimeError) and bool(_OF_A_MACHINE.search(str(error)))


def _chain(error: BaseException) -> Iterator[BaseException]:
    yield error
    for inner in _inner(error):
        yield from _chain(inner)


def _inner(error: BaseException) -> list[BaseException]:
    names = ("cause", "__cause__", "controller_failure", "health_check_failure")
    inner = [getattr(error, name, None) for name in names]
    inner += getattr(error, "worker_failures", {}).values()
    return [each for each in inner if isinstance(each, BaseException)]
