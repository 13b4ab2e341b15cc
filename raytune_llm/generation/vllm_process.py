"""vLLM's engine, which runs in processes of its own: their environment, and calls into them."""

import os
import threading
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from raytune_llm.process import ON_LOOPBACK, environment

OWNER_PID = "RAYTUNE_LLM_VLLM_OWNER"  # vLLM's workers exit when this process has
_POLL_SECONDS = 1.0


def _environment() -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    if not os.environ.get("FLASHINFER_CUBINS_REPOSITORY"):  # by default, a host of NVIDIA's
        defaults |= {"FLASHINFER_CUBINS_REPOSITORY": "", "FLASHINFER_NO_DOWNLOAD": "1"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        # An engine is on one node, whichever interface the trainer uses.
        "VLLM_HOST_IP": "127.0.0.1",
        **ON_LOOPBACK,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # here it would take the trainer's process group
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # we have threads, so a fork could deadlock
        OWNER_PID: str(os.getpid()),
    }


class VllmProcess:
    def __init__(self, arguments: dict[str, Any]) -> None:
        with environment(_environment()):
            import vllm

            self._engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**arguments))
        self.model_config = self._engine.model_config
        self._calls: SimpleQueue[Any] = SimpleQueue()
        # A daemon, since it never returns from a call whose engine was killed.
        threading.Thread(target=_serve, args=(self._calls,), name="vllm", daemon=True).start()

    def check_health(self) -> None:
        """Raises if the engine's process has ended. Any thread may call it."""
        try:
            self._engine.engine_core.ensure_alive()
        except Exception:
            raise RuntimeError("vLLM's process has ended. Its log above may say why.") from None

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `LLMEngine`, which by itself would wait for ever on a dead engine."""
        self.check_health()
        result: Future[Any] = Future()
        self._calls.put((result, getattr(self._engine, method), args, kwargs))
        while not wait([result], _POLL_SECONDS).done:
            self.check_health()
        if result.exception():
            self.check_health()
        return result.result()

    def call_workers(self, method: str, *args: Any) -> None:
        self.call("collective_rpc", method, args=args)

    def close(self) -> None:
        self._calls.put(None)
        self._engine.engine_core.shutdown()


def _serve(calls: SimpleQueue[Any]) -> None:
    for result, method, args, kwargs in iter(calls.get, None):
        try:
            result.set_result(method(*args, **kwargs))
        except Exception as error:
            result.set_exception(error)
