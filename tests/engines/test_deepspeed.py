"""The split does not matter: real DeepSpeed on one and two processes, against the plain engine.

Each test takes a `case`: a training, and the number of workers that run it. The processes take
long to start, so the cases of all selected tests are run in one launch for each worker count.
`make test` runs a pairwise cover, and `make test-all` every case on both worker counts.

The 11 rows make steps of 5, 5 and 1, so in the third a worker has nothing.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file

from raytune_llm.config.load import load_train_config
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.families import save_family
from tests.support.hybrids import make_hybrid
from tests.support.image_runs import write_image_rows
from tests.support.runs import stored_slot
from tests.support.stored_formats import save_mxfp4
from tests.support.vision import save_vision_family
from tests.support.ways import WAYS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]

PRESETS = ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
STAGES, TUNINGS, DTYPES = ("sft", "rm", "ppo"), ("lora", "full"), ("float32", "bfloat16")


def name_of(*parts):
    return "-".join(map(str, parts))


# In bfloat16, rounding changes what PPO samples. ROUTED has that combination.
MATRIX = {
    name_of(*run): run
    for run in product(STAGES, TUNINGS, DTYPES, PRESETS)
    if (run[0], run[2]) != ("ppo", "bfloat16")
}
# With the number of workers.
PAIRWISE = {
    "sft-lora-float32-zero0": 2,
    "rm-full-bfloat16-zero0": 1,
    "ppo-full-float32-zero0": 1,
    "sft-full-bfloat16-zero1": 2,
    "rm-lora-float32-zero1": 1,
    "ppo-lora-float32-zero1": 2,
    "sft-full-float32-zero2": 2,
    "rm-lora-bfloat16-zero2": 2,
    "ppo-lora-float32-zero2": 1,
    "sft-lora-bfloat16-zero3": 1,
    "rm-full-float32-zero3": 2,
    "ppo-full-float32-zero3": 2,
    "sft-lora-bfloat16-zero2_offload": 1,
    "rm-full-float32-zero2_offload": 2,
    "ppo-full-float32-zero2_offload": 1,
    "sft-full-bfloat16-zero3_offload": 2,
    "rm-lora-float32-zero3_offload": 1,
    "ppo-lora-float32-zero3_offload": 2,
}
# A micro-batch for each row, with gradient checkpointing; and one for the whole step.
MICRO_BATCHES = {
    name_of(preset, tokens, "tokens"): (preset, tokens)
    for preset, tokens in product(PRESETS[1:4], (1, 4096))
}
RESUMES = {name_of("resumed", *run): run for run in product(TUNINGS, PRESETS)}
# (dtype, preset, max_grad_norm). ZeRO-1 has an optimiser class of its own for bfloat16.
SCALED = {name_of("scaled", *run): run for run in product(DTYPES, PRESETS, (0.1, 0))}
TWO_CALLS = {name_of("two-calls", preset): ("float32", preset, 0.1) for preset in PRESETS}
LONG_ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 40, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
NEW_TOKEN = {"add_tokens": "lamp", "lora_target": "q_proj"}
# Each worker samples for itself, and their completions end at different times.
ONLINE = {"grpo": {"num_iterations": 2, "top_entropy_quantile": 0.5}, "gkd": {"sft_alpha": 0.2}}
# (stage, preset, keys)
EXTRAS = {
    **{
        way: ("sft", "zero1", WAYS[way][0])
        for way in ("nf4", "muon", "galore", "adalora", "adamw_8bit", "lisa")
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
            "oft",
            "llamapro",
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
    "mxfp4-3": ("sft", "zero3", {}),
    "mxfp4-full-3": ("sft", "zero3", {"finetuning_type": "full"}),
    "tokens-3": ("sft", "zero3", NEW_TOKEN),
    "stop-3": ("sft", "zero3", {}),  # on a base that never saw its stop token
    "upcast-3": ("sft", "zero3", {"upcast_layernorm": True, "shift_attn": True}),
    "rm-freeze-3": ("rm", "zero3", WAYS["freeze"][0]),
}
# Sequence-parallel on two workers. Three heads and one key head do not divide between them.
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
# Two mixers take all spans at once. The others are called as often as a worker's spans need.
HYBRID = {"delta": "olmo_hybrid", "ssd": "bamba", "kda": "kimi_linear", "mamba": "mamba"}
FULL, RECOMPUTED = {"finetuning_type": "full"}, {"gradient_checkpointing": True}
EXTRAS |= {
    f"{name}-{way}": run
    for name in HYBRID
    for way, run in {
        "lora-3": ("dpo", "zero3", RECOMPUTED),
        "first-3": ("sft", "zero3", {}),  # the first mixer's input has no gradient
        "full-3": ("dpo", "zero3", FULL),
        "full-2": ("dpo", "zero2", FULL | RECOMPUTED),
        "shared": ("dpo", "zero3", RECOMPUTED),
    }.items()
}
# Each worker's tokens go to other experts. With only those as targets, the first has no input
# with a gradient.
EXTRAS |= {
    "experts-sft-3": ("sft", "zero3", {"lora_target": "experts"}),
    "experts-dpo-3": ("dpo", "zero3", RECOMPUTED),
    "experts-grpo-3": ("grpo", "zero3", {}),
    "experts-full-3": ("sft", "zero3", FULL),  # it is saved with its experts unfused again
    "experts-sft-2": ("sft", "zero2", {}),
}
# Its tower is in no shard, and comes from the base's files into the saved model.
# With the usual epsilon, Adam would magnify the rounding of this model's gradients near zero.
DAMPED = {"adam_epsilon": 1e-4}
EXTRAS |= {
    "tower-full-3": ("sft", "zero3", FULL | DAMPED),
    "tower-rm-3": ("rm", "zero3", FULL | DAMPED),
    "tower-grpo-3": ("grpo", "zero3", DAMPED),
    "tower-full-1": ("sft", "zero1", FULL | DAMPED),
}
# Steps of two rows. One worker has the first step's only image, and the second step has none.
SEEING = {"qwen": "qwen3_vl", "gemma": "gemma3"}
UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False, "vit_lr": 3e-4}
IMAGES = {
    f"{name}-{way}-{preset[-1]}": (stage, preset, keys | DAMPED)
    for name, way, stage, presets, keys in [
        ("qwen", "frozen", "sft", PRESETS[2:4], {}),
        ("qwen", "lora", "sft", PRESETS[:4], UNFROZEN),
        ("qwen", "full", "dpo", PRESETS[2:4], UNFROZEN | FULL | RECOMPUTED),
        ("qwen", "only", "sft", PRESETS[2:4], UNFROZEN | {"freeze_language_model": True}),
        ("qwen", "grpo", "grpo", PRESETS[3:4], UNFROZEN | {"num_generations": 2}),
        ("qwen", "shared", "sft", PRESETS[3:4], UNFROZEN),  # sequence-parallel
        ("gemma", "frozen", "rm", PRESETS[3:4], FULL),
        ("gemma", "lora", "sft", PRESETS[2:4], UNFROZEN),
    ]
    for preset in presets
}
EXTRAS |= IMAGES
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


class Case(NamedTuple):
    name: str
    workers: int


def cases(names, on_two=(), on_one=()):
    """Every name on one and on two workers. All but those listed are exhaustive."""
    usual = {Case(name, 2) for name in on_two} | {Case(name, 1) for name in on_one}
    every = [Case(*each) for each in product(names, (1, 2))]
    assert usual <= set(every)
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                case, id=name_of(*case), marks=[pytest.mark.exhaustive] * (case not in usual)
            )
            for case in every
        ],
    )


def pairwise_cases(names):
    on_two, on_one = ([name for name in names if PAIRWISE.get(name) == n] for n in (2, 1))
    return cases(names, on_two, on_one)


@pytest.fixture(scope="module")
def keys_of(stage_keys, tmp_path_factory):
    """Gives the keys of a named run, and those of the plain engine's run that it must equal."""

    @cache
    def model_folder(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "stop":
            return tiny.save_base(folder)
        if name == "experts":  # DeepSeek's routers here are so nearly tied that rounding decides
            return tiny.save_model(folder, tiny.make_model("qwen3_moe"))
        if name == "deepseek":
            return tiny.save_model(folder, tiny.make_deepseek())
        if name == "tower":
            return str(save_family(folder, "gemma4_e"))
        if name in SEEING:
            return str(save_vision_family(folder, SEEING[name]))
        if name == "mxfp4":
            model = tiny.make_model("gpt_oss", intermediate_size=64)
            return str(save_mxfp4(tiny.save_model(folder / "plain", model), folder)[0])
        if name in HYBRID:
            return tiny.save_model(folder, make_hybrid(HYBRID[name]))
        scorer = {"loader": transformers.AutoModelForSequenceClassification, "num_labels": 1}
        usual = {"tied": ("llama", {"tie_word_embeddings": True}), "critic": ("llama", scorer)}
        architecture, options = (usual | ODD)[name]
        return tiny.save_model(folder, tiny.make_model(architecture, **options))

    def basic(stage, tuning, dtype):
        keys = stage_keys[stage] | {"finetuning_type": tuning, "torch_dtype": dtype}
        keys |= {"learning_rate": 1e-3, "max_steps": 4, "weight_decay": 0.1, "save_steps": 2}
        return keys if stage == "ppo" else keys | {"eval_dataset": keys["dataset"]}

    @cache
    def image_rows(stage):
        folder = tmp_path_factory.mktemp("images")
        keys = {"dataset": write_image_rows(folder, stage, shown=(0, 4, 5), count=6)[0]}
        keys |= {"disable_shuffling": True, "global_batch_size": 2}
        if stage == "grpo":
            keys |= {"reward_model": [], "reward_funcs": "tests.support.checksum:checksum"}
            keys |= {"global_batch_size": 4}
        return keys

    def extra(name):
        stage, preset, keys = EXTRAS[name]
        first = name.partition("-")[0]
        has_own = first in (*ODD, *HYBRID, *SEEING, "stop", "experts", "tower", "mxfp4")
        model = model_folder(first if has_own else "tied")
        own = {"model_name_or_path": model, "deepspeed": preset, "max_tokens_per_pass": 150}
        own |= {"reward_model": model_folder("critic")} if "critic" in keys else {}
        own |= image_rows(stage) if name in IMAGES else {}
        return stage_keys[stage] | keys | own | {"learning_rate": 1e-3}

    def routed(stage, tuning, preset):
        keys = {"model_name_or_path": model_folder("deepseek"), "torch_dtype": "bfloat16"}
        keys |= {"finetuning_type": tuning, "deepspeed": preset, "max_steps": 2}
        keys |= {"freeze_trainable_layers": 1} if tuning == "freeze" else {}
        keys |= {"learning_rate": 1e-6, "gradient_checkpointing": preset == "zero3"}
        return stage_keys[stage] | keys

    def make(name):
        if name in MATRIX:
            *kind, preset = MATRIX[name]
            plain, own = basic(*kind), {"deepspeed": preset, "max_tokens_per_pass": 150}
        elif name in MICRO_BATCHES:
            preset, tokens = MICRO_BATCHES[name]
            plain, own = basic("sft", "lora", "float32"), {"deepspeed": preset}
            own |= {"max_tokens_per_pass": tokens, "gradient_checkpointing": tokens == 1}
        elif name in RESUMES:
            tuning, preset = RESUMES[name]
            plain, own = basic("sft", tuning, "float32"), {"deepspeed": preset}
        elif name in SCALED | TWO_CALLS:
            dtype, preset, limit = (SCALED | TWO_CALLS)[name]
            # With an epsilon this large, Adam's update is in proportion to the gradient.
            plain = basic("sft", "full", dtype) | {"adam_epsilon": 1.0, "learning_rate": 0.1}
            plain, own = plain | {"max_grad_norm": limit, "max_steps": 2}, {"deepspeed": preset}
        else:
            plain, own = extra(name) if name in EXTRAS else routed(*ROUTED[name]), {}
        return plain | own, plain

    return make


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory, keys_of):
    """Gives the output folder of the plain engine's run for a name."""

    @cache
    def train(keys):
        folder = tmp_path_factory.mktemp("plain")
        train_locally(load_train_config(json.loads(keys), {"output_dir": folder}))
        return folder

    return lambda name: train(json.dumps(keys_of(name)[1]))


