"""The real commands on one GPU, with Ray and DeepSpeed, against the same runs in one process."""

import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.support import tiny

pytest.importorskip("ray")
pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

FULL = {"finetuning_type": "full", "learning_rate": 1e-3}
RUNS = {
    "sft-zero0": ("sft", {"deepspeed": "zero0", "torch_dtype": "bfloat16"}),
    "sft-zero2-full": ("sft", {"deepspeed": "zero2", "torch_dtype": "bfloat16"} | FULL),
    "sft-zero3": ("sft", {"deepspeed": "zero3"}),
    "sft-zero3-offload": ("sft", {"deepspeed": "zero3_offload", "torch_dtype": "bfloat16"}),
    "dpo-zero3-full": ("dpo", {"deepspeed": "zero3"} | FULL),
    "grpo-zero2": ("grpo", {"deepspeed": "zero2", "beta": 0.1}),
    "ppo-zero0": ("ppo", {"deepspeed": "zero0"}),
    "ppo-zero3": ("ppo", {"deepspeed": "zero3"}),
}


def train_by_command(keys, folder):
    from tests.support.on_ray import flags, without_cluster

    command = [sys.executable, "-m", "raytune_llm", "train", *flags(keys), f"--output_dir={folder}"]
    done = subprocess.run(
        command, env=without_cluster(os.environ), capture_output=True, text=True, timeout=400
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "GPU" in done.stdout + done.stderr
    return tiny.read_log(folder)


@pytest.mark.parametrize("name", RUNS)
def test_the_command_takes_the_steps_of_the_plain_engine(name, stage_keys, train, tmp_path):
    stage, keys = RUNS[name]
    found = train_by_command(stage_keys[stage] | keys, tmp_path / "command")
    expected = tiny.read_log(train(stage, **keys))
    tolerance = 5e-2 if keys.get("torch_dtype") == "bfloat16" else 2e-3
    for metric in ("loss", "grad_norm"):
        assert [record[metric] for record in found] == pytest.approx(
            [record[metric] for record in expected], rel=tolerance, abs=1e-4
        )


def test_float16_finds_a_loss_scale_and_learns(stage_keys, tmp_path):
    keys = {"torch_dtype": "float16", "deepspeed": "zero2", "max_steps": 20}
    log = train_by_command(stage_keys["sft"] | keys | {"global_batch_size": 11}, tmp_path / "run")
    assert log[-1]["loss"] < log[0]["loss"] - 0.5
    weights = load_file(tmp_path / "run" / "adapter_model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


def test_ppo_in_bfloat16_samples_from_the_weights_that_it_trains(stage_keys, tmp_path):
    keys = stage_keys["ppo"] | {"torch_dtype": "auto", "max_steps": 6, "learning_rate": 3e-3}
    log = train_by_command(keys, tmp_path / "run")
    assert log[0]["kl"] == pytest.approx(0, abs=0.1)
    assert max(record["sampler_gap"] for record in log) < 0.05
