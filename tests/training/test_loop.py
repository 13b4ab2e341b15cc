"""What the loop does around its steps: evaluation, the best model and skipped steps."""

import json
import math

import pytest
import torch

from raytune_llm import UserError
from raytune_llm.config.evaluation import EvalSettings
from raytune_llm.training.evaluation import BestMetricTracker
from tests.support import tiny
from tests.support.models import reloaded
from tests.support.runs import curve, own_loss, stop_after, weights_of
from tests.support.ways import BAD_LINE

OFFLINE = ["pt", "sft", "rm", "dpo", "kto", "orpo", "cpo", "simpo"]


def results(folder, name="all"):
    return json.loads((folder / f"{name}_results.json").read_text())


def predictions(folder):
    return list(map(json.loads, (folder / "generated_predictions.jsonl").read_text().splitlines()))


def checkpoints(folder):
    return sorted(int(found.name.split("-")[1]) for found in folder.glob("*checkpoint-*"))


@pytest.mark.usefixtures("curves")
@pytest.mark.parametrize("stage", OFFLINE)
def test_a_stage_learns_and_its_predictions_add_up_to_its_evaluation(train, stage_keys, stage):
    keys = {"eval_dataset": stage_keys[stage]["dataset"], "eval_on_start": True, "do_predict": True}
    folder = train(stage, max_steps=6, **keys)
    log, found, rows = tiny.read_log(folder), results(folder), predictions(folder)
    assert [record["current_steps"] for record in log if "eval_loss" in record] == [0, 3, 6]
    assert found == results(folder, "train") | results(folder, "eval")
    assert found["eval_loss"] < log[0]["eval_loss"] - 0.05
    assert {f"eval_{name}" for name in log[1] if "/" in name} <= found.keys()
    assert [row["row"].split()[-1] for row in rows] == [str(line) for line in range(1, 12)]
    if stage in ("pt", "sft"):
        mean = sum(row["loss"] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
        assert mean == pytest.approx(found["eval_loss"], abs=1e-5)
        return
    chosen = [row.get("chosen", row.get("reward")) for row in rows if row.get("label", True)]
    assert sum(chosen) / len(chosen) == pytest.approx(found["eval_rewards/chosen"], abs=1e-4)
    assert found["eval_rewards/margins"] > log[0]["eval_rewards/margins"] + 0.03
    assert (folder / "training_eval_rewards_margins.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("keys", [{"do_train": False}, {"dataset": [], "do_eval": True}], ids=str)
def test_a_run_that_only_evaluates_saves_no_model(train, check, tmp_path, keys):
    rows, tuned = tiny.sft_rows(4, seed=3), train("sft", "tuned", finetuning_type="full")
    keys = keys | {
        "model_name_or_path": tuned,
        "eval_dataset": tiny.write_rows(tmp_path / "e.jsonl", rows),
    }
    folder = train("sft", finetuning_type="full", **keys)
    assert results(folder) == {
        "eval_loss": pytest.approx(own_loss(reloaded(tuned), rows).item(), abs=1e-5)
    }
    assert not list(folder.glob("*.safetensors"))
    assert len(check(**{"dataset": keys["eval_dataset"]} | keys)["groups"]) == 4


def test_do_eval_off_holds_rows_out_and_does_not_evaluate(train):
    assert "eval_loss" not in results(train("sft", val_size=2, do_eval=False))


@pytest.fixture
def overfitting(tmp_path):
    """The held-out loss falls, then rises."""
    few = tiny.write_rows(tmp_path / "few.jsonl", tiny.sft_rows(1))
    others = tiny.write_rows(tmp_path / "others.jsonl", tiny.sft_rows(4, seed=9))
    keys = {"dataset": few, "eval_dataset": others, "eval_steps": 2, "max_steps": 30}
    return keys | {
        "finetuning_type": "full",
        "lr_scheduler_type": "constant",
        "learning_rate": 2e-2,
    }


def test_the_best_model_is_kept_and_saved_and_the_run_stops_early(train, overfitting):
    keys = overfitting | {"load_best_model_at_end": True, "early_stopping_steps": 3}
    keys |= {"save_steps": 1, "save_total_limit": 2}
    folder = train("sft", **keys)
    losses = {r["current_steps"]: r["eval_loss"] for r in tiny.read_log(folder) if "eval_loss" in r}
    best, last = min(losses, key=losses.get), max(losses)
    assert 2 < best == last - 6 < 24
    assert checkpoints(folder) == [best, last - 1, last]
    assert (results(folder)["best_step"], results(folder)["eval_loss"]) == (best, losses[best])
    assert own_loss(reloaded(folder), tiny.sft_rows(4, seed=9)).item() == pytest.approx(
        losses[best], abs=1e-5
    )

    with pytest.raises(KeyboardInterrupt):
        train("sft", "resumed", adjust=stop_after(last - 1), **keys)
    resumed = train("sft", "resumed", **keys)
    assert curve(resumed) == pytest.approx(curve(folder), abs=1e-5)
    torch.testing.assert_close(weights_of(resumed), weights_of(folder))


def test_the_best_model_may_go_by_another_metric(train):
    keys = {"val_size": 4, "eval_steps": 1, "max_steps": 5, "load_best_model_at_end": True}
    folder = train("dpo", metric_for_best_model="eval_rewards/margins", **keys)
    assert results(folder)["eval_rewards/margins"] == max(curve(folder, "eval_rewards/margins"))
    with pytest.raises(UserError, match=r"cannot be bleu. Choose from: loss, accuracy"):
        train("dpo", "other", metric_for_best_model="bleu", **keys)


def test_a_step_whose_loss_is_not_finite_changes_nothing_and_names_its_rows(train, caplog):
    keys = {"pref_loss": "tests.support.ways:nan_for_one_pair", "disable_shuffling": True}
    keys |= {"lr_scheduler_type": "constant", "weight_decay": 0.1}
    folder = train("dpo", max_steps=2, save_steps=1, **keys)
    _first, second = tiny.read_log(folder)
    assert f"pairs.jsonl, line {BAD_LINE}" in second["skipped_rows"] and "loss" not in second
    assert (
        "The loss is nan at step 2, so it is skipped" in caplog.text
        and f"line {BAD_LINE}" in caplog.text
    )
    assert (checkpoints(folder), results(folder)["skipped_steps"]) == ([1], 1)
    torch.testing.assert_close(
        weights_of(folder), weights_of(folder / "checkpoint-1"), atol=0, rtol=0
    )
    assert math.isfinite(tiny.read_log(train("dpo", "longer", max_steps=6, **keys))[-1]["loss"])


def test_several_in_a_row_stop_the_run_and_leave_a_checkpoint_that_works(train, tmp_path):
    """The first step has learning rate 0; the second ruins the weights with a finite gradient."""
    keys = {"finetuning_type": "full", "learning_rate": 1e30, "warmup_steps": 1, "max_steps": 9}
    with pytest.raises(UserError, match="at step 5, and 3 steps in a row were skipped"):
        train("sft", save_steps=1, save_total_limit=1, **keys)
    assert checkpoints(tmp_path / "run") == [1, 2]
    assert own_loss(reloaded(tmp_path / "run/checkpoint-1"), tiny.sft_rows(2)).isfinite()
    assert "NaN" not in (tmp_path / "run/trainer_log.jsonl").read_text()


def test_a_model_that_diverges_in_its_last_steps_is_not_saved(train, tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        train("sft", finetuning_type="full", learning_rate=1e30, max_steps=2)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def test_the_best_model_replaces_one_that_diverged_after_it(train, monkeypatch):
    rates = {1: 1e-2, 2: 1e-2, 3: 1e30}
    monkeypatch.setattr("raytune_llm.training.loop.lr_schedule", lambda *_: rates.get)
    keys = {"val_size": 2, "eval_steps": 1, "load_best_model_at_end": True, "do_predict": True}
    folder = train("sft", torch_dtype="bfloat16", finetuning_type="full", **keys)
    rows = predictions(folder)
    mean = sum(row["loss"] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
    assert mean == pytest.approx(results(folder)["eval_loss"], abs=1e-4)


def test_a_run_is_not_resumed_with_an_edited_loss(train, tmp_path):
    (file := tmp_path / "loss.py").write_text("def loss(p): return -p.margin")
    keys = {"pref_loss": f"{file}:loss", "save_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        train("dpo", adjust=stop_after(2), **keys)
    file.write_text("def loss(p): return p.margin")
    with pytest.raises(UserError, match=":loss has been edited"):
        train("dpo", **keys)


@pytest.mark.parametrize(
    ("stage", "keys", "cause"),
    [
        ("kto", {"global_batch_size": None, "per_device_train_batch_size": 1}, "at least 2 rows"),
        ("dpo", {"loss_weights": "-1"}, "cannot be negative"),
        ("dpo", {"pref_loss": "tests.support.ways:spoils_its_gradient"}, "inplace operation"),
        ("sft", {"do_train": True, "do_eval": True, "dataset": [], "val_size": 1}, "is required"),
    ],
)
def test_a_run_that_would_not_do_what_was_asked_is_refused(train, stage, keys, cause):
    with pytest.raises(UserError, match=cause):
        train(stage, **keys)


@pytest.mark.parametrize(
    ("keys", "saved", "logged"),
    [
        ({"save_strategy": "epoch", "logging_strategy": "epoch"}, [3, 6], [3, 6, 7]),
        ({"save_strategy": "no", "save_steps": 2, "logging_strategy": False}, [], [7]),
        ({"save_steps": 0.25, "logging_steps": "0.5"}, [2, 4, 6], [4, 7]),
        ({"val_size": 1, "eval_steps": 0.4, "logging_strategy": "no"}, [], [3, 6, 7]),
        (
            {"val_size": 1, "eval_strategy": "epoch", "do_eval": False, "logging_steps": 9},
            [],
            [2, 4, 6, 7],
        ),
    ],
    ids=str,
)
def test_saving_logging_and_evaluating_go_by_epochs_or_shares(train, keys, saved, logged):
    """An epoch has three steps, or two with a row held out. Shares round up, as in transformers."""
    folder = train("sft", max_steps=7, **keys)
    assert (checkpoints(folder), curve(folder, "current_steps")) == (saved, logged)


@pytest.mark.parametrize(
    ("metric", "step"),
    [
        *[(name, 2) for name in ("loss", "perplexity", "divergence", "kl", "teacher_kl")],
        *[(name, 3) for name in ("reward", "accuracy", "rewards/margins")],
    ],
)
def test_the_best_evaluation_lies_in_its_metrics_own_direction(metric, step):
    best = BestMetricTracker(
        EvalSettings(load_best_model_at_end=True, metric_for_best_model=metric)
    )
    for number, value in enumerate([0.5, 0.1, 0.9], 1):
        best.update({"current_steps": number, f"eval_{metric}": value})
    assert best.step == step
