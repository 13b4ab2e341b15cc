"""Chains of adapters, new tokens, and what `export` makes of them."""

import json
import logging
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import raytune_llm
from raytune_llm import UserError, cli
from raytune_llm.models.saving import Saver
from tests.support import tiny
from tests.support.models import (
    Watched,
    assert_same_logits,
    logits,
    merged_in_order,
    ours,
    reloaded,
)
from tests.support.runs import curve, own_loss, weights_of


def test_several_adapters_are_merged_in_order_and_the_last_is_continued(train, model_folder):
    first, second = (
        train("sft", "first", use_dora=True),
        train("sft", "second", finetuning_type="ia3"),
    )
    assert (
        logits(merged_in_order(first, second)) - logits(merged_in_order(second, first))
    ).abs().max() > 1e-3
    given = {"adapter_name_or_path": (str(first), str(second))}
    assert_same_logits(ours(model_folder, **given), merged_in_order(first, second))

    third = train("sft", global_batch_size=11, **given)
    start = own_loss(merged_in_order(first, second), tiny.sft_rows(11)).item()
    assert curve(third)[0] == pytest.approx(start, abs=1e-4)
    assert weights_of(third).keys() == weights_of(second).keys()
    assert_same_logits(ours(third), merged_in_order(first, third))


def test_a_chain_needs_only_the_last_run_folder(train, export, model_folder, tmp_path):
    first = train("sft", "first")
    second = train("sft", "second", model_name_or_path=first, create_new_adapter=True, lora_rank=2)
    third = train("ppo", "third", model_name_or_path=second, create_new_adapter=True, lora_rank=3)
    assert abs(curve(third, "kl")[0]) < 1e-3
    expected = merged_in_order(first, second, third)
    assert_same_logits(
        ours(model_folder, adapter_name_or_path=tuple(map(str, (first, second, third)))), expected
    )

    shutil.rmtree(first), shutil.rmtree(second)
    moved = third.rename(tmp_path / "moved")
    assert_same_logits(ours(moved), expected)
    assert_same_logits(reloaded(export(moved)[0]), expected)
    assert "run `raytune-llm export`" in (moved / "README.md").read_text()
    shutil.rmtree(moved / "merged_adapters/1")
    with pytest.raises(UserError, match="merged_adapters/1, which is missing"):
        ours(moved)


def test_a_qlora_folder_goes_on_quantised_unless_told_otherwise(train, stage_keys):
    first = train("sft", "first", quantization_bit=4, eval_dataset=stage_keys["sft"]["dataset"])
    keys = {"model_name_or_path": first, "global_batch_size": 11, "max_steps": 1}
    last = tiny.read_log(first)[-1]["eval_loss"]
    assert curve(train("sft", "same", **keys)) == [pytest.approx(last, abs=1e-4)]
    whole = own_loss(reloaded(first), tiny.sft_rows(11)).item()
    assert curve(train("sft", "off", quantization_bit=0, **keys)) == [
        pytest.approx(whole, abs=1e-4)
    ]
    assert abs(whole - last) > 1e-2
    for name, change in {
        "new": {"create_new_adapter": True},
        "full": {"finetuning_type": "full"},
    }.items():
        assert curve(train("sft", name, **keys | change)) == [pytest.approx(last, abs=1e-4)]
    with pytest.raises(UserError, match="A quantised base takes one adapter"):
        train("sft", quantization_bit=4, create_new_adapter=True, **keys)


def test_a_reward_model_in_8_bits_scores_nearly_as_it_did(train):
    keys = {"reward_model": train("rm", "rm", max_steps=6), "max_steps": 1}
    (whole,) = curve(train("ppo", "whole", **keys), "reward")
    (small,) = curve(train("ppo", reward_model_quantization_bit=8, **keys), "reward")
    assert 0 < abs(small - whole) < 0.2


