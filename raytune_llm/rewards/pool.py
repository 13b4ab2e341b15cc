"""Processes that run users' functions, so that one that hangs or crashes takes nothing with it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any, Protocol

from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import Call, CallFailure, Loadable

_SECONDS_TO_LOAD = 600


class FunctionRunner(Protocol):
    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Side by side. Each gives its result, or a CallFailure."""


class FunctionPool:
    """A process starts when it is first needed, and again after it has died."""

    def __init__(self, functions: Mapping[str, Loadable], size: int, timeout: float) -> None:
        self._hosts = [_Host(functions, timeout) for _ in range(size)]
        self._idle: LifoQueue[_Host] = LifoQueue()
        for host in self._hosts:
            self._idle.put(host)
        self._threads = ThreadPoolExecutor(size, "functions")

    def run(self, calls: Sequence[Call]) -> list[Any]:
        return list(self._threads.map(self._run, calls))

    def start(self) -> None:
        """Raises if the functions cannot be loaded."""
        self._hosts[-1].start()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for host in self._hosts:
            host.stop()

    def _run(self, call: Call) -> Any:
        host = self._idle.get()
        try:
            return host.run(call)
        finally:
            self._idle.put(host)


class _Host:
    def __init__(self, functions: Mapping[str, Loadable], timeout: float) -> None:
        self._functions, self._timeout = functions, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, call: Call) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.start()
        # The host ends itself when its time is up, and says where the function was.
        return self._ask(call, self._timeout + 5, str(self._functions[call.function]))

    def stop(self) -> None:
        """With any processes that the functions started."""
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self) -> None:
        self.stop()
        self._line, theirs = Pipe()
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = theirs.fileno(), self._last_words.fileno()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-um", "raytune_llm.rewards.worker", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        setting_up = self._functions, self._timeout
        if failure := self._ask(setting_up, _SECONDS_TO_LOAD, "Loading the functions"):
            raise UserError(failure.cause)

    def _ask(self, message: Any, seconds: float, what: str) -> Any:
        is_late = False
        with suppress(EOFError, OSError):
            self._line.send(message)
            if not (is_late := not self._line.poll(seconds)):
                if isinstance(answer := self._line.recv(), UserError):
                    raise answer
                return answer
        self.stop()
        self._last_words.seek(0)
        lines = self._last_words.read().decode(errors="replace").strip().splitlines()
        theirs = "\n".join(line for line in lines if _is_users(line))
        if is_late or "".join(lines).startswith("Timeout"):
            return CallFailure(f"{what} took longer than `reward_timeout` allows.\n{theirs}", True)
        return CallFailure(f"{what} ended its process.\n{theirs}".rstrip())


def _is_users(line: str) -> bool:
    return line.startswith("  File") and not ("raytune_llm/rewards" in line or "runpy" in line)
