"""The process that loads the user's code once, and forks a process for each episode.

    worker                               fork server
    Setup                         -->    loads the code
                                  <--    whether it may fork, or a UserError
    a number and a socket         -->    forks a process that serves that socket
    the number alone              -->    stops that process: SIGTERM, and SIGKILL if it lingers

When a process ends, the server kills all that it had started. When the worker dies, the server
stops every process in that way, and exits. It imports little, so that it starts quickly.
"""

import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import stat
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from raytune_llm.environments.host import (
    GRACE_SECONDS,
    HEADER,
    Host,
    framed,
    kill_tree,
    receive,
    serve,
)
from raytune_llm.errors import UserError
from raytune_llm.user_code import UserFunction

_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Setup(NamedTuple):
    functions: Mapping[str, UserFunction]
    preloaded: Sequence[str]  # those whose files are run before any fork
    logs: str  # a folder, for a file named by each process's number
    is_on_other_node: bool


class _Server:
    def __init__(self, control: socket.socket, setup: Setup) -> None:
        self._control, self._setup = control, setup
        self._pids: dict[int, int] = {}  # by number
        self._kill_at: dict[int, float] = {}  # by pid
        self._spared = {each.pid for each in psutil.Process().children()}  # the code started these

    def run(self) -> None:
        while True:
            if select.select([self._control], [], [], _POLL_SECONDS)[0] and not self._obey():
                break
            self._reap()
        for pid in self._pids.values():
            self._stop(pid)
        while self._pids:
            time.sleep(_POLL_SECONDS / 5)
            self._reap()

    def _obey(self) -> bool:
        """False if the worker has gone."""
        try:
            message, descriptors, _, _ = socket.recv_fds(self._control, HEADER.size, 1)
        except ConnectionError:
            return False
        if not message:
            return False
        (number,) = HEADER.unpack(message)
        if descriptors:
            with socket.socket(fileno=descriptors[0]) as connection:
                self._pids[number] = os.fork() or self._be_episode(connection, number)
        elif number in self._pids:
            self._stop(self._pids[number])
        return True

    def _be_episode(self, connection: socket.socket, number: int) -> NoReturn:
        try:
            os.setsid()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
            self._control.close()
            connection.set_inheritable(False)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            log = str(Path(self._setup.logs, str(number)))
            serve(Host(self._setup.functions), connection, log, self._setup.is_on_other_node)
        finally:
            _exit()

    def _stop(self, pid: int) -> None:
        if pid not in self._kill_at:
            os.kill(pid, signal.SIGTERM)
            self._kill_at[pid] = time.monotonic() + GRACE_SECONDS

    def _reap(self) -> None:
        for pid, deadline in self._kill_at.items():
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
        ended = set()
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                ended.add(pid)
        if not (ended := ended.intersection(self._pids.values())):
            return
        self._pids = {number: pid for number, pid in self._pids.items() if pid not in ended}
        for pid in ended:
            self._kill_at.pop(pid, None)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for orphan in psutil.Process().children():
            if orphan.pid not in self._spared and orphan.pid not in self._pids.values():
                kill_tree(orphan)


def _prctl(option: int, value: int) -> None:
    """Elsewhere than on Linux, cleanup reaches only an episode's own process group."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _exit() -> NoReturn:
    """Ends this process, and all that it has started."""
    try:
        for child in psutil.Process().children():
            kill_tree(child)
        os.killpg(os.getpid(), signal.SIGKILL)
    finally:
        os._exit(1)


def _open_files() -> set[int]:
    """The descriptors whose position or stream forked processes would share."""
    found = set()
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with suppress(OSError):
            if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _load(setup: Setup) -> bool:
    """False if the code now holds what a fork would break: a connection, a thread or a GPU."""
    before = _open_files()
    for reference in setup.preloaded:
        setup.functions[reference].resolve()
    uses_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return not (uses_gpu or threading.active_count() > 1 or _open_files() - before)


def _main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptor)
    setup: Setup = receive(control.makefile("rb"))
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            may_fork = _load(setup)
        except UserError as error:
            return control.sendall(framed(error))
        gc.freeze()  # a collection would write to every object, and so copy the shared pages
        control.sendall(framed(may_fork))
        _Server(control, setup).run()
    finally:
        shutil.rmtree(setup.logs, ignore_errors=True)


def main() -> NoReturn:
    try:
        _main(int(sys.argv[1]))
    finally:
        _exit()