@pytest.mark.parametrize("damage", ["renamed", "missing", "extra", "shape"])
def test_an_adapter_whose_keys_do_not_fit_is_refused_by_name(
    train, stage_keys, model_folder, damage
):
    folder = train("sft")
    weights, key = weights_of(folder), "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    changed = {
        "renamed": {
            name.replace("model.layers", "language_model.layers"): w for name, w in weights.items()
        },
        "missing": {name: weight for name, weight in weights.items() if name != key},
        "extra": weights | {key.replace(".0.", ".7."): weights[key].clone()},
        "shape": weights | {key: weights[key][:, :5].contiguous()},
    }[damage]
    save_file(changed, folder / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"does not fit.*lora_A"):
        raytune_llm.check(**stage_keys["sft"], adapter_name_or_path=folder)
    with pytest.raises(UserError, match=r"does not fit.*lora_A"):
        ours(folder)


def test_an_adapter_for_another_base_or_of_another_kind_is_refused(train, model_folder, tmp_path):
    folder, other = train("sft", "first"), tiny.save_model(tmp_path / "other", tiny.nudged())
    with pytest.raises(UserError, match=r"other weights than .*other holds"):
        ours(other, adapter_name_or_path=(str(folder),))
    with pytest.raises(UserError, match="is not an adapter"):
        ours(model_folder, adapter_name_or_path=(other,))
    with pytest.raises(UserError, match="is a lora adapter, not vera"):
        train("sft", model_name_or_path=folder, finetuning_type="vera")
    with pytest.raises(UserError, match=r"does not train the token <x>.*create_new_adapter"):
        train("sft", model_name_or_path=folder, add_tokens="<x>")


@pytest.mark.parametrize(
    ("tied", "keys"),
    [
        pytest.param(tied, keys, marks=[pytest.mark.exhaustive] * (tied not in usual))
        for keys, usual in [
            ({}, [False, True]),
            ({"quantization_bit": 4}, [False]),
            ({"additional_target": "embed_tokens"}, [True]),
            ({"finetuning_type": "freeze"}, [False]),
            ({"finetuning_type": "full"}, [True]),
        ]
        for tied in (False, True)
    ],
    ids=str,
)
def test_new_tokens_are_trained_saved_and_merged(train, export, tmp_path, tied, keys):
    base = tiny.save_model(tmp_path / "base", tiny.make_model(tie_word_embeddings=tied))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "<ask>", "completion": "<yes>"}])
    keys = keys | {"model_name_or_path": base, "dataset": rows, "add_tokens": "<ask>,<yes>"}
    folder = train("sft", adjust=(watched := Watched()), max_steps=40, learning_rate=3e-2, **keys)
    merged, _ = export(folder, **{k: v for k, v in keys.items() if k == "quantization_bit"})

    for saved in (folder, merged):
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(saved), reloaded(saved, keys)
        assert_same_logits(model, watched.network)
        talk = [{"role": "user", "content": "<ask>"}]
        prompt = tokenizer.apply_chat_template(
            talk, add_generation_prompt=True, return_tensors="pt"
        )
        assert model.generate(**prompt, max_new_tokens=2)[0, -2:].tolist() == [
            tiny.VOCABULARY + 1,
            tiny.END,
        ]
    assert model.config.tie_word_embeddings is tied
    if not keys.keys() & {"finetuning_type", "additional_target"}:
        old = tiny.make_model(tie_word_embeddings=tied).lm_head.weight
        assert model.lm_head.weight[: tiny.VOCABULARY].equal(old)


@pytest.mark.parametrize("stage", ["sft", "rm", "ppo"])
def test_a_later_stage_keeps_the_new_tokens(train, stage):
    first = train("sft", "first", add_tokens="lamp")
    folder = train(stage, model_name_or_path=first)
    assert ours(folder).get_input_embeddings().weight.shape[0] == tiny.VOCABULARY + 1
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("lamp") == [tiny.VOCABULARY]
    assert max(record.get("sampler_gap", 0) for record in tiny.read_log(folder)) < 1e-4


