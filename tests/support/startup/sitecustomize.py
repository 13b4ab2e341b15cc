"""Under `--quick-starts`, each Python process that a test starts runs this first.

It spares the process most garbage collections. If it is a Ray worker, it hands its command to the
fork server of `tests/support/forked_workers.py`, and waits.
"""

import atexit
import gc
import os
import sys

FOLDER_VARIABLE = "TEST_FORK_SERVER"
_WORKER_SCRIPTS = ("/workers/setup_worker.py", "/workers/default_worker.py")
_READ_AT_IMPORT = ("HOME", "HF_", "TRANSFORMERS_", "TORCH_", "OMP_", "CUDA_", "LD_", "PYTHONPATH")


def server_address():
    """It depends on what a fork cannot change, so a worker that differs there finds no server."""
    import zlib

    variables = {key: value for key, value in os.environ.items() if key.startswith(_READ_AT_IMPORT)}
    variables.pop("HF_HUB_DISABLE_PROGRESS_BARS", None)  # the server has it, as a model's process
    mounts = os.readlink("/proc/self/ns/mnt")  # noqa: PTH115
    settings = repr([sys.executable, mounts, sorted(variables.items())])
    return f"{os.environ[FOLDER_VARIABLE]}/{zlib.crc32(settings.encode())}"


def _run_in_fork():
    import marshal
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if server.connect_ex(server_address()) == 0:
            command = sys.argv, dict(os.environ), os.getcwd()  # noqa: PTH109
            socket.send_fds(server, [marshal.dumps(command)], [0, 1, 2])
            server.recv(1)  # returns when the fork has ended
            os._exit(0)


if __name__ == "sitecustomize":
    # Collections are 40% of a process that only imports torch and transformers, and exits.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Only a Ray job's supervisor is given this. The job looks for the raylet among its ancestors.
    if any('"RAY_worker_niceness"' in word for word in sys.argv):
        os.environ.pop(FOLDER_VARIABLE, None)
    if FOLDER_VARIABLE in os.environ and sys.argv[0].endswith(_WORKER_SCRIPTS):
        _run_in_fork()
