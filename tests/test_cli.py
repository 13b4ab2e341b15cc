"""The command line under faults and signals, without Ray."""

import errno
import os
import pty
import signal
import subprocess
import sys
import tomllib
from unittest import mock

import pytest

from raytune_llm import cli
from raytune_llm.cli import main
from tests.support.on_ray import ROOT

TRAIN = ["train", "--model_name_or_path=owner/model", "--dataset=rows.jsonl"]
# It prints in each of the ways that a command does, and last of all leaves a mark.
TALKS = """
import logging, pathlib, signal, sys
from raytune_llm import cli, console

def run(config):
    signal.raise_signal(signal.SIGHUP)  # as a terminal that closes does
    print("from a library", flush=True)
    with console.divert_output(pathlib.Path("ray.log")):
        logging.getLogger("raytune_llm").info("a message")
        logging.getLogger("raytune_llm").warning("a warning")
        console.Progress("sft").show({"current_steps": 0, "total_steps": 1, "eval_loss": 1.0})
    print("unflushed")
    pathlib.Path("finished").touch()

cli.run_config = run
cli.main(sys.argv[1:])
"""


def ending(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, capsys.readouterr().err


def unread(kind):
    """A descriptor whose reader has left."""
    reading, writing = kind()
    os.close(reading)
    return os.fdopen(writing, "w")


def test_version(capsys):
    main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"raytune-llm {version}\n"


@pytest.mark.parametrize("kind", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_a_run_goes_on_when_nobody_reads_its_output(kind, tmp_path):
    with unread(kind) as output:
        command = [sys.executable, "-c", TALKS, *TRAIN]
        done = subprocess.run(command, cwd=tmp_path, stdout=output, stderr=output)
    assert done.returncode == 0 and (tmp_path / "finished").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["export", "--help"]])
def test_help_into_a_closed_pipe_gives_no_traceback(arguments):
    with unread(os.pipe) as output:
        command = [sys.executable, "-m", "raytune_llm", *arguments]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_full_disk_under_rays_log_is_reported_on_the_terminal(tmp_path):
    (tmp_path / "ray.log").symlink_to("/dev/full")
    script = TALKS.replace('logging.getLogger("raytune_llm").info(', "print(flush=True, end=")
    done = subprocess.run(
        [sys.executable, "-c", script, *TRAIN], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert done.stderr.startswith("error: No space left") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.EROFS])
def test_an_error_of_the_system_gives_one_line(number, monkeypatch, capsys):
    error = OSError(number, os.strerror(number), "/some/file")
    monkeypatch.setattr(cli, "run_config", mock.Mock(side_effect=error))
    status, said = ending(capsys, *TRAIN)
    assert status == 2 and said.count("\n") == 1
    assert said.startswith(f"error: {os.strerror(number)}: /some/file")


def test_a_traceback_has_no_credentials(monkeypatch, capsys):
    error = RuntimeError("cannot read s3://KEY:hunter2@bucket/rows")
    monkeypatch.setattr(cli, "run_config", mock.Mock(side_effect=error))
    status, said = ending(capsys, *TRAIN)
    assert status == 1 and "Traceback" in said and "bucket/rows" in said and "hunter2" not in said


def test_sigterm_does_what_ctrl_c_would_and_has_its_own_status(monkeypatch, capsys):
    """Ray Tune, for one, handles only Ctrl-C."""

    def run(config):
        with mock.patch("signal.getsignal", return_value=own):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    own, before = mock.Mock(), signal.signal(signal.SIGTERM, untouched := mock.Mock())
    monkeypatch.setattr(cli, "run_config", run)
    try:
        assert ending(capsys, *TRAIN) == (143, "Stopped.\n")
    finally:
        assert signal.signal(signal.SIGTERM, before) is untouched
    own.assert_called_once()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "example.invalid"])
def test_serving_on_any_address_but_loopback_needs_a_key(host, monkeypatch, capsys):
    monkeypatch.delenv("RAYTUNE_LLM_API_KEY", raising=False)
    monkeypatch.setattr(cli, "serve_config", serve := mock.Mock())
    command = ["serve", "--model_name_or_path=owner/model", f"--host={host}"]
    for empty in ([], ["--api_key="]):
        status, said = ending(capsys, *command, *empty)
        assert status == 2 and "needs a key" in said and not serve.called

    monkeypatch.setenv("RAYTUNE_LLM_API_KEY", "from the environment")
    main(command)
    main([*command, "--api_key=own"])
    keys = [call.args[0].api.api_key for call in serve.call_args_list]
    assert keys == ["from the environment", "own"]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_serving_on_loopback_needs_none(host, monkeypatch):
    monkeypatch.setattr(cli, "serve_config", serve := mock.Mock())
    main(["serve", "--model_name_or_path=owner/model", f"--host={host}"])
    serve.assert_called_once()
