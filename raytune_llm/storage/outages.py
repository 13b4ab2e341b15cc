"""Telling a store's outage from its refusal, and waiting the outage out.

A refusal, as of wrong credentials or a missing bucket, is raised at once. In an outage the call is
repeated with exponential backoff. If the outage lasts, `StorageOutage` is raised, which the restart
policy takes for a fault.
"""

import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from raytune_llm.errors import StorageOutage, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS = 900.0
_FIRST_CONTACT_SECONDS = 30.0  # a store that has never answered may be a mistyped address
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.5, 10.0

# pyarrow raises a plain OSError for all of a store's errors, with the client library's text.
_OUTAGE = re.compile(
    r"""
      AWS\ Error\ (NETWORK_CONNECTION | SERVICE_UNAVAILABLE | INTERNAL_FAILURE | SLOW_DOWN
                  | THROTTLING | REQUEST_TIMEOUT
                  | UNKNOWN\ \(HTTP\ status\ (408 | 429 | 50[0234])\))
    | google::cloud::Status\((UNAVAILABLE | DEADLINE_EXCEEDED | RESOURCE_EXHAUSTED | INTERNAL)
    | Azure\ Error:\ \[\w*\]\ (408 | 429 | 50[0234])
    """,
    re.VERBOSE,
)
# EIO is what a soft NFS mount gives when its server does not answer.
_NETWORK_DISK_ERRNOS = errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN

_reachable = {""}  # the stores that are known to exist, which a disk is
_may_wait = ContextVar("may_wait", default=True)
_is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=bool)


def is_outage(error: Exception) -> bool:
    return getattr(error, "errno", None) in _NETWORK_DISK_ERRNOS or bool(_OUTAGE.search(str(error)))


def mark_reachable(store: str) -> None:
    """For a store that another process has reached: its silence is then no mistyped address."""
    _reachable.add(store)


def retry(call: Callable[[], T], store: str) -> T:
    """The call's result, after as many attempts as an outage of that store takes."""
    if not _may_wait.get():
        return call()
    delay, since = _FIRST_DELAY_SECONDS, None
    while True:
        try:
            with _without_waiting():  # the calls inside it are repeated with it
                result = call()
        except StorageOutage as outage:
            patience = PATIENCE_SECONDS if store in _reachable else _FIRST_CONTACT_SECONDS
            if since is None:
                since = time.monotonic()
                log.warning("%s. Retrying for up to %g s.", str(outage).rstrip("."), patience)
            if time.monotonic() - since >= patience:
                if store in _reachable:
                    raise
                raise UserError(
                    f"{outage}\nCheck the address, or give the same command when the store is up."
                ) from None
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))  # ranks must not keep step
            if _is_abandoned.get()():
                raise
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
            continue
        mark_reachable(store)
        if since is not None:
            log.info("The storage is back after %.0f s.", time.monotonic() - since)
        return result


@contextmanager
def retrying_until(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """For a thread whose writes must not arrive after its run has ended."""
    token = _is_abandoned.set(is_abandoned)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


@contextmanager
def best_effort() -> Iterator[None]:
    """For writes that nothing depends on: the block ends quietly at the storage's first error."""
    with _without_waiting(), suppress(StorageOutage, UserError):
        yield


@contextmanager
def _without_waiting() -> Iterator[None]:
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)
