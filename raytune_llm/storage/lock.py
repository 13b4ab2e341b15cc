"""A lock that keeps a second writer out of a folder, and that a killed holder cannot leave stuck.

On a disk it is an `flock`. In an object store it is a lease that the holder keeps renewing.
"""

import fcntl
import logging
import os
import re
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytune_llm.errors import UserError
from raytune_llm.storage.location import STAGING_SUFFIX, Location
from raytune_llm.storage.outages import best_effort, mark_reachable

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"

_CONTENT = re.compile(rb"[\w-]*( [0-9a-f]{32})?|\0+")  # a loss of power may leave zeros
_RENEWAL_SECONDS = 3.0
_MISSED_RENEWALS = 5


@contextmanager
def locked(folder: Location) -> Iterator[str]:
    """Holds the folder's lock for the block. Yields the token that is written in the lock file."""
    token, lock = uuid.uuid4().hex, folder / LOCK_FILE
    _refuse_foreign(lock)
    with (_held_by_kernel if folder.is_local else _leased)(lock, token):
        yield token


def holder(folder: Location) -> str:
    """The token in the folder's lock file, as this node sees it."""
    return (folder / LOCK_FILE).read().decode().partition(" ")[0]


def require_shared(folder: Location, token: str) -> None:
    """On a worker: the folder must be the very one that the driver has locked."""
    mark_reachable(folder.store)
    if holder(folder) != token:
        raise UserError(
            f"The node {socket.gethostname()} does not share {folder} with the driver. On several "
            "nodes, `output_dir` must be a URI such as s3://bucket/run, or on a shared disk."
        )


def _refuse_foreign(lock: Location) -> None:
    lock.refuse_link()
    if lock.is_hard_link:
        raise UserError(f"{lock} is a hard link to another file. Move it away.")
    if lock.is_folder or not _CONTENT.fullmatch(lock.read()):
        raise UserError(f"{lock} is not one that raytune-llm wrote. Move it away.")


def _in_use(lock: Location) -> UserError:
    return UserError(f"Another run is using {lock.parent}. Choose another folder.")


@contextmanager
def _held_by_kernel(lock: Location, token: str) -> Iterator[None]:
    with lock.parent.writing():
        file = Path(lock.name).open("ab", buffering=0)  # noqa: SIM115 (closed below)
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(lock) from None
        if not os.fstat(file.fileno()).st_nlink:  # its holder left after we had opened it
            raise _in_use(lock)
        try:
            (lock.parent / STAGING_SUFFIX).remove()  # a killed run's may be what fills the disk
            file.truncate(0)
            lock.append(token.encode())
            yield
        finally:
            lock.remove()


@contextmanager
def _leased(lock: Location, token: str) -> Iterator[None]:
    """The holder keeps rewriting the file, so an unchanged one is stale. No clock is read."""
    if found := lock.read():
        log.info("%s is locked. Watching whether that run still lives.", lock.parent)
        for _ in range(_MISSED_RENEWALS):
            time.sleep(_RENEWAL_SECONDS)
            if lock.read() not in (found, b""):
                raise _in_use(lock)
    lock.write(token.encode())
    time.sleep(_RENEWAL_SECONDS / 3)  # of two that came at once, the later writer stays
    if holder(lock.parent) != token:
        raise _in_use(lock)
    is_over = threading.Event()
    renewing = threading.Thread(target=_renew, args=(lock, token, is_over), daemon=True)
    renewing.start()
    try:
        yield
    finally:
        is_over.set()
        renewing.join()
        with best_effort():
            if holder(lock.parent) == token:
                lock.remove()


def _renew(lock: Location, token: str, is_over: threading.Event) -> None:
    while not is_over.wait(_RENEWAL_SECONDS):
        with best_effort():  # a write that had waited could overwrite a new holder's token
            if holder(lock.parent) not in (token, ""):
                log.warning("Another run has taken over %s, so this one ends now.", lock.parent)
                os.kill(os.getpid(), signal.SIGKILL)  # a graceful end would write to the folder
            lock.write(f"{token} {uuid.uuid4().hex}".encode())
