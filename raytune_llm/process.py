"""Temporary changes to process-wide state: environment, garbage collector, modules and signals."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a block, and then restores only what has changed.

    `mock.patch.dict` empties the environment and fills it again. That can crash a native thread,
    such as one of Ray's, that is in `getenv` meanwhile.
    """
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which takes a sixth of the time to import transformers."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def never_collected() -> Iterator[None]:
    """Freezes what the block imports, so that DeepSpeed's many garbage collections skip it.

    They also skip everything else that is alive by then, so use this only at the start of our own
    processes.
    """
    modules = len(sys.modules)
    with without_collection():
        yield
        if len(sys.modules) > modules:
            gc.freeze()


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Makes a package look uninstalled to libraries that probe for it during the block."""
    imported = sys.modules.pop(package, None)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        sys.modules.update({package: imported} if imported else {})


class Terminated(SystemExit):
    """SIGTERM stopped the work."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def handled(number: int, handler: Any) -> Iterator[None]:
    """Sets a signal handler for a block, then restores the earlier one whatever was set since."""
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def handler_restored(number: int) -> AbstractContextManager[None]:
    """For a call into a library that sets a signal handler and leaves it in place."""
    return handled(number, signal.getsignal(number))


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C would at that moment, and then raises `Terminated`."""
    has_come = False

    def interrupt(_: int, frame: Any) -> None:
        nonlocal has_come
        has_come, handler = True, signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    try:
        with handled(signal.SIGTERM, interrupt):
            yield
    except KeyboardInterrupt:
        if has_come:
            raise Terminated from None
        raise
