"""What several benchmarks measure and print."""

import subprocess
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch


def run_for_peak_gib(command: list[str], log: Path) -> float:
    """The peak of the proportional set size, summed over the command and all that it starts."""
    peak = 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(3)
    if process.returncode:
        raise SystemExit(log.read_text())
    return peak / 2**30


def describe_machine(*libraries: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return (
        f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} cores; {versions}"
    )
