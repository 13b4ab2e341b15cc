"""What vLLM is started with. Where it is installed, its own classes must accept that."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace as Names

import pytest
import torch

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.errors import UserError
from raytune_llm.generation import vllm_process
from raytune_llm.generation.lora import TrainedLora
from raytune_llm.generation.vllm_arguments import check_for_vllm, engine_arguments
from raytune_llm.memory.estimate import Device, ModelSize, Sampling
from raytune_llm.models.find import find_model
from raytune_llm.models.hardware import Hardware
from tests.support import tiny
from tests.support.with_vllm import either_vllm, only_real  # noqa: F401

GIB = 2**30
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
WEIGHTS, TOKEN = 8.03e9 * 2, 32 * 2 * 8 * 128 * 2  # its bytes in bfloat16


@pytest.fixture(scope="module")
def llama(model_folder):
    source = find_model(tiny.named(model_folder))
    return replace(source, config_changes=LLAMA_8B | {"head_dim": 128})


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Names(total_memory=80 * GIB))

    def arguments(source, gpus, index=0, tuning=None, length=0, rank=0, **given):
        hardware = Hardware(torch.device("cuda", index), torch.bfloat16, gpus)
        settings = SamplerSettings(infer_backend="vllm", vllm_config=given)
        return engine_arguments(source, settings, hardware, tuning, length, rank)

    return arguments


def test_a_shared_gpu_gets_a_cache_of_a_fixed_size_that_fills_the_share(on_gpu, llama, caplog):
    arguments = on_gpu(llama, 0.4, index=3)
    assert 24 * GIB < WEIGHTS + arguments["kv_cache_memory_bytes"] < 30 * GIB
    assert arguments["gpu_memory_utilization"] < 0.4 and arguments["device_ids"] == [3]
    wider = on_gpu(llama, 0.4, gpu_memory_utilization=0.5)["kv_cache_memory_bytes"]
    assert wider - arguments["kv_cache_memory_bytes"] == pytest.approx(8 * GIB)
    assert not caplog.records


def test_a_share_that_is_too_small_still_holds_a_sequence(on_gpu, llama, caplog):
    cache = on_gpu(llama, 0.2, length=5000)["kv_cache_memory_bytes"]
    assert 5000 < cache / TOKEN < 7000 and "too small" in caplog.text


def test_whole_gpus_are_left_to_vllm_to_divide(on_gpu, llama):
    one, four = on_gpu(llama, 1), on_gpu(llama, 4)
    assert "kv_cache_memory_bytes" not in one | four and one["max_model_len"] == -1
    assert (four["tensor_parallel_size"], four["distributed_executor_backend"]) == (4, "mp")


@pytest.mark.parametrize("gpus", [1, 2])
def test_whole_gpus_that_the_plan_fills_give_vllm_what_it_counted(on_gpu, llama, monkeypatch, gpus):
    length, settings = 400_000 * gpus, SamplerSettings(infer_backend="vllm")
    device, sampling = Device(True, "bfloat16", 1, None), Sampling(settings, length, 1, length)
    need = ModelSize.of(llama).need(device, length, sampling)
    card = need.on_each(gpus)  # the smallest that the plan accepts
    assert on_gpu(llama, gpus, length=4096)["gpu_memory_utilization"] == 0.9
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Names(total_memory=card))
    given = on_gpu(llama, gpus, length=length)["gpu_memory_utilization"] * card
    assert 0.9 * card < (WEIGHTS + length * TOKEN) / gpus + need.work < given <= card - 2 * GIB


def test_training_reserves_one_slot_of_its_adapters_rank(on_gpu, model_folder, tmp_path):
    folder = tiny.save_adapter(tmp_path / "a", model_folder, 1, r=4, rank_pattern={"q_proj": 12})
    source = find_model(tiny.named(folder))
    for tuning, rank, slot in [
        (TuningSettings(), 12, 16),
        (TuningSettings(create_new_adapter=True, lora_rank=8), 20, 32),
    ]:
        assert TrainedLora(source, tuning).rank == rank
        arguments = on_gpu(source, 1, tuning=tuning, rank=rank)
        assert (arguments["max_loras"], arguments["max_lora_rank"]) == (1, slot)
    assert on_gpu(source, 1, enable_lora=True)["max_loras"] == 8


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_that_changes_with_the_length_is_kept_below_that(on_gpu, llama, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 512}
        rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    source = replace(llama, config_changes={"rope_parameters": rope})
    assert on_gpu(source, 1)["max_model_len"] == 512
    check_for_vllm(source, TuningSettings(), 512)
    with pytest.raises(UserError, match="over 512 tokens"):
        check_for_vllm(source, TuningSettings(), 513)


def test_a_multimodal_checkpoint_gets_changes_at_its_language_model(on_gpu, family):
    changes = {"max_position_embeddings": 8192}
    source = replace(find_model(tiny.named(family("gemma3"))), config_changes=changes)
    arguments = on_gpu(source, 1)
    assert arguments["language_model_only"] and arguments["hf_overrides"] == {
        "text_config": changes
    }


@only_real
def test_vllm_takes_the_arguments_for_gpus(vllm, on_gpu, family, monkeypatch):
    """Also the variables that keep it from calling home."""
    for name, value in vllm_process._environment().items():
        monkeypatch.setenv(name, value)
    from vllm import EngineArgs
    from vllm.usage.usage_lib import is_usage_stats_enabled
    from vllm.utils import flashinfer

    assert not is_usage_stats_enabled() and not flashinfer.FLASHINFER_CUBINS_REPOSITORY
    source = find_model(tiny.named(family("qwen3_moe")))
    shared, spread = on_gpu(source, 0.4, 3, TuningSettings(), 64, rank=12), on_gpu(source, 2)
    config = EngineArgs(**shared).create_engine_config()
    assert config.parallel_config.assigned_physical_gpu_ids == [3]
    assert config.cache_config.kv_cache_memory_bytes == shared["kv_cache_memory_bytes"]
    lora = config.lora_config
    assert (lora.max_loras, lora.max_lora_rank, lora.max_expert_lora_rank) == (1, 16, 8)
    assert EngineArgs(**spread).create_engine_config().parallel_config.world_size == 2


def test_the_constraints_for_vllm_differ_only_where_it_needs_that():
    def pins(name):
        lines = (Path(__file__).parents[2] / name).read_text().lower().replace("_", "-").split("\n")
        return dict(line.split("==") for line in lines if "==" in line)

    usual, theirs = pins("constraints.txt"), pins("constraints-vllm.txt")
    differing = {name for name in usual.keys() & theirs.keys() if usual[name] != theirs[name]}
    assert differing <= {"torch", "numpy", "fastapi", "llguidance", "mcp"} and "vllm" in theirs
