"""`report_to`, with each real client in its offline mode."""

import signal
import struct
import sys

import pytest

from raytune_llm import UserError
from raytune_llm.config.load import load_train_config
from raytune_llm.training.job import prepare_job
from raytune_llm.training.trackers import tracked
from tests.test_training import curve, stop_after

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
    folder = train("sft", report_to=name, run_name="lantern", hf_hub_token=SECRET)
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


def test_a_tracker_that_fails_midway_does_not_stop_the_run(train, monkeypatch, caplog):
    monkeypatch.setattr("tensorboardX.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    monkeypatch.setattr(
        "tensorboardX.SummaryWriter.__exit__", lambda writer, *_: writer.close() / 0
    )
    assert len(curve(train("sft", report_to="tensorboard"))) == 3
    assert "tensorboard failed as the run ended" in caplog.text
    assert caplog.text.count("tensorboard failed, and is sent no more steps") == 1


def test_a_tracker_that_is_not_installed_is_named(train, monkeypatch):
    monkeypatch.setattr("raytune_llm.config.model_checks.find_spec", lambda name: None)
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
