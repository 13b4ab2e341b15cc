"""A worker process of `FunctionPool`. It imports little, so that it starts quickly.

    pool                             worker
    (functions, timeout)    -->      loads them
                            <--      None, or a UserError
    a Call                  -->      runs it
                            <--      its result, a CallFailure or a UserError

After a timeout or a crash the worker exits, and leaves its stack trace in a file that the pool
reads.
"""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from raytune_llm.errors import UserError
from raytune_llm.rewards.calls import Call, CallFailure, InvalidFunction, Loadable
from raytune_llm.user_code import users_traceback


def run_calls(descriptor: int, crash_log: int) -> None:
    """Serves calls until the pool closes the pipe. Both arguments are file descriptors."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(crash_log)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        loadables: Mapping[str, Loadable]
        loadables, timeout = connection.recv()
        try:
            functions = {name: each.get() for name, each in loadables.items()}
        except UserError as error:
            return connection.send(error)
        connection.send(None)
        while call := connection.recv():
            # This timer fires even while a function holds the GIL, or after the pool has died.
            faulthandler.dump_traceback_later(timeout, exit=True, file=crash_log)
            result = _run(call, functions[call.function], str(loadables[call.function]))
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)


def _run(call: Call, function: Callable[..., Any], name: str) -> Any:
    """Returns errors instead of raising them: a UserError ends the run, a CallFailure does not."""
    try:
        return call.run(function)
    except InvalidFunction as error:
        return UserError(f"{name} {error}.")
    except (Exception, SystemExit) as error:
        return CallFailure(f"{name} failed.\n{users_traceback(error)}")


if __name__ == "__main__":
    run_calls(*map(int, sys.argv[1:]))
    os.killpg(os.getpid(), signal.SIGKILL)  # including any children of the functions
