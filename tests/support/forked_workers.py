"""Ray's workers as forks of a process that has imported torch and transformers.

Those imports are most of a Ray test's CPU time. Each fork still imports Ray and DeepSpeed itself,
with the environment that Ray gave it.

    raylet --starts--> a stub (startup/sitecustomize.py) --its command--> server --forks--> worker

The stub and its worker end together. But the worker is the server's child, so a test that looks at
a command's descendants must start that command `without_forks`. Forks also share one hash seed,
and lack the allocator settings of `MODEL_PROCESS_ENV`.
"""

import fcntl
import marshal
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from raytune_llm.process import environment, never_collected
from tests.support.startup import sitecustomize
from tests.support.startup.sitecustomize import FOLDER_VARIABLE, server_address

_PRELOADED = (
    *("raytune_llm.worker", "transformers.models.llama.modeling_llama"),
    *("pandas", "pyarrow.dataset", "pyarrow.parquet", "rich.console"),
    *("aiohttp", "fastapi", "jsonschema", "requests", "uvicorn"),
)
_ROOM_FOR_TITLE = " " * 300  # Ray writes a worker's title over its arguments


@contextmanager
def forked_ray_workers():
    """For every cluster that this process or its children start meanwhile."""
    paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    with (
        tempfile.TemporaryDirectory() as folder,
        environment({FOLDER_VARIABLE: folder, "PYTHONPATH": os.pathsep.join(filter(None, paths))}),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(server_address())
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), _ROOM_FOR_TITLE],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
        listener.close()  # so that workers start by themselves if the server dies
        try:
            yield
        finally:
            server.kill()
            server.communicate()


def without_forks(variables):
    return {key: value for key, value in variables.items() if key != FOLDER_VARIABLE}


def _fork_for_each_stub(listener):
    """Returns only in a fork, with the connection to its stub."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    with listener:
        while True:
            stub, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return stub
            stub.close()


def _take_the_place_of(stub):
    os.setpgid(0, 0)  # the raylet kills a dead worker's process group
    command, streams, *_ = socket.recv_fds(stub, 2**20, 3)
    sys.argv, variables, folder = marshal.loads(command)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[0] = str(Path(sys.argv[0]).parent)
    sys.modules["torch"].seed()  # or workers would agree on random numbers without a seed
    sys.modules["numpy"].random.seed()
    stub.set_inheritable(True)  # Ray's first script ends in an `exec`
    _die_with_other_end_of(stub.detach())


def _die_with_other_end_of(descriptor):
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    _die_with_other_end_of(sys.stdin)  # even if pytest is killed
    with never_collected():
        for module in _PRELOADED:
            import_module(module)
    assert not sys.modules.keys() & {"ray", "deepspeed"}
    _take_the_place_of(_fork_for_each_stub(socket.socket(fileno=int(sys.argv[1]))))
    runpy.run_path(sys.argv[0], run_name="__main__")