def stop_after_first_checkpoint(folder):
    shutil.rmtree(folder / "checkpoint-4")
    for file in [folder / "all_results.json", *folder.glob("*.safetensors")]:
        file.unlink()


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


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory, keys_of, plain_run):
    """For each worker count, the folder that holds the runs of all selected cases."""
    items = (item for item in request.session.items if item.path == request.path)
    selected = {item.callspec.params["case"] for item in items if "case" in item.fixturenames}
    folders = {workers: tmp_path_factory.mktemp("sharded") for _, workers in selected}
    for workers, folder in folders.items():
        runs = []
        for name in sorted(case.name for case in selected if case.workers == workers):
            keys = keys_of(name)[0] | {"output_dir": str(folder / name)}
            if "shared" in name:
                keys["sequence_parallel_size"] = workers
            if name in RESUMES:
                stop_after_first_checkpoint(shutil.copytree(plain_run(name), folder / name))
            if name in SCALED:
                runs.append({"keys": keys | {"output_dir": f"{folder / name}-not"}})
            # One run leaves ZeRO-3 to keep small weights gathered, as it does by default.
            options = {"loss_factor": 16 if name in SCALED else 1, "persists": name == "dpo-zero3"}
            runs.append({"keys": keys, "in_two_calls": name in TWO_CALLS} | options)
        launch(folder, runs, workers)
    return folders


