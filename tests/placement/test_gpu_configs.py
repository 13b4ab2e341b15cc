"""The shipped configs for GPUs fit the hardware that they name, with their longest rows."""

from types import SimpleNamespace

import pytest
import transformers

from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_train_config
from raytune_llm.models.loading import tuned_meta_model
from raytune_llm.placement.capacity import read_capacity
from raytune_llm.training.images import settle_images
from raytune_llm.training.job import prepare_job
from tests.support import sizes
from tests.support.on_ray import ROOT
from tests.support.vision import save_vision_family


@pytest.fixture(scope="module")
def stand_ins(folders, tmp_path_factory):
    """For each model's name, a folder of its shape, and its card's billions of weights."""
    root = tmp_path_factory.mktemp("shapes")
    moe = sizes.config_only(root / "moe", "qwen3_moe", **sizes.QWEN3_30B_A3B)
    vision = save_vision_family(root / "vision", "qwen3_vl")
    config = transformers.AutoConfig.from_pretrained(vision)
    config.text_config = transformers.Qwen3VLTextConfig(**sizes.QWEN3_8B)
    config.vision_config = transformers.Qwen3VLVisionConfig(out_hidden_size=4096)
    config.tie_word_embeddings = False
    config.save_pretrained(vision)
    (vision / "model.safetensors").unlink()
    return {
        "Qwen/Qwen2.5-7B-Instruct": (folders["7B"], 7.6),
        "Qwen/Qwen3-8B": (folders["8B"], 8.2),
        "Qwen/Qwen3-30B-A3B-Instruct-2507": (moe, 30.5),
        "Qwen/Qwen3-VL-8B-Instruct": (vision, 8.8),
        "Skywork/Skywork-Reward-V2-Qwen3-8B": (folders["8B reward"], None),
    }


@pytest.mark.parametrize(
    ("name", "cluster"),
    [
        ("qlora_8b", "1xL4"),
        ("sft_7b", "1xL4"),
        ("full_8b", "8xH100"),
        ("moe_30b", "4xH100"),
        ("vision_8b", "1xL40S"),
        ("grpo_8b", "4xH100"),
        ("ppo_7b", "3xL4"),
        ("ppo_7b", "1xH100"),
    ],
)
def test_a_config_fits_its_gpus_and_uses_them_all(stand_ins, monkeypatch, name, cluster):
    monkeypatch.chdir(ROOT)
    keys = read_file(f"jobs/configs/{name}.yaml")
    billions = stand_ins[keys["model_name_or_path"]][1]
    for key in keys.keys() & {"model_name_or_path", "reward_model"}:
        keys[key] = stand_ins[keys[key]][0]
    job = prepare_job(load_train_config(keys))
    if "image_max_pixels" in keys:
        job = settle_images(job, {"train": SimpleNamespace(images=1)})
    if "quantization_bit" not in keys:
        weights = tuned_meta_model(job.model, job.config.tuning, None).named_parameters()
        count = sum(each.numel() for name, each in weights if "lora_" not in name)
        assert count / 1e9 == pytest.approx(billions, abs=0.05)
    placed = job.placed_on(read_capacity(cluster), job.max_length)
    assert len(placed.placement.layout.gpus) == int(cluster.split("x")[0])
