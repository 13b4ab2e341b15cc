"""A sweep's space, points, metric and files, without Ray."""

import csv
import io
import math
import shutil
from dataclasses import fields, replace

import pytest
import torch

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.load import load_train_config
from raytune_llm.config.stages import STAGES
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.data.tables import encode_here
from raytune_llm.models import base as base_models
from raytune_llm.search import metric
from raytune_llm.search import sweep as sweep_module
from raytune_llm.search.metric import metrics_of
from raytune_llm.search.report import as_html
from raytune_llm.search.results import write_results
from raytune_llm.search.sampler import PointSampler
from raytune_llm.search.space import read_space
from raytune_llm.search.state import Trial
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import as_csv
from raytune_llm.storage.location import Location
from raytune_llm.training.run import Run
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.folders import lost, plant, snapshot
from tests.support.runs import curve, weights_of


def search(space, cost=lambda point: 0, **settings):
    sampler, trials = PointSampler(read_space(space), SweepSettings(**settings)), []
    while point := sampler.suggest(trials, sorted(trials, key=lambda trial: trial.score)):
        trials.append(Trial(len(trials) + 1, point, "finished", score=cost(point)))
    return trials, sampler


@pytest.mark.parametrize(
    ("stage", "sweep", "message"),
    [
        ("sft", {"space": {"lr": {"grid": [1]}}}, "Did you mean `sweep.space.learning_rate`"),
        ("sft", {"space": {"pref_beta": {"grid": [1]}}}, "Unknown option `sweep.space.pref_beta`"),
        ("sft", {"space": {"hf_hub_token": {"grid": ["a"]}}}, "cannot vary"),
        ("sft", {"space": {"lora_rank": [4, 8]}}, r"Write it as \{grid"),
        ("sft", {"space": {"lora_rank": {"grid": []}}}, "is empty"),
        ("sft", {"space": {"lora_rank": {"randint": [4, 4]}}}, "empty range"),
        ("sft", {"space": {"lora_rank": {"randint": [4, 8.5]}}}, "two whole numbers"),
        ("sft", {"space": {"lora_rank": {"gird": [4]}}}, "Did you mean .*grid"),
        ("sft", {"space": {"learning_rate": {"loguniform": [0, 1]}}}, "above 0"),
        ("sft", {"search": "grid"}, "`learning_rate` has none"),
        ("sft", {"num_sample": 3}, "Did you mean `sweep.num_samples`"),
        ("sft", {"metric": "eval_reward"}, "sft is not evaluated by that. Choose from: eval_loss"),
        (
            "dpo",
            {"metric": "eval_loss", "space": {"pref_beta": {"grid": [0.1, 1]}}},
            "`pref_beta` changes what eval_loss measures.*eval_accuracy",
        ),
        ("gkd", {"space": {"beta": {"uniform": [0, 1]}}}, "changes what eval_divergence"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(stage_keys, tmp_path, stage, sweep, message):
    with pytest.raises(UserError, match=message):
        raytune_llm.sweep(**stage_keys[stage], sweep=sweep, output_dir=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    "stage",
    [  # these three are evaluated by the same code as dpo
        pytest.param(stage, marks=[pytest.mark.exhaustive] * (stage in ("orpo", "cpo", "simpo")))
        for stage in STAGES
    ],
)
def test_each_stage_has_a_default_space_and_reports_the_metrics_that_are_allowed(
    train, stage_keys, stage
):
    sweep = Sweep.prepare(stage_keys[stage], SweepSettings(), {})
    assert {"learning_rate", "lora_rank", "lora_alpha", "lora_target"} <= sweep.space.keys()
    assert sweep.job.config.evaluation.val_size == 0.1 and sweep.uses_asha
    point = sweep.sampler.suggest([], [])
    logged = tiny.read_log(train(stage, max_steps=1, val_size=4, **point))[-1]
    assert {f"eval_{name}" for name in metrics_of(sweep.job.config)} <= logged.keys()
    is_falling = stage in ("pt", "sft", "kto", "gkd")
    assert sweep.state.metric.mode == ("min" if is_falling else "max")


def test_the_config_sections_that_a_sweep_looks_up_by_name_exist():
    """Most stages lack most of them, so a misspelt or renamed one would be skipped in silence."""
    known = {section.name for stage in STAGES.values() for section in fields(stage)}
    named = {
        "reward",
        *metric._LOSS_SECTIONS,
        *sweep_module._TRAINER_SECTIONS,
        *sweep_module._LOSS_SECTIONS,
    }
    assert named <= known


def test_grid_keys_are_crossed_and_no_point_comes_twice():
    grid = {"a": {"grid": [1, 2, 2]}, "peft_config": {"b": {"grid": "x,y,z"}}}
    found = [tuple(trial.point.values()) for trial in search(grid)[0]]
    assert sorted(found) == [(a, b) for a in (1, 2) for b in "xyz"] != found
    mixed, _ = search({"a": {"grid": [1, 2]}, "c": "{randint: [0, 3]}"}, num_samples=9)
    assert sorted(tuple(t.point.values()) for t in mixed) == [
        (a, c) for a in (1, 2) for c in range(3)
    ]
    assert len(search(grid, search="random", num_samples=4)[0]) == 4


def test_tpe_closes_in_where_random_draws_do_not_and_the_key_that_matters_stands_out():
    space = {"rate": {"loguniform": [1e-6, 1]}, "idle": {"choice": [[1], [2, 3]]}}

    def cost(point):
        return abs(math.log10(point["rate"]) + 2)

    found = {kind: search(space, cost, search=kind, num_samples=40) for kind in ("tpe", "random")}
    late = {kind: sorted(t.score for t in trials[20:])[10] for kind, (trials, _) in found.items()}
    assert late["tpe"] < late["random"] / 2
    trials, sampler = found["random"]
    assert sampler.importances(trials, sorted(trials, key=lambda t: t.score))["rate"] > 0.8
    assert search(space, cost, search="tpe", num_samples=40)[0] == found["tpe"][0]


def test_frozen_models_are_shared_unless_the_space_would_make_them_differ(stage_keys):
    def deployed(key, *values):
        sweep = Sweep.prepare(
            stage_keys["ppo"], SweepSettings(), read_space({key: {"grid": values}})
        )
        return list(sweep.config_of(Trial(1, {key: values[0]})).deployed)

    assert deployed("kl_coef", 0.1, 1) == ["reward", "reference"]
    assert deployed("temperature", 0.5, 1) == []


def test_users_text_stays_text_in_the_table_and_the_report(stage_keys, tmp_path):
    texts = ["=1+1", "<script>$\\oops{$</script>", "-0.5"]
    keys = stage_keys["sft"] | {"output_dir": tmp_path, "hf_hub_token": "hf_secret"}
    sweep = Sweep.prepare(keys, SweepSettings(), read_space({"default_system": {"grid": texts}}))
    for number, text in enumerate(texts):
        sweep.state.trials.append(Trial(number, {"default_system": text}, "finished", reason="@me"))
        sweep.state.trials[-1].add_evaluation(3, 1.0, number)
    rows = list(csv.DictReader(io.StringIO(as_csv(sweep.state).decode())))
    assert [row["default_system"] for row in rows] == ["'=1+1", texts[1], "-0.5"]
    assert rows[0]["reason"] == "'@me"
    page = as_html(sweep)
    assert "<script" not in page and "&lt;script&gt;" in page and "://" not in page
    best = sweep.keys_of(sweep.state.best)
    assert "hf_secret" not in page + str(best)
    assert load_train_config(best).chat.default_system == "=1+1"


@pytest.mark.parametrize(
    ("status", "message"), [("stopped", "all stopped early"), ("failed", "trial-001:\nno room")]
)
def test_a_sweep_with_no_finished_trial_says_why(stage_keys, tmp_path, status, message):
    keys, space = stage_keys["sft"] | {"output_dir": tmp_path}, {"lora_rank": {"grid": [2]}}
    sweep = Sweep.prepare(keys, SweepSettings(), read_space(space))
    sweep.state.trials.append(trial := Trial(1, {"lora_rank": 2}, status, reason="no room"))
    trial.add_evaluation(1, 0.25, 2.0)
    with pytest.raises(UserError, match=message):
        write_results(sweep)
    assert status in (tmp_path / "trials.csv").read_text()


def test_a_cached_base_is_loaded_once_and_gives_the_results_of_a_fresh_one(train, monkeypatch):
    kept, loads, load_base = base_models.BaseModelCache(), [], base_models.load_base
    monkeypatch.setattr(
        base_models, "load_base", lambda *given: loads.append(1) or load_base(*given)
    )
    runs = [
        ("sft", {"lora_rank": 2, "additional_target": "lm_head"}, 1),
        ("sft", {"use_dora": True, "lora_dropout": 0.1, "gradient_checkpointing": True}, 1),
        ("dpo", {"lora_target": "q_proj"}, 1),
        ("sft", {"finetuning_type": "full"}, 1),
        ("rm", {}, 2),
        ("rm", {"lora_rank": 2}, 2),
        ("sft", {"quantization_bit": 4}, 3),
        ("sft", {"quantization_bit": 4, "lora_rank": 2}, 3),
    ]
    for number, (stage, keys, count) in enumerate(runs):
        reused = train(
            stage, f"kept-{number}", lambda context: replace(context, base_cache=kept), **keys
        )
        fresh = train(stage, f"fresh-{number}", **keys)
        assert (len(loads), curve(reused)) == (count, curve(fresh))
        torch.testing.assert_close(weights_of(reused), weights_of(fresh), atol=0, rtol=0)


@pytest.mark.parametrize("keys", [{"val_size": "0"}, {"eval_dataset": "null"}], ids=str)
def test_rows_are_held_out_however_a_file_says_that_there_are_none(stage_keys, keys):
    config = Sweep.prepare(stage_keys["sft"] | keys, SweepSettings(), {}).job.config
    assert config.evaluation.val_size == 0.1


def test_a_sweep_neither_replaces_its_own_model_nor_resumes_with_other_workers(
    train, stage_keys, tmp_path
):
    def prepared(**keys):
        keys = stage_keys["sft"] | {"output_dir": tmp_path / "sweep"} | keys
        return Sweep.prepare(keys, SweepSettings(), {}).state

    with pytest.raises(UserError, match="which this run reads"):
        prepared(model_name_or_path=train("sft", "sweep/best"), overwrite_output_dir=True)
    first = prepared()
    first.trials.append(Trial(1, {"lora_rank": 4}, "failed", reason="a server was down"))
    first.save()
    with pytest.raises(UserError, match="`the workers of a trial` was 1 and is now 2"):
        prepared(num_workers=2).open(overwrites=False)
    (again := prepared()).open(overwrites=False)
    assert again.trials == [Trial(1, {"lora_rank": 4})]
    prepared().open(overwrites=True)
    assert (tmp_path / "sweep/best/run.json").exists()  # until the data has been read


@pytest.fixture
def swept(stage_keys, tmp_path, monkeypatch):
    """Runs the first `trials` of a two-point sweep in this process. Returns those it trained."""
    monkeypatch.setattr("raytune_llm.search.report._image", lambda axes: "")  # slow to draw

    def run(trials=2, values=(1e-3, 1e-2), key="learning_rate", config_file="", **keys):
        keys = stage_keys["sft"] | {"output_dir": tmp_path / "sweep", "save_steps": 2} | keys
        space = read_space({key: {"grid": list(values)}})
        sweep = Sweep.prepare(keys, SweepSettings(), space, *filter(None, [config_file]))
        state, trained = sweep.state, []
        state.open(sweep.job.config.run.overwrite_output_dir)
        job = replace(sweep.job, config=sweep.config_of(Trial(0, {})))
        state.start(sweep.job, Run(job).plan(encode_here, lambda *_: None, 1))
        for number in range(len(state.trials) + 1, trials + 1):
            state.trials.append(trial := Trial(number, {key: values[number - 1]}, "finished"))
            train_locally(sweep.config_of(trial))
            trial.add_evaluation(3, 1.0, -number)
            trained.append(number)
            state.save()
        if trials == len(values):
            write_results(sweep)
        return trained

    return run


@pytest.mark.parametrize("has_record", [True, False])
def test_a_sweep_deletes_only_its_own_files(swept, tmp_path, has_record):
    folder, theirs = tmp_path / "sweep", ["trials/trial-001/model_backup.safetensors"]
    swept(trials=1)
    plant(folder, theirs)
    swept()
    assert {path.parts[-2] for path in folder.glob("trials/*/adapter_*")} == {"trial-002"}

    theirs += ["best/notes.txt", "best/README.md", "trials/trial-002/checkpoint-2/notes.txt"]
    theirs += ["trials/notes.txt", *["best.yaml"] * has_record]
    plant(folder, theirs)
    for record in [] if has_record else list(folder.rglob(".written*")):
        record.unlink()
    assert swept() == [] and not lost(folder, theirs)
    assert swept(trials=0, overwrite_output_dir=True) == [] and not lost(folder, theirs)
    left = {name for name in Location(str(folder)).files() if ".written" not in name}
    assert left == {*theirs, "sweep.json"}
    assert swept() == [1, 2] and not lost(folder, theirs)


def test_the_best_model_outlives_the_removal_of_the_trials(swept, tmp_path):
    swept()
    best = tmp_path / "sweep/best"
    plant(best, ["generation_config.json"])
    before = snapshot(best)
    shutil.rmtree(tmp_path / "sweep/trials")
    assert swept() == [] and snapshot(best) == before

    shutil.rmtree(best)
    with pytest.raises(UserError, match="trial-002 was the best trial, and its model is gone"):
        swept()


def test_a_sweep_over_tuples_resumes(swept):
    keys = {"key": "lora_target", "values": [("q_proj", "v_proj"), ("o_proj",)]}
    assert (swept(trials=1, **keys), swept(**keys)) == ([1], [2])


def test_overwriting_resumes_an_unfinished_sweep_unless_its_data_has_changed(swept, tmp_path):
    file = tmp_path / "rows.jsonl"
    keys = {"overwrite_output_dir": True, "dataset": tiny.write_rows(file, tiny.sft_rows(11))}
    assert (swept(trials=1, **keys), swept(**keys)) == ([1], [2])
    assert swept(trials=1, **keys) == [1]  # it had finished
    tiny.write_rows(file, tiny.sft_rows(12))
    with pytest.raises(UserError, match="The data has changed since the sweep in"):
        swept(**keys | {"overwrite_output_dir": False})
    assert swept(**keys) == [1, 2]


def test_a_sweep_destroys_no_input_and_follows_no_link(swept, train, tmp_path):
    swept()
    folder = tmp_path / "sweep"
    train("sft", "sweep", overwrite_output_dir=True)  # a run beside it has a record of its own
    for keys in (
        {"config_file": str(folder / "best.yaml")},
        {"template": folder / "best/chat_template.jinja"},
        {"key": "model_name_or_path", "values": [str(folder / "best")]},
    ):
        with pytest.raises(UserError, match="which this run reads"):
            swept(overwrite_output_dir=True, **keys)
    (folder / "best").symlink_to((folder / "best").rename(tmp_path / "moved"))
    with pytest.raises(UserError, match="best is a link"):
        swept()
    assert (tmp_path / "moved/adapter_model.safetensors").exists()


def test_no_file_of_a_sweep_holds_credentials_and_they_may_be_rotated(swept, tmp_path, caplog):
    """`dataset_dir` and `cache_dir` stand in for `dataset`, whose URI would need a server."""

    def keys(secret):
        uris = [f"s3://KEY:{secret}@bucket/{name}?token={secret}" for name in "abc"]
        return {"key": "dataset_dir", "values": uris[:2], "cache_dir": uris[2]}

    assert (swept(trials=1, **keys("SECRET1")), swept(**keys("SECRET2"))) == ([1], [2])
    assert b"SECRET" not in b"".join(snapshot(tmp_path).values()) + caplog.text.encode()
    assert "s3://bucket/b" in (tmp_path / "sweep/best.yaml").read_text()