@pytest.fixture
def found(launched, case):
    return launched[case.workers] / case.name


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


def test_the_usual_cases_cover_every_pair_of_settings():
    def pairs(runs):
        return {pair for run in runs for pair in combinations(run, 2)}

    every = [(*run, workers) for run in MATRIX.values() for workers in (1, 2)]
    assert pairs((*MATRIX[name], workers) for name, workers in PAIRWISE.items()) == pairs(every)


@pairwise_cases(MATRIX)
def test_a_run_equals_the_plain_engines(case, found, plain_run):
    is_exact = "float32" in case.name
    assert_same_run(found, plain_run(case.name), 1e-4 if is_exact else 1e-2)
    if is_exact:
        assert_same_weights(found, plain_run(case.name))


@cases(MICRO_BATCHES, on_two=["zero3-1-tokens", "zero2-4096-tokens"], on_one=["zero1-1-tokens"])
def test_the_micro_batch_size_does_not_matter(case, found, plain_run):
    assert_same_run(found, plain_run(case.name), 1e-4)
    assert_same_weights(found, plain_run(case.name))


@cases(
    EXTRAS,
    on_two=[
        *("muon", "adalora", "nf4-2", "freeze-3", "additional-3", "dora-3", "loraplus-3", "best-3"),
        *("dpo-zero3", "dpo-full-zero2", "kto-zero3", "nan-zero0", "nan-zero2", "nan-zero3"),
        *("grpo-lora-zero2", "gkd-full-zero3", "ppo-critic-3", "grpo-async-3", "stop-3"),
        *("sft-shared", "sft-shared-3", "dpo-shared", "rm-shared", "gkd-shared"),
        *("ppo-shared", "heads-shared", "sinks-shared", "rope-shared"),
        *("mica-3", "bone-3", "tokens-3", "nan-zero2_offload", "lisa", "mxfp4-3"),
        *("kda-lora-3", "delta-first-3", "delta-shared"),
        *("experts-sft-3", "experts-dpo-3", "tower-full-3", "qwen-lora-3"),
    ],
    on_one=[
        *("galore", "adamw_8bit", "pissa-3", "vera-3", "upcast-3", "rm-freeze-3", "nan-zero1"),
        *("pt-zero2", "orpo-zero3", "cpo-zero2", "simpo-zero3", "dpo-full-zero3"),
        *("nf4", "ia3-3", "nan-zero3_offload"),
    ],
)
def test_other_stages_tuners_and_optimisers_equal_the_plain_engines(case, found, plain_run):
    tolerance = 1e-3 if case.name == "muon" else 1e-4  # Muon computes in bfloat16
    assert_same_run(found, plain_run(case.name), tolerance)
    assert_same_weights(found, plain_run(case.name))