@pytest.mark.parametrize("finetuning_type", ["lora", "freeze"])
def test_a_checkpoint_exports_as_shards_with_all_that_serving_needs(train, export, finetuning_type):
    keys = {
        "finetuning_type": finetuning_type,
        "lr_scheduler_type": "constant",
        "default_system": "Hi",
    }
    folder, gaps = export(train("sft", save_steps=2, **keys) / "checkpoint-2", export_size=5e-5)
    assert_same_logits(reloaded(folder), reloaded(train("sft", "shorter", max_steps=2, **keys)))
    assert (logits(reloaded(folder)) - logits(tiny.make_model())).abs().max() > 0.1
    assert gaps["gap"] < 1e-4 and (gaps["adapter_effect"] > 0.1) == (finetuning_type == "lora")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [
        tiny.END,
        tiny.EOS,
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert "Hi" in tokenizer.apply_chat_template([{"role": "user", "content": "q"}], tokenize=False)
    assert "library_name: transformers" in (folder / "README.md").read_text()


def test_a_16_bit_export_reports_its_rounding_and_warns_if_that_ate_the_update(
    train, export, caplog
):
    folder, gaps = export(train("sft", "large"), torch_dtype="bfloat16")
    assert {weight.dtype for weight in weights_of(folder).values()} == {torch.bfloat16}
    assert 1e-4 < gaps["gap"] < gaps["adapter_effect"] / 10 and "Rounding" not in caplog.text
    caplog.clear()
    logging.getLogger("raytune_llm").addHandler(caplog.handler)
    export(train("sft", learning_rate=1e-6), "faint", torch_dtype="bfloat16")
    assert "Rounding has changed much of the update" in caplog.text


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_says_which_weights_it_was_merged_into(train, export, bits):
    folder = train("sft", quantization_bit=bits)
    original, _ = export(folder, quantization_bit=0)
    assert_same_logits(reloaded(original), reloaded(folder))
    assert "into the original weights" in (original / "README.md").read_text()

    rounded, gaps = export(folder, "rounded")
    assert gaps["gap"] < 1e-4 and gaps["gap_to_quantized"] < (1e-4 if bits == 4 else 0.5)
    assert "into the dequantised weights" in (rounded / "README.md").read_text()
    assert "quantization_config" not in json.loads((rounded / "config.json").read_text())
    if bits == 4:  # 8 bits also round the activations
        assert_same_logits(reloaded(rounded), reloaded(folder, {"quantization_bit": 4}))


@pytest.mark.parametrize(
    "keys", [{}, {"create_new_adapter": True}, {"finetuning_type": "freeze"}], ids=str
)
def test_a_reward_model_exports_as_a_classifier_with_its_scores(train, export, stage_keys, keys):
    pairs = {"eval_dataset": stage_keys["rm"]["dataset"], "model_name_or_path": train("sft", "sft")}
    folder = train("rm", **pairs | keys)
    merged, _ = export(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(merged)
    talks = [
        [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["chosen"]},
        ]
        for row in tiny.pair_rows(11)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    scores = model(**tokenizer.apply_chat_template(talks, padding=True, return_tensors="pt")).logits
    assert scores.mean().item() == pytest.approx(
        tiny.read_log(folder)[-1]["eval_rewards/chosen"], abs=1e-4
    )


def test_a_failed_export_leaves_nothing_and_harms_nothing(train, export, tmp_path, monkeypatch):
    folder, save = train("sft"), Saver.save
    before = set(tmp_path.iterdir())
    with pytest.raises(UserError, match="is not empty"):
        export(folder, "run")

    def fill_the_disk(self, *arguments, **options):
        save(self, *arguments, **options)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(Saver, "save", fill_the_disk)
        export(folder)
    monkeypatch.setattr(peft.LoraModel, "merge_and_unload", peft.LoraModel.unload)
    with pytest.raises(UserError, match="so nothing was written"):
        export(folder)
    assert set(tmp_path.iterdir()) == before


def test_the_command_prints_the_gap(train, tmp_path, capsys):
    cli.main(
        ["export", "--model_name_or_path", str(train("sft")), "--export_dir", str(tmp_path / "m")]
    )
    assert "the logits are within" in capsys.readouterr().out
    assert load_file(tmp_path / "m/model.safetensors")


def test_a_foreign_adapter_goes_by_the_name_of_its_base(train, tmp_path, caplog, model_folder):
    (folder := train("sft") / "origin.json").unlink()
    given = {"adapter_name_or_path": (str(folder.parent),)}
    with pytest.raises(UserError, match=r"was made for .*llama.*, and the model is .*other"):
        ours(tiny.save_model(tmp_path / "other"), **given)
    ours(shutil.copytree(model_folder, tmp_path / Path(model_folder).name), **given)
    assert "Make sure that they are the same weights" in caplog.text


def test_a_base_that_was_replaced_in_place_is_noticed(train, tmp_path):
    folder = train("sft", model_name_or_path=tiny.save_model(tmp_path / "base"))
    tiny.save_model(tmp_path / "base", tiny.nudged())
    with pytest.raises(UserError, match="was trained on other weights"):
        ours(folder)


def test_no_adapter_is_dropped_or_applied_twice(train, model_folder):
    first, other = train("sft", "first"), train("sft", "other", seed=1)
    second = train("sft", model_name_or_path=first, create_new_adapter=True)
    with pytest.raises(UserError, match="on top of other adapters than those before it"):
        ours(model_folder, adapter_name_or_path=(str(other), str(second)))
    with pytest.raises(UserError, match="would be applied twice"):
        ours(second, adapter_name_or_path=(str(first),))


def test_flags_that_transformers_refuses_to_save_do_not_lose_a_run(train, export, tmp_path):
    base = tiny.save_model(tmp_path / "base")
    flags = {"eos_token_id": 2, "temperature": 0.9, "repetition_penalty": 1.2}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(flags))
    saved = transformers.GenerationConfig.from_pretrained(
        export(train("sft", model_name_or_path=base))[0]
    )
    assert (saved.repetition_penalty, saved.temperature) == (1.2, None)


def test_the_4_bit_format_of_a_run_is_kept(train, export):
    keys = {"quantization_bit": 4, "quantization_type": "fp4"}
    folder = train("sft", **keys)
    assert_same_logits(reloaded(export(folder, quantization_bit=4)[0]), reloaded(folder, keys))
    with pytest.raises(UserError, match="olora needs its full weights"):
        train("sft", "on", model_name_or_path=train("sft", "o", init_lora_weights="olora"), **keys)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("gpt2", {"additional_target": "lm_head"}),
        ("qwen3_moe", {"lora_dropout": 0.1}),
        ("qwen3_moe", {"init_lora_weights": "pissa"}),
        ("qwen3_moe", {"lora_target": "default"}),
    ],
)
def test_other_architectures_export_what_was_trained(train, export, tmp_path, architecture, keys):
    base = tiny.save_model(tmp_path / "base", tiny.make_model(architecture))
    folder = train("sft", model_name_or_path=base, adjust=(watched := Watched()), **keys)
    assert_same_logits(reloaded(export(folder)[0]), watched.network)


def test_tokens_can_be_added_beside_and_after_trained_embeddings(train, export):
    keys = {"additional_target": "embed_tokens,lm_head", "add_tokens": "<x>"}
    first = train("sft", "again", model_name_or_path=train("sft", "first", **keys), **keys)
    second = train("sft", model_name_or_path=first, create_new_adapter=True, add_tokens="<y>")
    before, after = (
        reloaded(export(run, run.name + "-out")[0]).lm_head.weight for run in (first, second)
    )
    assert len(after) == len(before) + 1 and after[:-1].equal(before)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_the_head_can_be_exported_and_built_on(train, export, model_folder, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    network = peft.get_peft_model(reloaded(Path(model_folder)), config)
    network.save_pretrained(folder := tmp_path / "theirs")
    assert_same_logits(reloaded(export(folder)[0]), network)
    with pytest.raises(UserError, match="Set `create_new_adapter`"):
        train("sft", model_name_or_path=folder)
    assert len(curve(train("sft", model_name_or_path=folder, create_new_adapter=True))) == 3
