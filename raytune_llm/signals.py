"""Stopping in good order when a signal asks for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Terminated(SystemExit):
    """SIGTERM stopped the work."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def handled(number: int, handler: Any) -> Iterator[None]:
    """Afterwards the earlier handler is back, whoever has set one meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # only that one may set them
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """SIGTERM does what Ctrl-C would at that moment, and the work ends with `Terminated`."""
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
