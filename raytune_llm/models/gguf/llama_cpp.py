"""The user's own llama.cpp: finding its programs, and running them. Nothing is downloaded."""

import http.client
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytune_llm.config.paths import user_path
from raytune_llm.errors import UserError

CONVERTER = "convert_hf_to_gguf.py"
_HOST = "127.0.0.1"
_PATIENCE = 1800  # seconds, for a large model on a CPU to load or to answer


@dataclass(frozen=True)
class LlamaCpp:
    """Any may be missing: a package has no converter, and an unbuilt checkout has only that."""

    converter: Path | None
    quantizer: Path | None
    server: Path | None

    @classmethod
    def find(cls, folder: str | None) -> "LlamaCpp":
        """In a checkout or an installation's prefix, and else on PATH."""
        places = [user_path(folder) / each for each in ("", "bin", "build/bin")] if folder else []

        def locate(name: str) -> Path | None:
            found = [place / name for place in places if (place / name).is_file()]
            first = found[0] if found else shutil.which(name)
            return Path(first).resolve() if first else None

        names = (CONVERTER, "llama-quantize", "llama-server")
        if folder and not any((place / name).is_file() for place in places for name in names):
            raise UserError(f"`llama_cpp_dir` {folder} has none of {', '.join(names)}.")
        converter, quantizer, server = map(locate, names)
        if not converter and server and server.parent.match("build/bin"):
            beside = server.parents[2] / CONVERTER
            converter = beside if beside.is_file() else None
        return cls(converter, quantizer, server)

    def convert(self, folder: Path, file: Path, *options: str) -> None:
        _run(CONVERTER, sys.executable, self.converter, folder, "--outfile", file, *options)

    def quantize(self, source: Path, file: Path, kind: str) -> None:
        _run("llama-quantize", self.quantizer, source, file, kind.upper())

    def has_type(self, kind: str) -> bool:
        return f" {kind.upper()} " in _output("llama-quantize", self.quantizer, "--help").stdout

    @contextmanager
    def serving(self, file: Path, context: int) -> Iterator["Server"]:
        """On the CPU, as the rest of an export is. Only this process has the server's key."""
        with socket.create_server((_HOST, 0)) as free:
            server = Server(free.getsockname()[1], secrets.token_hex())
        command = [self.server, "--model", file, "--host", _HOST, "--port", server.port, "--jinja"]
        command += ["--ctx-size", context, "--parallel", 1, "--device", "none", "--offline"]
        command += ["--threads", torch.get_num_threads()]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            env = _environment() | {"LLAMA_API_KEY": server.key}
            process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
            try:
                deadline = time.monotonic() + _PATIENCE
                while not server.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise UserError(
                            f"llama-server cannot load the GGUF: {_cause(log.read())}\n"
                            "If the model is newer than that llama.cpp, update it."
                        )
                    time.sleep(0.05)
                yield server
            finally:
                process.kill()  # it has nothing to save
                process.wait()


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def is_ready(self) -> bool:
        with suppress(OSError, http.client.HTTPException):
            return self._call("GET", "/health")[0] == 200
        return False

    def post(self, route: str, **body: Any) -> Any:
        try:
            status, text = self._call("POST", route, json.dumps(body))
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"llama-server stopped answering at {route}: {error}") from None
        if status != 200:
            raise UserError(f"llama-server fails on the GGUF at {route}: {text[:500]}")
        return json.loads(text)

    def _call(self, method: str, route: str, body: str | None = None) -> tuple[int, str]:
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE)  # no proxy
        try:
            connection.request(method, route, body, {"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        finally:
            connection.close()


def _environment() -> dict[str, str]:
    """Without llama.cpp's own variables, which could name another model, template or host."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    return kept | {"HF_HUB_OFFLINE": "1"}


def _output(name: str, *command: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=_environment(),
        )
    except OSError as error:
        raise UserError(f"Cannot run {name}: {error}") from None


def _run(name: str, *command: Any) -> None:
    if (done := _output(name, *command)).returncode:
        raise UserError(f"{name} fails: {_cause(done.stdout)}")


def _cause(output: str) -> str:
    """A traceback ends with its cause. llama.cpp's programs give theirs first, and then echoes."""
    lines = output.strip().splitlines() or ["it printed nothing"]
    errors = [line for line in lines if re.search("error|failed", line, re.IGNORECASE)]
    return "\n".join(errors[:2] if errors and "Traceback" not in output else lines[-1:])[:600]
