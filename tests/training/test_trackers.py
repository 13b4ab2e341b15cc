"""`report_to`, with each real client in its offline mode."""

import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from raytune_llm import UserError
from raytune_llm.config.load import load_train_config
from raytune_llm.training.job import prepare_job
from raytune_llm.training.trackers import tracked
from tests.support.runs import curve, stop_after

SECRET = "hf_not_for_a_tracker"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(sys, "argv", ["raytune-llm", "train", "--hf_hub_token", SECRET])


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_tensorboard_gets_each_loss(train):
    folder = train("sft", report_to="tensorboard", val_size=2)
    written = all_bytes(folder / "runs")
    assert b"eval/loss" in written
    assert all(b"train/loss\x15" + struct.pack("<f", loss) in written for loss in curve(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "home", "spelled"),
    [
        ("wandb", "wandb", lambda loss: repr(loss).encode()),
        ("swanlab", "swanlog", lambda loss: struct.pack("<d", loss)),
    ],
)
def test_a_service_gets_each_loss_and_no_token(train, tmp_path, caplog, name, home, spelled):
    for command in ("init -q", f"remote add origin https://me:{SECRET}@git.invalid/mine.git"):
        subprocess.run(["git", *command.split()], check=True)
    keys = {"hf_hub_token": SECRET, "default_system": f"See s3://me:{SECRET}@bucket/rows"}
    folder = train("sft", report_to=name, run_name="lantern", **keys)
    if name == "wandb":
        sys.modules["wandb"].teardown()
    written = all_bytes(tmp_path / home)
    assert all(spelled(loss) in written for loss in curve(folder))
    assert b"lantern" in written and SECRET.encode() not in written
    assert "failed" not in caplog.text


@pytest.mark.slow
def test_a_resumed_run_continues_its_entry_in_mlflow(train):
    with pytest.raises(KeyboardInterrupt):
        train("sft", report_to="mlflow", save_steps=1, adjust=stop_after(2))
    folder = train("sft", report_to="mlflow", save_steps=1)
    client = sys.modules["mlflow"].MlflowClient()
    (run,) = client.search_runs(["0"])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert {each.step: each.value for each in history} == dict(enumerate(curve(folder), 1))
    assert (run.data.params["stage"], run.info.status) == ("sft", "FINISHED")


@pytest.fixture
def job_for(stage_keys, tmp_path):
    def make(tracker, **keys):
        keys |= {"report_to": tracker, "output_dir": tmp_path / "run", "run_name": "lantern"}
        return prepare_job(load_train_config(stage_keys["sft"], keys))

    return make


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor() as thread:
        return thread.submit(function, *arguments).result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (None, "FINISHED"),
        (UserError, "FAILED"),
        (KeyboardInterrupt, "KILLED"),
        (SystemExit, "KILLED"),
    ],
)
def test_mlflow_gets_one_run_whichever_threads_start_log_and_end_it(
    job_for, tmp_path, ending, status
):
    job = job_for("mlflow", default_system=f"See https://host/rows?token={SECRET}")
    with suppress(UserError, KeyboardInterrupt, SystemExit), ExitStack() as stack:
        report = on_a_thread(stack.enter_context, tracked(job, "id"))
        on_a_thread(report, {"logged": True, "current_steps": 1, "loss": 2.5, "pass@1": 0.5})
        if ending:
            raise ending
    (run,) = sys.modules["mlflow"].MlflowClient().search_runs(["0"])
    assert (run.info.run_name, run.info.status) == ("lantern", status)
    assert (run.data.metrics["train/loss"], run.data.metrics["train/pass_1"]) == (2.5, 0.5)
    assert SECRET.encode() not in (tmp_path / "mlflow.db").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_failed_run_is_marked_so_without_a_traceback(job_for, monkeypatch, capfd, name):
    kind, ends = __import__(name).Run, []
    finish = kind.finish
    monkeypatch.setattr(kind, "finish", lambda run, **how: (ends.append(how), finish(run, **how)))
    with pytest.raises(UserError), tracked(job_for(name), "lantern"):
        raise UserError("No.")
    if name == "wandb":
        sys.modules["wandb"].teardown()
    assert ends[0].get("exit_code") == 1 or ends[0].get("state") == "crashed"
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_local_stores_outlast_a_jobs_copy_of_its_working_folder(job_for, tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files").mkdir(parents=True)
    monkeypatch.chdir(copy)
    with tracked(job_for("mlflow,wandb,swanlab"), "lantern"):
        pass
    sys.modules["wandb"].teardown()
    assert not list(copy.iterdir())
    kept = {path.name for path in (tmp_path / "raytune-llm").iterdir()}
    assert kept >= {"mlflow.db", "wandb", "swanlog"}


def test_a_tracker_that_fails_midway_does_not_stop_the_run(train, monkeypatch, caplog):
    monkeypatch.setattr("tensorboardX.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    monkeypatch.setattr(
        "tensorboardX.SummaryWriter.__exit__", lambda writer, *_: writer.close() / 0
    )
    assert len(curve(train("sft", report_to="tensorboard"))) == 3
    assert "tensorboard failed as the run ended" in caplog.text
    assert caplog.text.count("tensorboard failed, and is sent no more steps") == 1


def test_a_tracker_that_is_not_installed_is_named(train, monkeypatch):
    monkeypatch.setattr("raytune_llm.config.option.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'raytune-llm\[wandb\]'"):
        train("sft", report_to="wandb")


@pytest.mark.slow
def test_swanlab_leaves_ctrl_c_to_the_run(stage_keys, tmp_path):
    """It may start while a supervisor has the signal, and end after that has given it back."""
    keys = {"report_to": "swanlab", "output_dir": tmp_path}
    job = prepare_job(load_train_config(stage_keys["sft"], keys))
    usual = signal.signal(signal.SIGINT, supervisors := lambda *_: None)
    try:
        with tracked(job, "lantern"):
            assert signal.signal(signal.SIGINT, usual) is supervisors
        assert signal.getsignal(signal.SIGINT) is usual
    finally:
        signal.signal(signal.SIGINT, usual)
