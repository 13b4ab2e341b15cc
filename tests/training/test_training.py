"""Whole runs in one process, on the plain engine."""

import json
import math

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import raytune_llm
from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.stages import STAGES
from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import locked
from raytune_llm.training.loop import lr_schedule
from tests.support import tiny
from tests.support.runs import curve, own_loss, stop_after, stored_slot, weights_of


def test_sft_takes_the_steps_of_a_plain_torch_loop(train):
    keys = {"finetuning_type": "full", "disable_shuffling": True, "max_tokens_per_pass": 100}
    folder = train("sft", weight_decay=0.1, learning_rate=1e-3, **keys)

    model, rows = tiny.make_model(), tiny.sft_rows(11)
    groups = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for w in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 3)
    for record, step_rows in zip(
        tiny.read_log(folder), [rows[:5], rows[5:10], rows[10:]], strict=True
    ):
        loss = own_loss(model, step_rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), abs=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_the_reward_loss_equals_trls(train, tmp_path):
    start = train("rm", "start", finetuning_type="full", max_steps=6)
    record = tiny.read_log(train("rm", model_name_or_path=start, global_batch_size=11))[0]

    rows = [
        {
            side: [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row[side]},
            ]
            for side in ("chosen", "rejected")
        }
        for row in tiny.pair_rows(11)
    ]
    settings = trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none")
    oracle = trl.RewardTrainer(str(start), settings, train_dataset=Dataset.from_list(rows))
    expected = oracle.compute_loss(oracle.model, oracle.data_collator(list(oracle.train_dataset)))
    assert record["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert abs(record["loss"] - math.log(2)) > 0.05


@pytest.mark.parametrize(
    ("stage", "finetuning_type"),
    [
        ("sft", "lora"),
        ("rm", "full"),
        ("ppo", "lora"),
        pytest.param("sft", "full", marks=pytest.mark.exhaustive),
        pytest.param("rm", "lora", marks=pytest.mark.exhaustive),
        pytest.param("ppo", "full", marks=pytest.mark.exhaustive),
    ],
)
def test_the_size_of_a_micro_batch_changes_nothing(train, stage, finetuning_type):
    keys = {"finetuning_type": finetuning_type, "learning_rate": 1e-3}
    whole = train(stage, "whole", **keys)
    for tokens, recompute in [(1, False), (150, True)]:
        split = train(
            stage, f"{tokens}", max_tokens_per_pass=tokens, gradient_checkpointing=recompute, **keys
        )
        for key in ("loss", "grad_norm"):
            assert curve(split, key) == pytest.approx(curve(whole, key), abs=1e-4)


def test_these_rows_would_expose_a_mean_of_means():
    model, rows = tiny.make_model(), tiny.sft_rows(5)
    assert abs(own_loss(model, rows) - sum(own_loss(model, [row]) for row in rows) / 5) > 1e-2


def test_evaluation_is_the_token_mean_of_the_saved_adapter_on_its_rows(train, tmp_path):
    rows = tiny.sft_rows(7, seed=5)
    folder = train("sft", eval_dataset=tiny.write_rows(tmp_path / "eval.jsonl", rows), eval_steps=2)
    log = tiny.read_log(folder)
    assert ["eval_loss" in record for record in log] == [False, True, True]
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert log[-1]["eval_loss"] == pytest.approx(own_loss(reloaded, rows).item(), abs=1e-5)
    assert log[-1]["eval_loss"] < own_loss(tiny.make_model(), rows) - 0.1


def test_held_out_rows_are_not_trained(train, tmp_path):
    rows = tiny.sft_rows(2)
    path = tiny.write_rows(tmp_path / "two.jsonl", rows)
    record = tiny.read_log(train("sft", dataset=path, val_size=0.5, learning_rate=0))[0]
    expected = sorted(own_loss(tiny.make_model(), [row]).item() for row in rows)
    assert sorted([record["loss"], record["eval_loss"]]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("curves")
@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
def test_the_run_folder_is_complete(train, finetuning_type):
    folder = train(
        "sft", finetuning_type=finetuning_type, save_steps=2, logging_steps=2, cutoff_len=70
    )
    expected = {"run.json", "all_results.json", "training_loss.png", "README.md", "checkpoint-2"}
    assert expected | {"chat_template.jinja"} <= {found.name for found in folder.iterdir()}
    assert curve(folder, "current_steps") == [2, 3]
    assert {"total_steps", "grad_norm", "lr", "epoch", "tokens_per_second"} < set(
        tiny.read_log(folder)[0]
    )
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [
        tiny.END,
        tiny.EOS,
    ]

    run = json.loads((folder / "run.json").read_text())
    too_long = sum(21 + len(r["instruction"]) + len(r["output"]) > 70 for r in tiny.sft_rows(11))
    assert run["data"]["train"]["dropped"] == {"too long": too_long}
    assert run["data"]["train"]["kept"] == 11 - too_long
    assert (run["format_version"], run["versions"]["torch"]) == (4, torch.__version__)


def test_small_updates_survive_16_bit_arithmetic(train):
    folder = train(
        "sft", torch_dtype="bfloat16", finetuning_type="full", learning_rate=1e-6, save_steps=3
    )
    norm = stored_slot(folder / "checkpoint-3")["network.model.norm.weight"]
    assert 0 < (norm - 1).abs().max() < 1e-5


@pytest.mark.parametrize(
    "stage",
    [  # these four have the trainer of sft, and no state or reference of their own
        pytest.param(
            name, marks=[pytest.mark.exhaustive] * (name in ("pt", "orpo", "cpo", "simpo"))
        )
        for name in STAGES
    ],
)
def test_the_same_command_resumes_to_the_weights_of_an_unbroken_run(train, stage):
    keys = {"max_steps": 5, "save_steps": 2, "lora_dropout": 0.2}
    unbroken = train(stage, "unbroken", **keys)
    with pytest.raises(KeyboardInterrupt):
        train(stage, adjust=stop_after(3), **keys)
    with pytest.raises(UserError, match="`seed` was 42 and is now 1"):
        train(stage, seed=1, **keys)
    resumed = train(stage, **keys)
    assert curve(resumed) == pytest.approx(curve(unbroken), abs=1e-6)
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), atol=1e-6, rtol=0)