@cases(
    ROUTED,
    on_two=["routed-sft-lora-zero3_offload", "routed-sft-full-zero1", "routed-ppo-full-zero3"],
    on_one=["routed-sft-freeze-zero2", "routed-sft-full-zero3"],
)
def test_float32_routers_are_computed_with_and_saved_unrounded(case, found, plain_run):
    stage, tuning, _ = ROUTED[case.name]
    if stage == "sft":
        assert_same_run(found, plain_run(case.name), 5e-3)
    else:
        log = tiny.read_log(found)
        assert abs(log[0]["kl"]) < 5e-2 and max(each["sampler_gap"] for each in log) < 5e-2
    if tuning != "lora":
        saved = load_file(found / "model.safetensors")
        start = tiny.make_deepseek().state_dict()
        routers = [key for key in saved if ".mlp.gate." in key]
        assert 0 < max((saved[key] - start[key]).abs().max() for key in routers) < 1e-5


@pairwise_cases([name for name, run in MATRIX.items() if run[3] in ("zero2", "zero3")])
def test_under_zero3_no_worker_loads_a_whole_weight(case, found):
    held = json.loads(found.with_name("held.json").read_text())[case.name]
    assert held == 0 if case.name.endswith("zero3") else held > 20_000


@cases(
    RESUMES,
    on_two=["resumed-full-zero1", "resumed-lora-zero2_offload", "resumed-full-zero3"],
    on_one=["resumed-lora-zero0", "resumed-full-zero2", "resumed-lora-zero3_offload"],
)
def test_a_checkpoint_resumes_under_another_layout(case, found, plain_run):
    assert_same_run(found, plain_run(case.name), 1e-4)
    assert_same_weights(found, plain_run(case.name))


