"""Sweeps on real Ray Tune. A trial's score is checked against a fresh run in one process."""

import csv
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.inputs import read_file
from raytune_llm.config.load import load_train_config
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.on_ray import (
    BIN,
    applications,
    exposed_ports,
    ray_processes,
    started,
    wait_for,
    write_config,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sweeps")]


@pytest.fixture(autouse=True)
def _nothing_is_left(cluster):
    yield
    kinds = ("ray::TrialTrainable", "ray::WarmWorker", "ray::RayTrainWorker", "ray::ServeReplica")
    wait_for(lambda: not ray_processes(kinds), seconds=60)
    wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=60)
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


def rows_of(folder):
    with (folder / "trials.csv").open() as file:
        return list(csv.DictReader(file))


def last(folder, key="eval_loss"):
    return tiny.read_log(folder)[-1][key]


def test_a_grid_records_its_failures_and_its_best_config_gives_its_best_score(
    train, stage_keys, tmp_path, capfd
):
    space = {"learning_rate": {"grid": [1e-3, 1e-2, 1e30]}, "lora_rank": {"grid": [2, 4, -1]}}
    keys, folder = {"val_size": 3, "lora_dropout": 0.1, "save_steps": 1}, tmp_path / "sweep"
    best = raytune_llm.sweep(**stage_keys["sft"] | keys, sweep={"space": space}, output_dir=folder)

    rows, printed = rows_of(folder), capfd.readouterr().out
    trials = json.loads((folder / "sweep.json").read_text())["trials"]
    assert not any(trial["losses"] for trial in trials)  # Tune has retried no failure
    assert len(rows) == 9 and printed.count("rows kept") == 1
    for row in rows:
        point = {key: row[key] for key in space}
        assert f"{row['trial']}  {row['status']}" in printed
        if point["lora_rank"] == "-1":
            assert row["status"] == "failed" and "`lora_rank` cannot be -1" in row["reason"]
        elif float(point["learning_rate"]) > 1:
            assert row["status"] == "failed" and "not finite" in row["reason"]
        else:
            fresh = train("sft", row["trial"], **keys | point)
            assert float(row["eval_loss"]) == pytest.approx(last(fresh), abs=1e-5)
    scores = [float(row["eval_loss"]) for row in rows if row["status"] == "finished"]
    assert best["eval_loss"] == min(scores) == last(folder / "best")
    with_weights = {path.parts[-2] for path in folder.glob("trials/*/*.safetensors")}
    assert with_weights == {p.parts[-2] for p in folder.glob("trials/*/check*")} == {best["trial"]}

    train_locally(
        load_train_config(read_file(folder / "best.yaml"), {"output_dir": tmp_path / "new"})
    )
    assert last(tmp_path / "new") == pytest.approx(best["eval_loss"], abs=1e-5)
    assert raytune_llm.ChatModel(model_name_or_path=best["run_folder"]).chat("Hi", max_tokens=2)


def test_asha_stops_poor_trials_and_a_killed_sweep_repeats_none(
    cluster, stage_keys, tmp_path, monkeypatch
):
    """It is evaluated on what it trains on, so a higher learning rate is better at every step."""
    rates = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 2e-3]
    sweep = {"space": {"learning_rate": {"grid": rates}}, "scheduler": "asha"}
    keys = {"eval_dataset": stage_keys["sft"]["dataset"], "max_steps": 12, "sweep": sweep}
    folder = tmp_path / "sweep"
    config = write_config(tmp_path, stage_keys["sft"] | keys | {"output_dir": folder})

    def ended():
        file = folder / "sweep.json"
        trials = json.loads(file.read_text())["trials"] if file.exists() else []
        return [trial for trial in trials if trial["status"] != "running"]

    with started([sys.executable, "jobs/sweep.py", config], cluster) as process:
        wait_for(lambda: len(ended()) >= 3, process)
        assert exposed_ports() == []
        process.kill()
    logs = {f"trials/trial-{each['number']:03d}/trainer_log.jsonl" for each in ended()}
    before = {name: (folder / name).stat().st_mtime_ns for name in logs}
    assert len(before) < len(rates)
    with pytest.raises(UserError, match="`max_steps` was 12 and is now 5"):
        raytune_llm.sweep(config, max_steps=5)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    raytune_llm.sweep(config, overwrite_output_dir=True, report_to="mlflow")
    runs = (
        pytest.importorskip("mlflow")
        .MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
        .search_runs(["0"])
    )
    assert 0 < len(runs) <= len(rates) - len(before)
    assert all("train/loss" in run.data.metrics for run in runs)
    assert {run.info.status for run in runs} <= {"FINISHED", "KILLED"}
    assert {name: (folder / name).stat().st_mtime_ns for name in logs} == before
    rows = rows_of(folder)
    assert sorted(float(row["learning_rate"]) for row in rows) == rates
    assert float(read_file(folder / "best.yaml")["learning_rate"]) == 2e-3
    stopped = [row for row in rows if row["status"] == "stopped"]
    assert len(stopped) >= 2 and {row["steps"] for row in stopped} <= {"3", "9"}
    for row in stopped:
        assert len(tiny.read_log(folder / "trials" / row["trial"])) == int(row["steps"])


