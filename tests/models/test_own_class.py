"""Multimodal checkpoints keep their class, towers and processor, from loading to export."""

import json
import logging
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from raytune_llm.config.model import ModelSettings, TuningSettings
from raytune_llm.errors import UserError
from raytune_llm.models.base import BaseModelCache
from raytune_llm.models.find import find_model, find_reward_model
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_frozen, load_trainable
from tests.support import tiny
from tests.support.families import FAMILIES, load_family
from tests.support.runs import curve, stored_slot

CPU = Hardware(torch.device("cpu"), torch.float32)
IDS = torch.tensor([[20, 31, 42, 53, 64, 75]])
MULTIMODAL = [name for name, family in FAMILIES.items() if family.processor]
SHORT = {"max_steps": 2, "global_batch_size": 2}
FP32 = {"torch_dtype": "float32"}
_TOWERS = ("visual", "vision", "audio", "projector")


def cases(names, *default):
    slow = [pytest.mark.exhaustive]
    return [pytest.param(name, marks=[] if name in default else slow) for name in names]


def source_of(folder, **keys):
    return find_model(ModelSettings(model_name_or_path=str(folder), **keys))


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def served(folder, **keys):
    return logits(load_frozen(source_of(folder, **keys), CPU))


def assert_close(found, expected, atol=2e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


def tensors_in(folder):
    return {k: t for file in folder.glob("model*.safetensors") for k, t in load_file(file).items()}


def of_towers(named):
    return {name: value for name, value in dict(named).items() if any(t in name for t in _TOWERS)}


def assert_whole(saved, base):
    """The class, every tensor's name, the towers' very bits and the processor are the base's."""
    configs = [json.loads((each / "config.json").read_text()) for each in (saved, base)]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    found, expected = tensors_in(saved), tensors_in(base)
    assert found.keys() == expected.keys() and of_towers(expected)
    torch.testing.assert_close(of_towers(found), of_towers(expected), atol=0, rtol=0)
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert (saved / name).read_bytes() == (base / name).read_bytes()


def save_random_lora(model, folder, **keys):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **keys)
    network = peft.get_peft_model(model, config).eval()
    network.save_pretrained(folder, save_embedding_layers=False)
    return network


@pytest.mark.parametrize("name", cases(MULTIMODAL, "qwen3_5"))
def test_an_adapter_works_on_the_original_class_and_exports_as_it(train, export, family, name):
    run = train("sft", model_name_or_path=family(name), **SHORT)
    expected = logits(peft.PeftModel.from_pretrained(load_family(family(name)), run))
    assert (expected - logits(load_family(family(name)))).abs().max() > 0.05
    assert_close(served(run), expected)
    merged, _ = export(run, export_size=1e-4, **FP32)
    assert_whole(merged, family(name))
    assert_close(logits(load_family(merged)), expected)


@pytest.mark.parametrize("kind", cases(["full", "freeze"], "full"))
@pytest.mark.parametrize("name", cases(MULTIMODAL, "gemma3"))
def test_a_whole_model_is_saved_with_the_towers_that_it_did_not_hold(train, family, name, kind):
    keys = {"finetuning_type": kind, "save_steps": 1, "weight_decay": 0.1} | SHORT
    run = train("sft", model_name_or_path=family(name), **keys)
    for saved in (run, run / "checkpoint-1"):
        assert_whole(saved, family(name))
    assert not of_towers(stored_slot(run / "checkpoint-1", "exp_avg"))
    assert (logits(load_family(run)) - logits(load_family(family(name)))).abs().max() > 0.05
    assert_close(served(run), logits(load_family(run)))


@pytest.mark.parametrize("name", cases(MULTIMODAL, "gemma4_e"))
def test_no_model_holds_a_tower_unless_its_source_uses_them(family, name):
    source, own, cache = source_of(family(name)), load_family(family(name)), BaseModelCache()
    for network in (
        load_frozen(source, CPU),
        load_trainable(source, TuningSettings(finetuning_type="full"), CPU),
        *(load_trainable(source, TuningSettings(), CPU, cache=cache) for _ in range(2)),
    ):
        assert not of_towers([*network.named_parameters(), *network.named_buffers()])
        assert_close(logits(network.eval()), logits(own))
    kept = load_frozen(replace(source, uses_towers=True), CPU)
    but_audio = {name: each for name, each in own.state_dict().items() if "audio" not in name}
    torch.testing.assert_close(kept.state_dict(), but_audio, atol=0, rtol=0)


