"""Callables that are given as objects."""

import math
import os
import pickle
import re
import subprocess
import sys
import threading
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytune_llm.api import read_sweep
from raytune_llm.config.load import load_train_config
from raytune_llm.config.objects import current_objects, objects_named
from raytune_llm.errors import UserError
from raytune_llm.search.sweep import Sweep
from raytune_llm.user_code import UserFunction
from raytune_llm.user_objects import digest_of
from tests.support import tiny
from tests.support.configs import REQUIRED
from tests.support.online import Scripted, column, read_completions, with_services
from tests.support.runs import assert_same, stop_after

HELPER = """
SCALE = 1
def scaled(x): return SCALE * x
"""
# It leaves its functions, pickled, for a process that has neither this script nor its helper.
SCRIPT = """
import functools, pickle, re, sys
import helper
from raytune_llm.config.objects import objects_named
from raytune_llm.user_code import UserFunction

helper.SCALE, API_KEY = int(sys.argv[1]), sys.argv[2]
WORDS, DIGIT = {"a", "b", "c"}, re.compile("[0-9]")

@functools.cache
def factorial(n): return n * factorial(n - 1) if n else 1

class Counter:
    @functools.cached_property
    def start(self): return 10
    def __init__(self): self.count = self.start
    def add(self, x): self.count += x
    def read(self, x): return self.count
    def __call__(self, x): return len(WORDS) + len(DIGIT.findall(API_KEY))

def broken(x):
    return x / 0

counter = Counter()
given = [lambda x: helper.scaled(x), lambda x: factorial(x), functools.partial(pow, 2),
         counter.add, counter.read, counter, Counter, broken]
with objects_named({"reward_funcs": given}) as keys:
    found = [UserFunction.find(name) for name in keys["reward_funcs"]]
sys.stdout.buffer.write(pickle.dumps(found))
"""


def test_a_scripts_callables_run_where_its_files_are_gone_and_keep_their_digests(tmp_path):
    def functions(folder, scale, key):
        folder.mkdir()
        (folder / "helper.py").write_text(HELPER)
        (folder / "script.py").write_text("\n" * len(folder.name) + SCRIPT)
        command = [sys.executable, "-B", folder / "script.py", str(scale), key]
        environment = os.environ | {"PYTHONHASHSEED": str(len(folder.name))}
        pickled = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, env=environment
        ).stdout
        for file in folder.iterdir():
            file.unlink()
        return pickle.loads(pickled)

    first = functions(tmp_path / "a", 7, "k12")
    names = ["lambda", "lambda_2", "pow", "add", "read", "Counter", "Counter_2", "broken"]
    assert [each.name for each in first] == names
    assert [each.get()(3) for each in first[:-1]] == [21, 6, 8, None, 13, 5, 5]
    with pytest.raises(UserError, match=r"<reward_funcs>:broken failed(?s:.*)return x / 0"):
        first[-1].load()(1)

    # Another folder, other line numbers, another order of sets and a new key change no digest.
    second = functions(tmp_path / "bb", 8, "k34")
    assert [a.name for a, b in zip(first, second, strict=True) if a.digest != b.digest] == [
        "lambda"
    ]


def test_objects_reward_a_run_which_resumes_and_saves_nothing_that_they_hold(train):
    secret = "swordfish-" + str(os.getpid())

    def longer(completions, than, password=secret):
        return [float(len(text) > than) for text in completions]

    def run(name, than=6, stop=lambda context: context):
        rewards = [lambda completions: list(map(len, completions)), partial(longer, than=than)]
        keys = {"reward_model": None, "reward_funcs": rewards, "reward_num_workers": 1}
        scripted = with_services(policy=Scripted())
        return train(
            "grpo", name, lambda c: stop(scripted(c)), save_steps=1, log_completions=True, **keys
        )

    with pytest.raises(KeyboardInterrupt):
        run("run", stop=stop_after(2))
    with pytest.raises(UserError, match="<reward_funcs>:longer has been edited, or holds other"):
        run("run", than=7)
    folder = run("run")
    lines = read_completions(folder)
    assert [line["step"][0] for line in lines] == [1, 2, 3]
    for line in lines:
        assert line["lambda"] == list(map(len, line["completion"]))
        assert line["longer"] == [length > 6 for length in line["lambda"]]
    assert len(column(folder, "rewards/longer/mean")) == 3
    saved = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert secret.encode() not in saved and b"cloudpickle" not in saved


