"""Inside an episode's process: it runs calls on the user's code, and cleans up after them."""

import asyncio
import faulthandler
import gc
import os
import pickle
import random
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import psutil

from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import CallFailure, DriverCall, InvalidFunction, awaited
from raytune_llm.storage.copies import DriverNode
from raytune_llm.user_code import UserFunction, users_traceback

HEADER = struct.Struct("!Q")  # the length of a pickled message, or the number of a process
GRACE_SECONDS = 5.0  # for a process that is told to stop, before it is killed


@dataclass
class Host:
    """What a call is given. It lives as long as its process, which plays episode after episode."""

    functions: Mapping[str, UserFunction]  # by the name that the config gives
    callables: dict[str, Callable[..., Any]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # what calls leave for later ones
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs when the episode ends, however

    def get(self, reference: str) -> Callable[..., Any]:
        """The user's function. A class is instantiated once."""
        if reference not in self.callables:
            self.callables[reference] = self.functions[reference].get()
        return self.callables[reference]


class Order(NamedTuple):
    """A call, as it is sent to the process."""

    call: Callable[[Host], Any]
    name: str  # of the user's code that it runs, for errors
    seed: int | None  # with an episode's first call


class _Stopped(KeyboardInterrupt):
    """Of this class, so that neither `except Exception` nor an event loop holds it up."""


def framed(message: Any) -> bytes:
    pickled = pickle.dumps(message)
    return HEADER.pack(len(pickled)) + pickled


def receive(stream: BinaryIO) -> Any:
    if len(header := stream.read(HEADER.size)) < HEADER.size:
        raise EOFError
    return pickle.loads(stream.read(*HEADER.unpack(header)))


def end_episode(host: Host) -> None:
    host.cleanup.close()
    with suppress(ChildProcessError):  # the orphans that this process has adopted, once they end
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(host: Host, connection: socket.socket, log: str, is_on_other_node: bool) -> None:
    """Until the connection closes or SIGTERM comes. A crash or a hang leaves its stack in `log`."""
    stream, log_file = connection.makefile("rb"), os.open(log, os.O_WRONLY | os.O_CREAT, 0o600)
    if is_on_other_node:
        DriverNode.call = partial(_call_on_driver, connection, stream, threading.Lock())
    try:
        signal.signal(signal.SIGTERM, _stop)
        faulthandler.enable(log_file, all_threads=False)
        faulthandler.register(signal.SIGTERM, log_file, all_threads=False, chain=True)
        with suppress(EOFError, ConnectionError):
            while True:
                awaited(_until_readable(connection))
                connection.sendall(_run(host, receive(stream)))
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)
        faulthandler.dump_traceback_later(GRACE_SECONDS, exit=True, file=log_file)
        with suppress(Exception):
            host.cleanup.close()
        host.state.clear()  # for environments that clean up in `__del__`
        gc.collect()


def kill_tree(process: psutil.Process) -> None:
    """With those that have left its process group, as a browser does."""
    with suppress(psutil.Error):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()


async def _until_readable(connection: socket.socket) -> None:
    """Meanwhile the user's background tasks run, such as one that answers a websocket's pings."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


def _stop(*_: Any) -> None:
    raise _Stopped


def _run(host: Host, order: Order) -> bytes:
    """Errors are returned: a UserError ends the run, and a CallFailure only the episode."""
    try:
        if order.seed is not None:
            _seed(order.seed)
        return framed(order.call(host))
    except UserError as error:
        return framed(UserError(str(error)))
    except InvalidFunction as error:
        return framed(UserError(f"{order.name} {error}."))
    except (Exception, SystemExit) as error:
        return framed(CallFailure(f"{order.name} failed.\n{users_traceback(error)}"))


def _seed(seed: int) -> None:
    """Forked processes would otherwise all draw the same numbers from numpy and torch."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _call_on_driver(
    connection: socket.socket,
    stream: BinaryIO,
    lock: threading.Lock,
    function: Callable[..., Any],
    *arguments: Any,
) -> Any:
    with lock:  # a function may read its images in several threads
        connection.sendall(framed(DriverCall(function, arguments)))
        return receive(stream)
