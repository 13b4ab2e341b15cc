"""The peers that cannot share our environment. Each is installed when it is first needed."""

import json
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

HOME = Path(sys.prefix, "peers")
REQUIREMENTS = {
    "trl-ppo": ["trl==0.29.1", "transformers==5.3.*", "peft==0.18.*"],  # TRL 1.x has no PPO
    "llama-factory": ["llamafactory==0.9.5"],
}


@cache
def python_of(name: str) -> Path:
    """It has our version of torch, so both sides have the same kernels."""
    python, mark = HOME / name / "bin/python", HOME / name / "installed"
    if not mark.exists():
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", HOME / name], check=True)
        install = [python, "-m", "pip", "install", "--quiet", torch, *REQUIREMENTS[name]]
        subprocess.run(install, check=True)
        if name == "llama-factory":
            _without_media(python)
        mark.touch()
    return python


def _without_media(python: Path) -> None:
    """PyPI's builds of these do not load beside a CPU build of torch, and no workload needs them.

    LLaMA-Factory imports torchaudio regardless, so an empty module takes its place.
    """
    uninstall = [python, "-m", "pip", "uninstall", "--quiet", "--yes"]
    subprocess.run([*uninstall, "torchvision", "torchaudio"], check=True)
    (packages,) = python.parent.parent.glob("lib/python*/site-packages")
    (packages / "torchaudio.py").touch()


def llama_cpp() -> Path:
    """The folder of its programs, from conda-forge. `make tools` installs the same for tests."""
    prefix = Path(sys.prefix, "tools/llama.cpp")
    if not (prefix / "bin/llama-server").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
        subprocess.run([*create, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    return prefix / "bin"


def llama_cpp_version() -> str:
    (record,) = llama_cpp().parent.glob("conda-meta/llama.cpp-*.json")
    return f"llama.cpp {json.loads(record.read_text())['version']}"


def versions_in(python: Path | str, *packages: str) -> str:
    code = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    found = subprocess.check_output([python, "-c", code, *packages], text=True).split()
    return ", ".join(map(" ".join, zip(packages, found, strict=True)))