def test_a_text_only_checkpoint_stays_text_only(family, export, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("qwen3_5"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(family("qwen3_5"))
    merged, _ = export(tiny.save_model(tmp_path / "text", model, tokenizer))
    assert type(load_family(merged)) is transformers.Qwen3_5ForCausalLM
    assert_close(logits(load_family(merged)), logits(load_family(family("qwen3_5"))))


def test_no_template_of_the_processor_overrides_the_saved_one(family, export, tmp_path):
    base = shutil.copytree(family("gemma3"), tmp_path / "base")
    stale = {"chat_template": "stale"}
    own = {"image_seq_length": 4, "auto_map": {"AutoProcessor": "processing_mine.Mine"}}
    (base / "chat_template.json").write_text(json.dumps(stale))
    (base / "processor_config.json").write_text(json.dumps(own | stale))
    (base / "processing_mine.py").write_text("from .resizing import resize\n")
    (base / "resizing.py").write_text("")
    merged, _ = export(base, default_system="Be brief.")
    found, _ = transformers.ProcessorMixin.get_processor_dict(merged)
    assert "Be brief." in found.pop("chat_template") and found == own
    assert (merged / "resizing.py").exists()


def test_tensors_that_transformers_ignores_reach_the_export(
    train, export, family, tmp_path, caplog
):
    base = shutil.copytree(family("glm4_moe"), tmp_path / "base")
    extra = {
        "mtp.fc.weight": torch.randn(3, 4).half(),
        "model.layers.2.mlp.experts.0.gate_proj.weight": torch.randn(2, 4).bfloat16(),
    }
    constant = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    usual = tensors_in(base)
    save_file(usual | extra | constant, base / "model.safetensors", {"format": "pt"})
    with caplog.at_level(logging.INFO, "raytune_llm"):
        run = train("sft", model_name_or_path=base, finetuning_type="full", **SHORT)
    assert "mtp.fc.weight" in caplog.text
    found = tensors_in(export(run)[0])
    torch.testing.assert_close({k: found[k] for k in found.keys() - usual}, extra, atol=0, rtol=0)


@pytest.mark.exhaustive
def test_ignored_tensors_that_no_longer_fit_are_left_out_with_a_warning(
    train, family, tmp_path, caplog
):
    base = shutil.copytree(family("mistral3"), tmp_path / "base")
    extra = {"language_model.model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    save_file(tensors_in(base) | extra, base / "model.safetensors", {"format": "pt"})
    keys = {"finetuning_type": "llamapro", "llamapro_num_new_blocks": 1} | SHORT
    run = train("sft", model_name_or_path=base, **keys)
    assert "eh_proj.weight" in caplog.text and "the number of layers has changed" in caplog.text
    assert not extra.keys() & tensors_in(run)
    assert_close(of_towers(tensors_in(run)), of_towers(tensors_in(base)), atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["pickled", "named", "quantized"])
def test_a_tower_is_exported_however_it_is_stored(export, family, tmp_path, kind, caplog):
    base = shutil.copytree(family("gemma3"), tmp_path / "base")
    expected = load_family(base)
    if kind == "pickled":
        torch.save({k: t.clone() for k, t in tensors_in(base).items()}, base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    elif kind == "named":
        (base / "model.safetensors").rename(base / "other.safetensors")
        config = json.loads((base / "config.json").read_text())
        config["transformers_weights"] = "other.safetensors"
        (base / "config.json").write_text(json.dumps(config))
    else:
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        expected = type(expected).from_pretrained(family("gemma3"), quantization_config=nf4)
        expected.save_pretrained(base)
        expected = type(expected).from_pretrained(base).dequantize().float()
    found = load_family(export(base)[0])
    assert_close(of_towers(found.state_dict()), of_towers(expected.state_dict()), atol=0)
    assert "left out" not in caplog.text


_TEXT_ONLY = {
    "endings": ("qwen3_5", {"target_modules": ["up_proj"], "modules_to_save": ["norm"]}),
    "pattern": (
        "qwen3_5",
        {
            "target_modules": r"model\.layers\.[13]\.mlp\.\w+_proj",
            "rank_pattern": {"model.layers.1.mlp.up_proj": 3},
        },
    ),
    "layers": ("llama4", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    "experts": ("qwen3_5_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


@pytest.mark.parametrize("case", cases(_TEXT_ONLY, "pattern", "layers"))
def test_an_adapter_of_the_text_only_class_has_its_effect(family, tmp_path, case):
    name, keys = _TEXT_ONLY[case]
    model = transformers.AutoModelForCausalLM.from_pretrained(family(name), dtype=torch.float32)
    before, expected = logits(model), logits(save_random_lora(model, tmp_path, **keys))
    assert (expected - before).abs().max() > 0.05
    assert_close(served(tmp_path), expected)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("florence2", "is an encoder-decoder"), ("blip-2", "does not run without `pixel_values`")],
)
def test_a_model_that_is_no_decoder_of_text_is_refused_before_its_weights_are_read(
    tmp_path, model_type, cause
):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=cause):
        load_frozen(source_of(tmp_path), CPU)


def test_an_adapter_with_names_of_no_class_is_refused(family, tmp_path):
    save_random_lora(load_family(family("gemma3")), tmp_path, target_modules=["up_proj"])
    stored = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({key.replace("language_model", "llm"): t for key, t in stored.items()}, file)
    with pytest.raises(UserError, match="does not fit"):
        served(tmp_path)


@pytest.mark.parametrize("kind", cases(["lora", "full"], "lora"))
def test_an_adapters_update_of_a_tower_is_kept(train, export, family, tmp_path, kind):
    theirs = load_family(family("gemma3"))
    theirs = save_random_lora(theirs, tmp_path / "theirs", target_modules=["q_proj"])
    keys = {"finetuning_type": kind, "weight_decay": 0.1} | SHORT
    merged, _ = export(train("sft", model_name_or_path=tmp_path / "theirs", **keys), **FP32)
    found, expected = load_family(merged).state_dict(), theirs.merge_and_unload().state_dict()
    assert_close(of_towers(found), of_towers(expected), atol=1e-6)


@pytest.mark.parametrize("name", cases(MULTIMODAL))
def test_new_tokens_and_rope_scaling_reach_the_text_config(train, export, family, name):
    tokens = [f"<new{number}>" for number in range(70)]  # more than the embeddings have to spare
    keys = {"add_tokens": tokens, "rope_scaling": "linear", "cutoff_len": 8000} | SHORT
    if name.startswith("gemma4"):
        del keys["rope_scaling"], keys["cutoff_len"]  # its RoPE is of a kind of its own
    run = train("sft", model_name_or_path=family(name), **keys)
    model = load_family(export(run, **FP32)[0])
    config = model.config.get_text_config()
    assert config.vocab_size == len(transformers.AutoTokenizer.from_pretrained(run))
    assert ("linear" in str(config.rope_parameters)) == ("rope_scaling" in keys)
    assert_close(logits(model), served(run))


@pytest.mark.parametrize("name", cases(["gemma3", "qwen3_5", "gemma4_e", "llama4"]))
def test_qlora_exports_the_original_tower(train, export, family, name):
    run = train("sft", model_name_or_path=family(name), quantization_bit=4, **SHORT)
    merged, gaps = export(run, **FP32)
    assert_whole(merged, family(name))
    assert gaps["gap_to_quantized"] < 1e-3 < gaps["adapter_effect"]


@pytest.mark.parametrize("name", cases(FAMILIES, "qwen3_vl"))
def test_any_family_is_a_reward_model(train, export, family, name):
    """Most of these have no sequence classifier in transformers."""
    rm = train("rm", "rm", model_name_or_path=family(name), **SHORT)
    merged, _ = export(rm, **FP32)
    stored = tensors_in(merged)
    torch.testing.assert_close(of_towers(stored), of_towers(tensors_in(family(name))))

    names = {r"^model\.language_model\.model": "language_model.model"} if name == "llama4" else None
    loaded = type(load_family(family(name))).from_pretrained(merged, key_mapping=names)
    states = []
    loaded.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.extend(given))
    logits(loaded)
    expected = states[0][:, -1] @ stored["score.weight"].float().T
    assert expected.abs() > 1e-3
    for folder in (rm, merged):
        source = find_reward_model(ModelSettings(model_name_or_path=str(folder)))
        assert_close(logits(load_frozen(source, CPU)), expected)


@pytest.mark.parametrize("name", cases(MULTIMODAL))
def test_a_multimodal_reward_model_scores_for_ppo_and_is_its_critic(train, family, name):
    rm = train("rm", "rm", model_name_or_path=family(name), **SHORT)
    keys = {
        "reward_model": rm,
        "critic": "reward_model",
        "max_completion_length": 3,
        "ppo_epochs": 1,
    }
    assert all(curve(train("ppo", model_name_or_path=family(name), **keys | SHORT), "reward"))
