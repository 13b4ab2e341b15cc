"""A pool of subprocesses for users' functions, so that a hang or a crash spares the trainer.

    pool                             worker
    (functions, settings)   -->      loads them
                            <--      None, or a UserError
    a RewardCall            -->      runs it
                            <--      a DriverCall, for an image that this node lacks
    what that returns       -->
                            <--      its result, a CallFailure or a UserError

After a timeout or a crash the worker exits, and leaves its stack trace in a file that the pool
reads. A worker runs this module, which imports little so that it starts quickly.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, Protocol

from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import CallFailure, DriverCall, InvalidFunction, Loadable, RewardCall
from raytune_llm.storage.copies import DriverNode
from raytune_llm.user_code import users_traceback

_LOAD_TIMEOUT_SECONDS = 600


class FunctionRunner(Protocol):
    """A `FunctionPool`, or the client of a Serve deployment that holds one."""

    def run(self, calls: Sequence[RewardCall]) -> list[Any]:
        """Runs the calls concurrently. Each gives its result, or a `CallFailure`."""


class FunctionPool:
    """A worker starts when it is first needed, and again after it has died."""

    def __init__(self, functions: Mapping[str, Loadable], size: int, timeout: float) -> None:
        self._workers = [_Worker(functions, timeout) for _ in range(size)]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "functions")

    def run(self, calls: Sequence[RewardCall]) -> list[Any]:
        return list(self._threads.map(self._run, calls))

    def start(self) -> None:
        """Starts one worker now, and raises if the functions cannot be loaded."""
        self._workers[-1].start()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def _run(self, call: RewardCall) -> Any:
        worker = self._idle.get()
        try:
            return worker.run(call)
        finally:
            self._idle.put(worker)


class _Worker:
    """The pool's handle on one worker process."""

    def __init__(self, functions: Mapping[str, Loadable], timeout: float) -> None:
        self._functions, self._timeout = functions, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, call: RewardCall) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.start()
        # The worker exits by itself at the timeout, with a stack trace. The 5 s let it do so.
        return self._request(call, self._timeout + 5, str(self._functions[call.function]))

    def stop(self) -> None:
        """Kills the worker, and any processes that the functions started."""
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self) -> None:
        self.stop()
        self._connection, child_end = Pipe()
        self._crash_log = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = child_end.fileno(), self._crash_log.fileno()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-um", "raytune_llm.rewards.pool", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        setup = self._functions, self._timeout, bool(DriverNode.call)
        if failure := self._request(setup, _LOAD_TIMEOUT_SECONDS, "Loading the functions"):
            raise UserError(failure.cause)

    def _request(self, message: Any, seconds: float, what: str) -> Any:
        """Returns the reply, or a `CallFailure` about `what` if the worker hangs or dies."""
        timed_out = False
        with suppress(EOFError, OSError):
            self._connection.send(message)
            while not (timed_out := not self._connection.poll(seconds)):
                if isinstance(result := self._connection.recv(), UserError):
                    raise result
                if not (isinstance(result, DriverCall) and DriverNode.call):
                    return result
                self._connection.send(DriverNode.call(result.function, *result.arguments))
        self.stop()
        self._crash_log.seek(0)
        lines = self._crash_log.read().decode(errors="replace").strip().splitlines()
        frames = "\n".join(line for line in lines if _is_user_frame(line))
        if timed_out or "".join(lines).startswith("Timeout"):
            return CallFailure(f"{what} took longer than `reward_timeout` allows.\n{frames}", True)
        return CallFailure(f"{what} ended its process.\n{frames}".rstrip())


def _is_user_frame(line: str) -> bool:
    return line.startswith("  File") and not ("raytune_llm/rewards" in line or "runpy" in line)


def _worker_main(descriptor: int, crash_log: int) -> None:
    """Serves calls until the pool closes the pipe. Both arguments are file descriptors."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(crash_log)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        loadables: Mapping[str, Loadable]
        loadables, timeout, is_on_other_node = connection.recv()
        try:
            functions = {name: each.get() for name, each in loadables.items()}
        except UserError as error:
            return connection.send(error)
        connection.send(None)
        if is_on_other_node:
            DriverNode.call = partial(_call_through_pool, connection, threading.Lock())
        while call := connection.recv():
            # This timer fires even while a function holds the GIL, or after the pool has died.
            faulthandler.dump_traceback_later(timeout, exit=True, file=crash_log)
            result = _run_call(call, functions[call.function], str(loadables[call.function]))
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)


def _call_through_pool(
    connection: Connection, lock: threading.Lock, function: Callable[..., Any], *arguments: Any
) -> Any:
    with lock:  # a function may read its images in several threads
        connection.send(DriverCall(function, arguments))
        return connection.recv()


def _run_call(call: RewardCall, function: Callable[..., Any], name: str) -> Any:
    """Returns errors instead of raising them: a UserError ends the run, a CallFailure does not."""
    try:
        return call.run(function)
    except InvalidFunction as error:
        return UserError(f"{name} {error}.")
    except (Exception, SystemExit) as error:
        return CallFailure(f"{name} failed.\n{users_traceback(error)}")


if __name__ == "__main__":
    _worker_main(*map(int, sys.argv[1:]))
    os.killpg(os.getpid(), signal.SIGKILL)  # including any children of the functions
