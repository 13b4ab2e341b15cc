"""The Python API in a real Jupyter kernel, with its running event loop and its own stdout."""

import json
import os

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from tests.support import tiny
from tests.support.on_ray import assert_same_log, without_cluster
from tests.support.online import read_completions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

SETUP = """
import datasets, raytune_llm

rows = datasets.Dataset.from_dict({"prompt": ["One", "Two", "Three"], "bonus": [100, 200, 300]})
SCALE = 2

def train(callback):
    return raytune_llm.train(
        dataset=rows,
        reward_funcs=lambda completions, bonus: [
            SCALE * len(text) + more for text, more in zip(completions, bonus)
        ],
        callbacks=[callback],
        **KEYS,
    )
"""
FAILS = """
try:
    train(lambda record: 1 / (record["current_steps"] - 2))
except raytune_llm.UserError as error:
    print(error)
"""
RESUMES = """
def watch(record):
    print("watching", record["current_steps"])
    return "stop" if record["current_steps"] == 4 else None

train(watch)["steps"]
"""


def run_notebook(folder, *cells):
    """What each cell shows. The kernel is reached through files in `folder`, and opens no port."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    kernel = AsyncKernelManager(transport="ipc", ip=str(folder / "k"))
    environment = without_cluster(os.environ) | {"IPYTHONDIR": str(folder / "ipython")}
    NotebookClient(notebook, kernel, timeout=900).execute(env=environment, cleanup_kc=True)
    return [
        "".join(each.get("text") or each.data["text/plain"] for each in cell.outputs)
        for cell in notebook.cells
    ]


def test_a_notebook_trains_twice_on_a_dataset_with_a_lambda(stage_keys, tmp_path_factory):
    """Each call starts a cluster of its own, with the policy on Ray Serve."""
    folder = (home := tmp_path_factory.mktemp("nb")) / "run"
    keys = {k: v for k, v in stage_keys["grpo"].items() if k not in ("dataset", "reward_model")}
    keys |= {"output_dir": folder, "max_steps": 9, "global_batch_size": 6, "beta": 0}
    keys |= {"log_completions": True, "reward_num_workers": 1}
    setup = f"KEYS = {json.loads(json.dumps(keys, default=str))}{SETUP}"
    _, failed, resumed = run_notebook(home, setup, FAILS, RESUMES)

    assert "grpo 2/9: loss" in failed and "ZeroDivisionError" in failed
    assert f"Resuming from {folder / 'checkpoint-2'}" in resumed and "grpo 3/9: loss" in resumed
    assert "watching 3\n" in resumed and resumed.endswith("\n4")
    assert [record["current_steps"] for record in tiny.read_log(folder)] == [1, 2, 3, 4]
    assert (folder / "adapter_model.safetensors").exists()
    bonus = {f"<dataset>, row {number}": 100 * number for number in (1, 2, 3)}
    for line in read_completions(folder):
        pairs = zip(line["completion"], line["row"], strict=True)
        assert line["lambda"] == [2 * len(text) + bonus[row] for text, row in pairs]


ON_THE_USERS_RAY = """
import contextlib, os, signal, time, pandas, ray, raytune_llm
from raytune_llm.cluster.connect import connected

cluster = contextlib.ExitStack()  # as `ray.init` would, but on loopback
cluster.enter_context(connected(dashboard=False, num_cpus=3))

def train(callback, rows):
    keys = KEYS | {"callbacks": callback, "loss_type": lambda tokens: -tokens.log_probs}
    return raytune_llm.train(dataset=rows, **keys)

def interrupt(record):
    if record["current_steps"] == 2:
        os.kill(os.getpid(), signal.SIGINT)

try:
    train(interrupt, ray.data.from_items(ROWS, override_num_blocks=3))
except KeyboardInterrupt:
    print("interrupted")
"""
ON_TWO_WORKERS = """
KEYS["num_workers"] = 2
train(lambda record: "stop" if record["current_steps"] == 6 else None, pandas.DataFrame(ROWS))
"""
OTHER_COMMANDS = """
model = {"model_name_or_path": KEYS["output_dir"], "max_new_tokens": 3}
print(raytune_llm.infer(dataset=ROWS, output_file=KEYS["output_dir"] + ".jsonl", **model))
scores = raytune_llm.evaluate(
    eval_dataset=ROWS, reward_funcs=lambda completions: [7] * len(completions),
    save_dir=KEYS["output_dir"] + "-eval", **model,
)
(metrics,) = scores.values()
print("mean", [each["mean"] for name, each in metrics.items() if "lambda" in name])
"""
SWEEPS = """
keys = KEYS | {"output_dir": KEYS["output_dir"] + "-sweep", "num_workers": 1, "max_steps": 2}
loss = lambda tokens: -tokens.log_probs
space = {"space": {"learning_rate": {"grid": [1e-2, 1e-3]}}, "max_concurrent_trials": 1}
best = raytune_llm.sweep(dataset=ROWS, loss_type=loss, sweep=space, **keys)["config"]
print(best["dataset"] is ROWS, best["loss_type"] is loss, ray.is_initialized())
cluster.close()
"""


@pytest.mark.exhaustive
def test_a_notebook_on_its_own_ray_outlives_an_interrupt(train, stage_keys, tmp_path_factory):
    folder = (home := tmp_path_factory.mktemp("nb")) / "run"
    own = {"max_steps": 9, "val_size": 2, "eval_steps": 100}
    keys = {k: v for k, v in stage_keys["sft"].items() if k != "dataset"} | own
    keys = json.loads(json.dumps(keys | {"output_dir": folder}, default=str))
    cells = [ON_THE_USERS_RAY, ON_TWO_WORKERS, OTHER_COMMANDS, SWEEPS]
    shown = run_notebook(home, f"KEYS, ROWS = {keys}, {tiny.sft_rows(11)}", *cells)

    assert "interrupted\n" in shown[1] and "Resuming from" in shown[2]
    local = train("sft", callbacks=lambda record: record["current_steps"] == 6 and "stop", **own)
    assert_same_log(folder, local, ["current_steps", "loss"])
    assert tiny.read_log(folder)[-1]["eval_loss"] == pytest.approx(
        tiny.read_log(local)[-1]["eval_loss"], abs=1e-4
    )
    assert "{'rows': 11, 'failed': 0}" in shown[3] and "mean [7" in shown[3]
    assert "True True True\n" in shown[4]