@pytest.mark.exhaustive
def test_a_trial_whose_driver_dies_is_retried_from_its_checkpoint(train, stage_keys, tmp_path):
    keys, folder = {"val_size": 3, "max_steps": 120, "save_steps": 10}, tmp_path / "sweep"
    trial = folder / "trials/trial-001"

    def kill_the_driver():
        wait_for(lambda: list(trial.glob("checkpoint-[2-9]0")), seconds=300)
        first = (trial / "trainer_log.jsonl").read_text().partition("\n")[0]
        (driver,) = ray_processes("ray::TrialTrainable")
        driver.kill()
        return json.loads(first)

    with ThreadPoolExecutor() as pool:
        first_step = pool.submit(kill_the_driver)
        sweep = {"space": {"lora_rank": {"grid": [2]}}}
        best = raytune_llm.sweep(**stage_keys["sft"] | keys, sweep=sweep, output_dir=folder)
    assert tiny.read_log(trial)[0] == first_step.result()  # with its timings: it was not repeated
    (stored,) = json.loads((folder / "sweep.json").read_text())["trials"]
    assert (stored["status"], stored["losses"]) == ("finished", 1)
    assert best["eval_loss"] == pytest.approx(last(train("sft", lora_rank=2, **keys)), abs=1e-5)


@pytest.mark.parametrize("ranks", [[2], pytest.param([2, 4], marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_trials_of_two_workers_run_side_by_side(train, stage_keys, tmp_path, capfd, ranks):
    keys = {"val_size": 3, "max_steps": 2}
    own = {
        "num_workers": 2,
        "resources_per_worker": {"CPU": 0.75},
        "output_dir": tmp_path / "sweep",
    }
    sweep = {"space": {"lora_rank": {"grid": ranks}}, "metric": "loss"}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    raytune_llm.sweep(**stage_keys["dpo"] | keys | own, sweep=sweep)
    assert handlers == {number: signal.getsignal(number) for number in handlers}
    assert f"{len(ranks)} at once" in capfd.readouterr().out
    for row in rows_of(tmp_path / "sweep"):
        fresh = train("dpo", row["trial"], lora_rank=row["lora_rank"], **keys)
        assert float(row["eval_loss"]) == pytest.approx(last(fresh), abs=1e-4)


@pytest.mark.exhaustive
def test_grpo_trials_share_their_frozen_models(train, stage_keys, tmp_path, capfd):
    sweep = {"space": {"beta": {"uniform": [0.01, 0.5]}}, "num_samples": 2, "scheduler": "none"}
    keys = {"val_size": 2, "max_steps": 2}
    raytune_llm.sweep(**stage_keys["grpo"] | keys, sweep=sweep, output_dir=tmp_path / "sweep")
    assert "1 x reward (shared CPUs), 1 x reference" in capfd.readouterr().out
    rows = rows_of(tmp_path / "sweep")
    assert applications() == set() and len(rows) == 2
    for row in rows:
        fresh = train("grpo", row["trial"], beta=row["beta"], **keys)
        assert float(row["eval_reward"]) == pytest.approx(last(fresh, "eval_reward"), abs=1e-4)


def test_if_every_trial_fails_the_status_says_so_with_the_first_cause(
    cluster, stage_keys, tmp_path
):
    config = write_config(tmp_path, stage_keys["sft"] | {"output_dir": tmp_path / "sweep"})
    command = [BIN / "raytune-llm", "sweep", config, "--sweep.space.lora_rank.grid", "0,-1"]
    done = subprocess.run(command, env=cluster, capture_output=True, text=True, timeout=900)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "No trial finished" in done.stderr and "`lora_rank` cannot be" in done.stderr


def test_a_point_is_not_used_up_by_a_wait_for_room(stage_keys, tmp_path):
    keys = {"resources_per_worker": {"CPU": 2}, "resource_timeout": 2, "output_dir": tmp_path}
    held = ray.util.placement_group([{"CPU": 2}])
    assert held.wait(60)
    try:
        with pytest.raises(UserError, match="needs 2 CPU, and after 2 s"):
            raytune_llm.sweep(**stage_keys["sft"] | keys)
    finally:
        ray.util.remove_placement_group(held)
    trials = json.loads((tmp_path / "sweep.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["running"]