def test_a_folder_is_overwritten_only_when_asked_and_only_by_a_run_that_can_start(train, tmp_path):
    folder = train("sft", save_steps=3)
    (folder / "notes.txt").write_text("mine")
    before = curve(folder)
    with pytest.raises(UserError, match="holds a finished run"):
        train("sft")
    with pytest.raises(UserError, match="no usable row"):
        train("sft", overwrite_output_dir=True, cutoff_len=5)
    with pytest.raises(UserError, match="matches no layer"):
        train("sft", overwrite_output_dir=True, lora_target="absent")
    with pytest.raises(UserError, match="which this run reads"):
        train("sft", overwrite_output_dir=True, model_name_or_path=folder)
    assert curve(folder) == before

    train("sft", overwrite_output_dir=True, finetuning_type="full", max_steps=1)
    assert len(curve(folder)) == 1
    assert not list(folder.glob("adapter*")) + list(folder.glob("checkpoint*"))
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["README.md", "run.json", "checkpoint-5"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_files_that_no_run_wrote_are_never_replaced(train, tmp_path, name, overwrite):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(UserError, match="is not empty"):
        train("sft", overwrite_output_dir=overwrite)
    assert (tmp_path / "run" / name).read_text() == "{}"


def test_two_runs_cannot_use_one_folder(stage_keys, tmp_path):
    with locked(Location(str(tmp_path))), pytest.raises(UserError, match="Another run is using"):
        raytune_llm.train(**stage_keys["sft"], output_dir=tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_name_or_path": "./absent"}, "no model folder"),
        ({"lora_target": "q_proj,qkv"}, "qkv matches no layer.*down_proj, gate_proj"),
        ({"val_size": 11}, "Leave some to train"),
        ({"cutoff_len": 5}, "(?s)no usable row.*11 too long"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(train, keys, message):
    with pytest.raises(UserError, match=message):
        train("sft", **keys)
    assert len(curve(train("sft"))) == 3


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path):
    with pytest.raises(UserError, match="at step 4, and 3 steps in a row were skipped"):
        train("sft", finetuning_type="full", learning_rate=1e30, max_steps=9)
    assert not (tmp_path / "run/model.safetensors").exists()


@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
def test_a_run_folder_is_a_model_to_go_on_from(train, stage_keys, finetuning_type):
    first = train("sft", "first", eval_dataset=stage_keys["sft"]["dataset"])
    second = train(
        "sft", model_name_or_path=first, global_batch_size=11, finetuning_type=finetuning_type
    )
    assert curve(second)[0] == pytest.approx(tiny.read_log(first)[-1]["eval_loss"], abs=1e-5)


def test_warm_up_is_a_count_or_a_share():
    for warmup in (2, 0.2):
        settings = OptimizerSettings(
            learning_rate=1, lr_scheduler_type="constant", warmup_steps=warmup
        )
        assert list(map(lr_schedule(settings, 10), [1, 2, 3, 10])) == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("stage", "legend"), [("sft", "with trained tokens in [[ ]]"), ("grpo", "as a prompt")]
)
def test_a_run_shows_its_first_row_as_what_it_is(train, caplog, stage, legend):
    caplog.set_level("INFO", "raytune_llm")
    train(stage, max_steps=1)
    assert f"answers.jsonl, line 1, {legend}:" in caplog.text