def master_weights(folder):
    return stored_slot(folder / "checkpoint-2")


@pairwise_cases([name for name in MATRIX if "full-bfloat16" in name])
def test_in_16_bits_the_checkpoint_keeps_fp32_weights(case, found):
    for name, weight in master_weights(found).items():
        assert not torch.equal(weight, weight.bfloat16().float()), name


@cases(
    SCALED,
    on_two=["scaled-float32-zero0-0.1", "scaled-bfloat16-zero1-0.1", "scaled-float32-zero3-0.1"],
    on_one=[
        *("scaled-float32-zero1-0", "scaled-float32-zero2-0.1"),
        *("scaled-float32-zero2_offload-0.1", "scaled-bfloat16-zero3_offload-0.1"),
    ],
)
def test_a_step_scales_the_gradient_before_it_clips(case, found):
    """Losses times 16 and `grad_scale` 1/16, against the same engine with neither."""
    expected = found.with_name(f"{case.name}-not")
    assert tiny.read_log(expected)[0]["grad_norm"] > 0.2  # a limit of 0.1 takes effect
    is_exact = "float32" in case.name
    assert_same_run(found, expected, 1e-5 if is_exact else 1e-3)
    weights, start = master_weights(expected), tiny.make_model().state_dict()
    update = max((w - start[n.removeprefix("network.")]).abs().max() for n, w in weights.items())
    atol = float(update) * (1e-3 if is_exact else 2e-2)
    torch.testing.assert_close(master_weights(found), weights, atol=atol, rtol=0)


@cases(TWO_CALLS, on_two=["two-calls-zero1", "two-calls-zero2", "two-calls-zero3"])
def test_two_calls_of_forward_backward_equal_one(case, found, plain_run):
    assert_same_run(found, plain_run(case.name), 1e-4)
    weights = master_weights(plain_run(case.name))
    torch.testing.assert_close(master_weights(found), weights, atol=1e-6, rtol=0)