def test_a_scheduler_passes_a_local_instance_to_a_reward(train):
    class Tally:
        turns = 0

    def again(episode):
        episode.info.setdefault("tally", Tally()).turns += 1
        return [{"role": "user", "content": "Again."}]

    folder = train(
        "grpo",
        adjust=with_services(policy=Scripted()),
        multi_turn_scheduler=again,
        reward_funcs=lambda rollout_infos: [each["tally"].turns for each in rollout_infos],
        **{"reward_model": None, "max_turns": 2, "max_steps": 1, "global_batch_size": 3},
    )
    assert column(folder, "reward") == [2]


def test_a_lambda_is_a_pair_loss(train):
    own = train("dpo", "own", pref_loss=lambda pairs: -F.logsigmoid(pairs.margin))
    assert_same(own, train("dpo"))


def test_mistakes_with_objects_are_named(train, tmp_path):
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"<reward_funcs>:lambda_2 cannot be sent.*'_thread.lock'"):
        train("grpo", reward_funcs=[lambda completions: 0, lambda completions: lock])
    with pytest.raises(UserError, match="`reward_funcs` takes functions, and a lock cannot be"):
        train("grpo", reward_funcs=[lock])
    with pytest.raises(UserError, match="<reward_funcs>:mine stands for a Python object"):
        train("grpo", reward_funcs="<reward_funcs>:mine")
    assert not (tmp_path / "run").exists()


def test_a_sweeps_space_may_hold_objects():
    rows = [{"text": "a"}]
    space = {"dataset": {"grid": [rows, "b.jsonl"]}, "loss_type": {"grid": [abs, round]}}
    with objects_named({"sweep": {"space": space}}) as keys:
        found = read_sweep(keys)[2]
        assert list(found["dataset"].values) == ["<dataset>", "b.jsonl"]
        assert current_objects().restored(list(found["loss_type"].values)) == [abs, round]


def test_the_driver_keeps_the_object_itself():
    class Mine:
        pass

    with objects_named({"stage": "grpo", "reward_funcs": ["accuracy", Mine]}) as keys:
        names = load_train_config(REQUIRED, keys).rewards.reward_funcs
        assert UserFunction.find(names[1]).resolve() is Mine


class Scaled(NamedTuple):
    by: int

    def __call__(self, x):
        return x * self.by


class Shifted(NamedTuple):
    by: int

    def __call__(self, x):
        return x + self.by


Shifted.__name__ = "Scaled"  # as if its cell had been edited


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("reduce", max, min),
        ("shape", math.sqrt, math.log),
        ("shape", np.mean, np.median),
        ("shape", torch.exp, torch.tanh),
        ("find", re.compile("a").search, re.compile("b").search),
        ("look_up", {"a": 1}.get, {"a": 2}.get),
        ("pick", itemgetter("a"), itemgetter("b")),
        ("limit", np.int64(1), np.int64(2)),
        ("lengths", range(3), range(4)),
        ("score", Scaled(2), Shifted(2)),
        ("answer_key", "solution", "answer"),
        ("stop_token", "</answer>", "<|im_end|>"),
        ("author", "Austen", "Dickens"),
    ],
)
def test_a_digest_notices_what_a_callable_holds(name, one, other):
    def digest(value):
        return digest_of(partial(dict, **{name: value}))

    assert digest(one) == digest(one) != digest(other)


@pytest.mark.parametrize("name", ["HF_TOKEN", "key", "api_key", "Authorization"])
def test_a_digest_stays_when_a_credential_is_replaced(name):
    assert len({digest_of(partial(dict, **{name: f"hf_{each * 30}"})) for each in "ab"}) == 1


def test_a_sweep_notices_another_function_in_its_space(model_folder, tmp_path):
    def open_sweep(scale):
        losses = [lambda tokens: -tokens.log_probs, lambda tokens: -scale * tokens.log_probs]
        keys = {
            "model_name_or_path": model_folder,
            "dataset": tiny.sft_rows(30),
            "output_dir": tmp_path / "sweep",
            "sweep": {"space": {"loss_type": {"grid": losses}}},
        }
        with objects_named(keys) as keys:
            state = Sweep.prepare(*read_sweep(keys)).state
        state.open(overwrites=False)
        state.save()

    open_sweep(2)
    open_sweep(2)
    with pytest.raises(UserError, match="holds another sweep"):
        open_sweep(3)
