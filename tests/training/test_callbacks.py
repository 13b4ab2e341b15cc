"""`callbacks`, without Ray. tests/cluster/test_notebook.py has them on a driver."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch

from raytune_llm.errors import UserError
from raytune_llm.training.callbacks import Callbacks, StopRequested
from tests.support import tiny
from tests.support.online import own_code
from tests.support.runs import weights_of


def test_a_stopped_run_ends_as_one_of_that_length(train):
    seen, lock = [], threading.Lock()  # which cannot be pickled

    def collect(record):
        with lock:
            seen.append(record)
        return True

    keys = {"lr_scheduler_type": "constant", "logging_steps": 2, "val_size": 2, "eval_steps": 3}
    keys |= {"load_best_model_at_end": True, "greater_is_better": False}
    stop = [lambda record: record["current_steps"] >= 4 and "stop", collect]
    stopped = train("sft", max_steps=9, callbacks=stop, **keys)
    short = train("sft", "short", max_steps=4, **keys)

    log = tiny.read_log(stopped)
    assert [each["current_steps"] for each in seen] == [2, 3, 4] and seen[:2] == log[:2]
    torch.testing.assert_close(weights_of(stopped), weights_of(short))
    found, expected = (json.loads((f / "all_results.json").read_text()) for f in (stopped, short))
    for key in ("steps", "best_step", "train_loss", "eval_loss"):
        assert found[key] == pytest.approx(expected[key])
    assert log[-1]["eval_loss"] == pytest.approx(tiny.read_log(short)[-1]["eval_loss"])


def test_one_that_fails_at_the_last_step_lets_the_run_finish(train, tmp_path, caplog):
    file = own_code(tmp_path, "def late(record):\n    1 / (3 - record['current_steps'])")
    assert (train("sft", callbacks=f"{file}:late") / "all_results.json").exists()
    assert "ZeroDivisionError" in caplog.text


def test_steps_that_a_restart_repeats_are_not_passed_on_but_stop_again(tmp_path):
    source = (
        "def once(record, seen=[]):\n    seen.append(1)\n    return ['', 'stop'][len(seen) - 1]"
    )
    names = [f"{own_code(tmp_path, source)}:once"]
    callbacks = Callbacks(SimpleNamespace(reports=SimpleNamespace(callbacks=names)))
    for _ in range(2):
        callbacks({"current_steps": 1, "total_steps": 9, "logged": True})
        with pytest.raises(StopRequested):
            callbacks({"current_steps": 2, "total_steps": 9, "logged": True})


async def _asynchronous(record):
    pass


@pytest.mark.parametrize("given", [_asynchronous, lambda args, state, control: None, "early_stop"])
def test_what_cannot_be_called_with_a_record_is_refused(train, given):
    with pytest.raises(UserError, match=r"one argument, the record|takes your own functions"):
        train("sft", callbacks=given)
