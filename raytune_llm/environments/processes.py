"""The worker's side of the episodes' processes. All methods are for one event loop."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from raytune_llm.environments.fork_server import Setup
from raytune_llm.environments.host import GRACE_SECONDS, HEADER, Host, Order, end_episode, framed
from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import CallFailure, DriverCall
from raytune_llm.storage.copies import DriverNode
from raytune_llm.user_code import UserFunction

log = logging.getLogger(__name__)

T = TypeVar("T")

LOAD_SECONDS = 600
_MAIN = "from raytune_llm.environments.fork_server import main; main()"
_PACKAGE = str(Path(__file__).parents[1])


class EpisodeFailed(Exception):
    """It costs one episode. The text becomes the trajectory's `failure`."""

    def __init__(self, cause: str, kind: Literal["error", "timeout", "crash"] = "error") -> None:
        super().__init__(cause)
        self.kind = kind


class Timeout(NamedTuple):
    seconds: float
    option: str  # that sets it


class _Channel(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> Any:
        (size,) = HEADER.unpack(await self.reader.readexactly(HEADER.size))
        return pickle.loads(await self.reader.readexactly(size))


class ForkServer:
    """It starts when it is first needed, and again after it has died."""

    def __init__(self, functions: Mapping[str, UserFunction], preloaded: Sequence[str]) -> None:
        self._functions = {name: each.on_this_node() for name, each in functions.items()}
        self._preloaded = preloaded
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = count()
        self._lock = asyncio.Lock()

    async def fork(self) -> tuple[int, _Channel]:
        async with self._lock:
            while self._process is None or self._process.poll() is not None:
                await self._start()
            number, (ours, theirs) = next(self._numbers), socket.socketpair()
            with theirs, suppress(ConnectionError):  # the episode then finds its process gone
                socket.send_fds(self._control, [HEADER.pack(number)], [theirs.fileno()])
        return number, _Channel(*await asyncio.open_unix_connection(sock=ours))

    def stop(self, number: int) -> None:
        with suppress(OSError):
            self._control.sendall(HEADER.pack(number))

    def last_frames(self, number: int) -> str:
        """Where the user's code was when that process crashed or was stopped."""
        path, lines = Path(self._logs.name, str(number)), []
        with suppress(OSError):
            lines = path.read_text(errors="replace").splitlines()
            path.unlink()
        frames = (line for line in lines if line.startswith("  File") and _PACKAGE not in line)
        return "\n".join(line for line in frames if '"<string>"' not in line)

    def close(self, patience: float = 2 * GRACE_SECONDS) -> None:
        """Returns when every process has cleaned up and ended."""
        if process := self._process:
            self._process = None
            with suppress(OSError), self._control:
                self._control.shutdown(socket.SHUT_RDWR)  # a copy of it may still be open
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._logs.cleanup()

    async def _start(self) -> None:
        self.close()
        self._control, theirs = socket.socketpair()
        self._logs = tempfile.TemporaryDirectory(None, "episodes-", ignore_cleanup_errors=True)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Puc", _MAIN, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        try:
            if not await self._load():
                log.info(
                    "The episodes' code opens a file, a connection, a thread or a GPU when it is "
                    "loaded. Forked processes cannot share those, so each loads the code itself."
                )
                self._preloaded = ()
                self.close()
        except BaseException:
            self.close(patience=0)
            raise

    async def _load(self) -> bool:
        """Whether the server may fork, now that it has loaded the code."""
        setup = Setup(self._functions, self._preloaded, self._logs.name, bool(DriverNode.call))
        channel = _Channel(*await asyncio.open_unix_connection(sock=self._control.dup()))
        try:
            channel.writer.write(framed(setup))
            reply = await asyncio.wait_for(channel.receive(), LOAD_SECONDS)
        except (EOFError, OSError) as error:
            what = "took too long" if isinstance(error, TimeoutError) else "ended its process"
            raise UserError(f"Loading {', '.join(self._preloaded)} {what}.") from None
        finally:
            channel.writer.close()
        if isinstance(reply, UserError):
            raise reply
        self._control.setblocking(True)
        return reply or not self._preloaded


class EpisodeProcess:
    """A process for one episode at a time. It is forked for the first call, and after a fault."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._channel: _Channel | None = None
        self._seed: int | None = None
        self._is_in_call = self._is_used = False

    def begin(self, seed: int) -> None:
        """The next call first seeds `random`, numpy and torch."""
        self._seed, self._is_used = seed, False

    async def call(self, call: Callable[[Host], T], name: str, timeout: Timeout | None = None) -> T:
        """Runs the picklable `call` in the process. `name` is the user's code that it runs.

        Raises EpisodeFailed if it raises, crashes or hangs. A UserError, which ends the run, is
        raised as it is.
        """
        if not self._channel:
            self._number, self._channel = await self._server.fork()
        order, self._seed = Order(call, name, self._seed), None
        self._is_in_call = self._is_used = True
        try:
            async with asyncio.timeout(timeout.seconds if timeout else None) as limit:
                result = await self._exchange(self._channel, order)
        except (EOFError, OSError):
            frames = await self.stop()
            if timeout and limit.expired():
                cause = f"{name} took longer than `{timeout.option}` allows.\n{frames}"
                raise EpisodeFailed(cause.rstrip(), "timeout") from None
            raise EpisodeFailed(f"{name} ended its process.\n{frames}".rstrip(), "crash") from None
        self._is_in_call = False
        if isinstance(result, UserError):
            raise result
        if isinstance(result, CallFailure):
            raise EpisodeFailed(result.cause)
        return result

    async def end(self, timeout: Timeout) -> None:
        """Runs the episode's cleanup. A call that was abandoned takes its process with it."""
        if self._is_in_call:
            await self.stop()
        elif self._channel and self._is_used:
            try:
                await self.call(end_episode, "Closing the environment", timeout)
            except EpisodeFailed:
                await self.stop()
                raise

    async def stop(self) -> str:
        """Waits until the process has cleaned up and ended. Returns where it was."""
        channel, self._channel, self._is_in_call = self._channel, None, False
        if not channel:
            return ""
        self._server.stop(self._number)
        try:
            with suppress(OSError):
                await asyncio.wait_for(channel.reader.read(), GRACE_SECONDS + 1)
        finally:
            channel.writer.close()
        return self._server.last_frames(self._number)

    async def _exchange(self, channel: _Channel, order: Order) -> Any:
        channel.writer.write(framed(order))
        while isinstance(reply := await channel.receive(), DriverCall) and DriverNode.call:
            result = await asyncio.to_thread(DriverNode.call, reply.function, *reply.arguments)
            channel.writer.write(framed(result))
        return reply
