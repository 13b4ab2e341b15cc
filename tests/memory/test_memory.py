"""The memory estimate's counts and advice. benchmarks/memory.py compares it with real runs."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.data.groups import Completion, Group
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.memory.estimate import Device, Quantized, cache_bytes, layer_bytes, weight_bytes
from raytune_llm.memory.shape import ModelShape
from raytune_llm.models.adapters import unwrap
from raytune_llm.models.batch import make_batch
from raytune_llm.models.find import find_model
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.loading import load_trainable, tuned_meta_model
from raytune_llm.models.model import LanguageModel
from raytune_llm.models.parts import decoder_of
from raytune_llm.models.vision import tower_of
from raytune_llm.placement.runs import DoesNotFit
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.sizes import config_only
from tests.support.vision import save_vision_family

BFLOAT16, ON_CPU = Hardware.detect("bfloat16", gpu=False), Device(False, "bfloat16", 1, None)
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ON_GPU = {"resources_per_worker": {"GPU": 1}, "cutoff_len": 2048, "packing": True}


def families(*usual):
    """All of them, but only these by default."""
    marks = {name: [pytest.mark.exhaustive] * (name not in usual) for name in FAMILIES}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


def shape_and_network(folder, tuning, **keys):
    source = find_model(tiny.named(folder, **keys))
    shape = ModelShape.of(tuned_meta_model(source, tuning, None))
    return shape, cast(load_trainable(source, tuning, BFLOAT16), BFLOAT16)


@families("qwen3_5_moe", "llama4")
@pytest.mark.parametrize("bits", [None, 4])
def test_the_weights_are_those_of_the_loaded_language_model(family, name, bits):
    tuning = TuningSettings(lora_rank=1)
    shape, network = shape_and_network(family(name), tuning, quantization_bit=bits)
    model = unwrap(network)
    weights = [*nn.ModuleList([decoder_of(model), model.get_output_embeddings()]).parameters()]
    assert shape.trained == sum(weight.numel() for weight in weights if weight.requires_grad)
    estimated = weight_bytes(shape, bits and Quantized(bits), ON_CPU)
    assert estimated == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.06)


@families("qwen3_5", "nemotron_h", "deepseek_v3", "gemma4_e")
def test_the_caches_are_the_samplers(family, name):
    shape, network = shape_and_network(family(name), TuningSettings())
    settings = SamplerSettings(kv_cache_tokens=64, max_num_seqs=1)
    runner = BatchingEngine(network.requires_grad_(False).eval(), settings, 64).runner
    found = cache_bytes(shape, ON_CPU, 1, 0), cache_bytes(shape, ON_CPU, 0, 1)
    assert found == pytest.approx((runner.bytes_per_token, runner.bytes_per_state), rel=0.1)


@families("qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma3")
@pytest.mark.parametrize("tuner", ["lora", pytest.param("full", marks=pytest.mark.exhaustive)])
def test_the_activations_are_near_what_autograd_keeps(family, name, tuner):
    tuning = TuningSettings(finetuning_type=tuner, lora_rank=1)
    shape, network = shape_and_network(family(name), tuning)
    model, kept = LanguageModel(network).fuse().train(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    batch = make_batch([Group([5], [Completion.trained(list(range(6, 261)))])], BFLOAT16.device)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _ = model.decoder(batch, training=True)
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    estimated = 256 * sum(
        layer_bytes(layer, ON_CPU, 256, tuner == "lora") for layer in shape.layers
    )
    assert estimated == pytest.approx(sum(kept.values()), rel=0.3)


@pytest.mark.parametrize("name", ["gemma3", pytest.param("qwen3_vl", marks=pytest.mark.exhaustive)])
def test_a_kept_vision_tower_is_counted(tmp_path, name):
    source = replace(find_model(tiny.named(save_vision_family(tmp_path, name))), uses_towers=True)
    tuning = TuningSettings(finetuning_type="full", freeze_vision_tower=False)
    shape = ModelShape.of(tuned_meta_model(source, tuning, None), source)
    model, kept = cast(load_trainable(source, tuning, BFLOAT16), BFLOAT16), {}
    assert weight_bytes(shape, None, ON_CPU) == sum(each.nbytes for each in model.parameters())
    assert shape.trained == model.num_parameters(only_trainable=True)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        features = tower_of(model).dummy_call().features
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    patches = features.is_feature.sum() * shape.vision.patches
    estimated = patches * sum(layer_bytes(each, ON_CPU, patches) for each in shape.vision.layers)
    estimated += patches * shape.vision.pixels * 2
    assert 0.5 < estimated / sum(kept.values()) < 2


@pytest.fixture
def estimate(check, stage_keys, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a" * 5000}])
    model = config_only(tmp_path / "8b", "llama", max_position_embeddings=8192, **LLAMA_8B)
    return lambda **keys: check(rows, model_name_or_path=model, **ON_GPU | keys)["memory"]


def test_full_tuning_takes_20_bytes_a_weight_and_zero3_divides_them(estimate):
    gib = 8.03e9 / 2**30
    for keys, workers in [({}, 1), ({"deepspeed": "zero3", "num_workers": 8}, 8)]:
        found = estimate(finetuning_type="full", device_memory=200, **keys)
        parts = [found[part] * workers for part in ("weights", "gradients", "optimizer")]
        assert parts == pytest.approx([2 * gib, 6 * gib, 12 * gib], rel=0.01)


def suggestion(estimate, **keys):
    with pytest.raises(DoesNotFit) as refusal:
        estimate(**keys)
    return refusal.value.suggestion


@pytest.mark.parametrize(
    ("gpus", "keys", "suggested"),
    [
        ("1x24", {"max_tokens_per_pass": 16384}, {"max_tokens_per_pass"}),
        ("1x24", {"gradient_checkpointing": False}, {"gradient_checkpointing"}),
        ("4x16", {}, {"deepspeed"}),
        ("1x16", {}, {"deepspeed"}),
        ("1x16", {"use_muon": True}, {"quantization_bit"}),
        ("1x40", {"finetuning_type": "full", "use_muon": True}, {"finetuning_type"}),
        ("8x80", {"finetuning_type": "full", "num_workers": 2}, {"num_workers"}),
    ],
)
def test_the_suggested_change_fits(estimate, gpus, keys, suggested):
    change = suggestion(estimate, cluster=gpus, **keys)
    assert change.keys() == suggested
    assert max(gpu["worker"] for gpu in estimate(cluster=gpus, **keys | change)["gpus"]) <= int(
        gpus[2:]
    )


def test_a_deepspeed_file_gets_the_same_advice_as_its_preset(estimate, tmp_path):
    file = tmp_path / "sharded.json"
    file.write_text('{"zero_optimization": {"stage": 3}}')
    change = suggestion(estimate, cluster="1x16", deepspeed="zero3")
    assert change == {"deepspeed": "zero3_offload"}
    assert suggestion(estimate, cluster="1x16", deepspeed=file) == change


def test_it_says_when_nothing_would_fit(estimate):
    with pytest.raises(DoesNotFit, match="Use larger GPUs, a lower `cutoff_len`"):
        estimate(device_memory=4)
    assert suggestion(estimate, cluster="1x16", init_lora_weights="pissa", use_muon=True) is None


def test_on_cpus_it_only_advises(estimate, caplog):
    keys = {"resources_per_worker": {"GPU": 0}, "torch_dtype": "bfloat16", "device_memory": 16}
    change = estimate(**keys)["suggestion"]
    assert change["quantization_bit"] == 4
    assert "will not fit in 16.0 GiB. It would with: --" in caplog.text
    assert "suggestion" not in estimate(**keys | change)


def test_ppo_has_a_figure_for_each_deployment(estimate, classifier_folder):
    keys = {"stage": "ppo", "packing": False, "truncation_strategy": "left"}
    keys |= {"global_batch_size": 64}
    found = estimate(reward_model=classifier_folder, **keys)["deployments"]
    assert found["policy"] > found["reference"] > 8.03e9 * 2 / 2**30 > found["reward"]


def test_lisa_has_gradients_and_state_for_its_layers_and_the_embeddings(estimate):
    gib = (2 * 218.1e6 + 2 * 525.3e6) / 2**30
    found = estimate(finetuning_type="full", lisa_activated_layers=2)
    assert [found["gradients"], found["optimizer"]] == pytest.approx([6 * gib, 12 * gib], rel=0.01)


def test_llama_pro_adds_its_blocks_to_the_weights(estimate):
    found, added = estimate(finetuning_type="llamapro"), 4 * 218.1e6 / 2**30
    expected = [2 * (8.03e9 / 2**30 + added), 12 * added]
    assert [found["weights"], found["optimizer"]] == pytest.approx(expected, rel=0.01)
