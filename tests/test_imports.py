"""What a process does not import, since imports are most of a start."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "spared"),
    [
        ("raytune_llm.cli", "numpy"),
        pytest.param("raytune_llm.cluster.deploy", "torch", marks=pytest.mark.slow),
        pytest.param(
            "raytune_llm.models.quantization", "torch._inductor.compile_fx", marks=pytest.mark.slow
        ),
    ],
)
def test_a_module_does_without_a_slow_library(module, spared):
    script = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert module in imported and spared not in imported
