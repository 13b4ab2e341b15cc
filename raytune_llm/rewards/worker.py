"""One process of a `FunctionPool`. It imports little, so that it starts at once."""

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


def answer_calls(descriptor: int, last_words: int) -> None:
    """Until the other end closes."""
    os.set_inheritable(descriptor, False)
    faulthandler.enable(last_words)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as line:
        given: Mapping[str, Loadable]
        given, timeout = line.recv()
        try:
            functions = {name: each.get() for name, each in given.items()}
        except UserError as error:
            return line.send(error)
        line.send(None)
        while call := line.recv():
            # This works even while a function holds the interpreter, and after its parent has died.
            faulthandler.dump_traceback_later(timeout, exit=True, file=last_words)
            answer = _answer(call, functions[call.function], str(given[call.function]))
            faulthandler.cancel_dump_traceback_later()
            line.send(answer)


def _answer(call: Call, function: Callable[..., Any], name: str) -> Any:
    try:
        return call.run(function)
    except InvalidFunction as error:
        return UserError(f"{name} {error}.")
    except (Exception, SystemExit) as error:
        return CallFailure(f"{name} failed.\n{users_traceback(error)}")


if __name__ == "__main__":
    answer_calls(*map(int, sys.argv[1:]))
    os.killpg(os.getpid(), signal.SIGKILL)  # with whatever the functions have started
