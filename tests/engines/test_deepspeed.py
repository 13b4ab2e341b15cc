"""The split does not matter: real DeepSpeed on one and two processes, against the plain engine.

The 11 rows make steps of 5, 5 and 1, so in the third a worker has nothing.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from raytune_llm.config.load import load_train_config
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.tiny import save_base
from tests.support.ways import WAYS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]

PRESETS = ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
KINDS = [(stage, tuning) for stage in ("sft", "rm", "ppo") for tuning in ("lora", "full")]
# (stage, tuning, dtype, preset, tokens in a pass)
RUNS = [
    *[(*kind, "float32", preset, 150) for kind in KINDS for preset in PRESETS],
    *[("sft", "lora", "float32", preset, n) for preset in PRESETS[1:4] for n in (1, 4096)],
    *[
        ("sft", tuning, "bfloat16", preset, 150)
        for tuning in ("lora", "full")
        for preset in PRESETS
    ],
]
LONG_ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 40, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
NEW_TOKEN = {"add_tokens": "lamp", "lora_target": "q_proj"}
# Each worker samples for itself, and their answers end at different times.
ONLINE = {"grpo": {"num_iterations": 2, "top_entropy_quantile": 0.5}, "gkd": {"sft_alpha": 0.2}}
# (stage, preset, keys)
EXTRAS = {
    **{
        way: ("sft", "zero1", WAYS[way][0])
        for way in ("nf4", "muon", "galore", "adalora", "adamw_8bit")
    },
    **{
        f"{way}-3": ("sft", "zero3", WAYS[way][0])
        for way in (
            "freeze",
            "additional",
            "dora",
            "pissa",
            "mica",
            "loraplus",
            "vera",
            "ia3",
            "bone",
        )
    },
    **{
        f"dpo-{preset}": ("dpo", preset, {"pref_loss": "aot,aot_unpaired,sft"})
        for preset in PRESETS
    },
    **{
        f"dpo-full-{preset}": ("dpo", preset, {"finetuning_type": "full"})
        for preset in PRESETS[1:4]
    },
    **{
        f"{stage}-{preset}": (stage, preset, {})
        for stage in ("pt", "kto", "orpo", "cpo", "simpo")
        for preset in ("zero2", "zero3")
    },
    "best-3": (
        "dpo",
        "zero3",
        {
            "val_size": 3,
            "load_best_model_at_end": True,
            "eval_steps": 1,
            "do_predict": True,
            "greater_is_better": True,
        },
    ),
    **{
        f"nan-{preset}": ("dpo", preset, {"pref_loss": "tests.support.ways:nan_for_one_pair"})
        for preset in PRESETS
    },
    **{
        f"{stage}-{tuning}-{preset}": (
            stage,
            preset,
            {"finetuning_type": tuning, "val_size": 3} | keys,
        )
        for stage, keys in ONLINE.items()
        for tuning, preset in (("lora", "zero2"), ("full", "zero3"))
    },
    "ppo-critic-3": ("ppo", "zero3", {"critic": "reward_model"}),
    "grpo-async-3": (
        "grpo",
        "zero3",
        {"async_generate": True, "dynamic_sample": True, "deployments.reference.local": True},
    ),
    "nf4-2": ("sft", "zero2", WAYS["nf4"][0]),
    "tokens-3": ("sft", "zero3", NEW_TOKEN),
    "stop-3": ("sft", "zero3", {}),  # on a base that never saw its stop token
    "upcast-3": ("sft", "zero3", {"upcast_layernorm": True, "shift_attn": True}),
    "rm-freeze-3": ("rm", "zero3", WAYS["freeze"][0]),
}
# On two workers these share each sequence. Three heads and one key head do not divide between them.
SHARED = {
    "sft-shared": ("sft", "zero1", {"gradient_checkpointing": True, "val_size": 3}),
    "sft-shared-3": ("sft", "zero3", {"finetuning_type": "full"}),
    "dpo-shared": ("dpo", "zero2", {}),
    "rm-shared": ("rm", "zero0", {}),
    "ppo-shared": ("ppo", "zero1", {}),
    "gkd-shared": ("gkd", "zero2", {}),
}
ODD = {
    "heads": ("llama", {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "sinks": ("gpt_oss", {}),
    "rope": ("llama", {"rope_parameters": {"rope_type": "longrope", **LONG_ROPE}}),
}
EXTRAS |= SHARED | {f"{name}-shared": ("sft", "zero1", {"global_batch_size": 1}) for name in ODD}
# In bfloat16, on a model whose routers stay in float32. PPO also samples, and swaps in a reference.
ROUTED = {
    f"routed-{stage}-{tuning}-{preset}": (stage, tuning, preset)
    for stage, tuning, presets in [
        ("sft", "lora", ["zero2", "zero3", "zero3_offload"]),
        ("sft", "full", ["zero0", "zero1", "zero2", "zero3", "zero3_offload"]),
        ("sft", "freeze", ["zero2"]),
        ("ppo", "full", ["zero2", "zero3"]),
    ]
    for preset in presets
}
RESUMES = [(tuning, preset) for tuning in ("lora", "full") for preset in PRESETS]


def name_of(*parts):
    return "-".join(map(str, parts))


@pytest.fixture(scope="module")
def keys_of(stage_keys):
    def make(stage, tuning, dtype):
        keys = stage_keys[stage] | {"finetuning_type": tuning, "torch_dtype": dtype}
        keys |= {"learning_rate": 1e-3, "max_steps": 4, "weight_decay": 0.1, "save_steps": 2}
        if stage != "ppo":
            keys["eval_dataset"] = keys["dataset"]
        return keys

    return make


@pytest.fixture(scope="module")
def extra_keys(stage_keys, tmp_path_factory):
    """On tied embeddings."""
    model = tiny.save_model(
        tmp_path_factory.mktemp("tied"), tiny.make_model(tie_word_embeddings=True)
    )

    scorer = tiny.make_model(loader=transformers.AutoModelForSequenceClassification, num_labels=1)
    critic = tiny.save_model(tmp_path_factory.mktemp("critic"), scorer)

    odd = {
        f"{name}-shared": tiny.save_model(
            tmp_path_factory.mktemp(name), tiny.make_model(kind, **more)
        )
        for name, (kind, more) in ODD.items()
    }
    odd["stop-3"] = save_base(tmp_path_factory.mktemp("stop"))

    def make(name):
        stage, preset, keys = EXTRAS[name]
        own = {
            "model_name_or_path": odd.get(name, model),
            "deepspeed": preset,
            "max_tokens_per_pass": 150,
        }
        own |= {"reward_model": critic} if "critic" in keys else {}
        return stage_keys[stage] | keys | own | {"learning_rate": 1e-3}

    return make


@pytest.fixture(scope="module")
def routed_keys(stage_keys, tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("deepseek"), tiny.make_deepseek())

    def make(name):
        stage, tuning, preset = ROUTED[name]
        keys = {"model_name_or_path": model, "torch_dtype": "bfloat16", "learning_rate": 1e-6}
        keys |= {"finetuning_type": tuning, "deepspeed": preset, "max_steps": 2}
        keys |= {"freeze_trainable_layers": 1} if tuning == "freeze" else {}
        return stage_keys[stage] | keys | {"gradient_checkpointing": preset == "zero3"}

    return make


@pytest.fixture(scope="module")
def plain(tmp_path_factory, keys_of, extra_keys, routed_keys):
    folder = tmp_path_factory.mktemp("plain")
    for name in ROUTED:
        train_locally(load_train_config(routed_keys(name), {"output_dir": folder / name}))
    for kind in {run[:3] for run in RUNS}:
        train_locally(load_train_config(keys_of(*kind), {"output_dir": folder / name_of(*kind)}))
    for name in EXTRAS:
        train_locally(load_train_config(extra_keys(name), {"output_dir": folder / name}))
    return folder


def launch(folder, runs, workers):
    (folder / "runs.json").write_text(json.dumps(runs))
    env = os.environ | {"WORLD_SIZE": str(workers), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.support.deepspeed_worker", folder / "runs.json"]
    processes = [
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""},
        )
        for rank in range(workers)
    ]
    try:
        assert [process.wait(timeout=1800) for process in processes] == [0] * workers
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module", params=[1, 2], ids=["1 worker", "2 workers"])
def sharded(request, tmp_path_factory, keys_of, extra_keys, routed_keys, plain):
    folder, runs = tmp_path_factory.mktemp("sharded"), []
    for run in RUNS:
        *kind, preset, tokens = run
        changes = {"max_tokens_per_pass": tokens, "gradient_checkpointing": tokens == 1}
        runs.append(
            keys_of(*kind)
            | changes
            | {"deepspeed": preset, "output_dir": str(folder / name_of(*run))}
        )
    for tuning, preset in RESUMES:
        # The plain engine's run, as if it had stopped after its first checkpoint.
        stopped = shutil.copytree(
            plain / name_of("sft", tuning, "float32"), folder / name_of(tuning, preset)
        )
        shutil.rmtree(stopped / "checkpoint-4")
        for file in [stopped / "all_results.json", *stopped.glob("*.safetensors")]:
            file.unlink()
        runs.append(
            keys_of("sft", tuning, "float32") | {"deepspeed": preset, "output_dir": str(stopped)}
        )
    for name in EXTRAS:
        team = {"sequence_parallel_size": request.param if "shared" in name else 1}
        runs.append(extra_keys(name) | team | {"output_dir": str(folder / name)})
    runs += [routed_keys(name) | {"output_dir": str(folder / name)} for name in ROUTED]
    launch(folder, runs, request.param)
    return folder


def assert_same_run(found, expected, tolerance):
    for record, plain_record in zip(tiny.read_log(found), tiny.read_log(expected), strict=True):
        for key in {"loss", "eval_loss", "eval_accuracy", "reward", "kl"} & set(plain_record):
            assert record[key] == pytest.approx(plain_record[key], abs=tolerance), key
        # Adam hides a gradient of the wrong scale, and its norm does not.
        assert record.get("skipped_rows") == plain_record.get("skipped_rows")
        assert record.get("grad_norm", 0) == pytest.approx(
            plain_record.get("grad_norm", 0), rel=tolerance * 5
        )


def assert_same_weights(found, expected):
    weights = [load_file(next(folder.glob("*model.safetensors"))) for folder in (found, expected)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: name_of(*run))
def test_a_run_equals_the_plain_engines(sharded, plain, run):
    found, expected = sharded / name_of(*run), plain / name_of(*run[:3])
    assert_same_run(found, expected, 1e-4 if run[2] == "float32" else 1e-2)
    if run[2] == "float32":
        assert_same_weights(found, expected)


@pytest.mark.parametrize("name", EXTRAS)
def test_other_tuners_and_optimisers_equal_the_plain_engines(sharded, plain, name):
    assert_same_run(sharded / name, plain / name, 1e-3 if name == "muon" else 1e-4)  # it is bf16
    assert_same_weights(sharded / name, plain / name)


@pytest.mark.parametrize("name", ROUTED)
def test_float32_routers_are_computed_with_and_saved_unrounded(sharded, plain, name):
    stage, tuning, _ = ROUTED[name]
    if stage == "sft":
        assert_same_run(sharded / name, plain / name, 5e-3)
    else:
        log = tiny.read_log(sharded / name)
        assert abs(log[0]["kl"]) < 5e-2 and max(each["sampler_gap"] for each in log) < 5e-2
    if tuning != "lora":
        saved = load_file(sharded / name / "model.safetensors")
        start = tiny.make_deepseek().state_dict()
        routers = [key for key in saved if ".mlp.gate." in key]
        assert 0 < max((saved[key] - start[key]).abs().max() for key in routers) < 1e-5


def test_under_zero3_no_worker_loads_a_whole_weight(sharded):
    held = json.loads((sharded / "held.json").read_text())
    for kind in KINDS:
        assert held[name_of(*kind, "float32", "zero3", 150)] == 0
        assert held[name_of(*kind, "float32", "zero2", 150)] > 20_000


@pytest.mark.parametrize(("tuning", "preset"), RESUMES)
def test_a_checkpoint_resumes_under_another_layout(sharded, plain, tuning, preset):
    found, expected = sharded / name_of(tuning, preset), plain / name_of("sft", tuning, "float32")
    assert_same_run(found, expected, 1e-4)
    assert_same_weights(found, expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_in_16_bits_the_checkpoint_keeps_fp32_weights(sharded, preset):
    checkpoint = sharded / name_of("sft", "full", "bfloat16", preset, 150) / "checkpoint-2"
    for name, weight in load_file(checkpoint / "weight.safetensors").items():
        assert not torch.equal(weight, weight.bfloat16().float()), name
