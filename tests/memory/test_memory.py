"""The memory estimate's counts and advice. benchmarks/memory.py compares it with real runs."""

import pytest
import transformers

from raytune_llm.config.model import TuningSettings
from raytune_llm.memory.shape import ModelShape
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.find import find_model
from raytune_llm.models.tuners import tune
from tests.support import tiny

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ON_GPU = {"resources_per_worker": {"GPU": 1}, "cutoff_len": 2048, "packing": True}


def config_only(folder, architecture, **sizes):
    transformers.AutoConfig.for_model(architecture, **sizes).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "tuning",
    [
        TuningSettings(finetuning_type="full"),
        TuningSettings(finetuning_type="freeze", freeze_trainable_modules=("mlp",)),
        TuningSettings(lora_rank=16),
    ],
    ids=["full", "freeze", "lora"],
)
@pytest.mark.parametrize(
    "architecture",
    ["llama", "qwen3", "gemma2", "phi", "phi3", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"],
)
def test_the_counts_are_those_of_the_real_modules(tmp_path, architecture, tuning):
    """At each architecture's default size, which is that of a published model."""
    source = find_model(tiny.named(config_only(tmp_path, architecture, num_hidden_layers=4)))
    model, shape = load_meta_model(source, None), ModelShape.of(source.base_config)
    assert shape.weights == pytest.approx(model.num_parameters(), rel=0.02)
    weights = tune(model, source, tuning).parameters()
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    # The estimate gives each of the matrices that a layer fuses an adapter of its own.
    assert shape.trainable(tuning) == pytest.approx(
        trained, rel=0.3 if tuning.makes_adapter else 0.02
    )


@pytest.fixture
def estimate(check, stage_keys, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a" * 5000}])
    model = config_only(tmp_path / "8b", "llama", max_position_embeddings=8192, **LLAMA_8B)
    return lambda **keys: check(rows, model_name_or_path=model, **ON_GPU | keys)["memory"]


def test_full_tuning_takes_20_bytes_a_weight_and_zero3_divides_them(estimate):
    gib = 8.03e9 / 2**30
    for keys, workers in [({}, 1), ({"deepspeed": "zero3", "num_workers": 8}, 8)]:
        found = estimate(finetuning_type="full", **keys)
        parts = [found[part] * workers for part in ("weights", "gradients", "optimizer")]
        assert parts == pytest.approx([2 * gib, 6 * gib, 12 * gib], rel=0.01)


@pytest.mark.parametrize(
    ("keys", "suggested"),
    [
        ({"device_memory": 24}, {"max_tokens_per_pass"}),
        (
            {"device_memory": 24, "gradient_checkpointing": False},
            {"gradient_checkpointing", "max_tokens_per_pass"},
        ),
        ({"device_memory": 16, "num_workers": 4}, {"deepspeed"}),
        ({"device_memory": 16}, {"quantization_bit", "max_tokens_per_pass"}),
        ({"device_memory": 40, "finetuning_type": "full"}, {"finetuning_type"}),
    ],
)
def test_the_suggested_change_fits(estimate, caplog, keys, suggested):
    change = estimate(**keys)["suggestion"]
    assert change.keys() == suggested
    assert f"will not fit in {keys['device_memory']}.0 GiB. It would with: --" in caplog.text
    assert "suggestion" not in estimate(**keys | change)


def test_a_deepspeed_file_gets_the_same_advice_as_its_preset(estimate, tmp_path):
    file = tmp_path / "sharded.json"
    file.write_text('{"zero_optimization": {"stage": 3}}')
    change = estimate(device_memory=16, deepspeed="zero3")["suggestion"]
    assert (change["quantization_bit"], change["deepspeed"]) == (4, "zero2")
    assert estimate(device_memory=16, deepspeed=file)["suggestion"] == change


def test_it_says_when_nothing_would_fit(estimate, caplog):
    assert estimate(device_memory=4)["suggestion"] is None
    assert "Lower `cutoff_len`, add workers" in caplog.text
    assert estimate(device_memory=16, init_lora_weights="pissa")["suggestion"] is None


def test_ppo_has_a_figure_for_each_deployment(estimate, classifier_folder):
    keys = {"stage": "ppo", "packing": False, "truncation_strategy": "left"}
    found = estimate(reward_model=classifier_folder, **keys)["deployments"]
    assert found["policy"] > found["reference"] > 8.03e9 * 2 / 2**30 > found["reward"]
