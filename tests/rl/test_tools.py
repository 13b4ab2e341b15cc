"""Tools and environments as TRL defines them, in whole runs with a scripted policy."""

import json
from types import SimpleNamespace

import pytest
from transformers.utils import get_json_schema

from raytune_llm.config.load import load_train_config
from raytune_llm.config.online import TurnSettings
from raytune_llm.environments.probe import probe_episodes
from raytune_llm.errors import UserError
from raytune_llm.training.job import prepare_job
from raytune_llm.user_code import UserFunction
from tests.support import tiny
from tests.support.online import Scripted, own_code, read_completions, trained_groups, with_services

CODE = '''
import asyncio, os, random, sqlite3, time
from pathlib import Path

async def twice(n: int) -> int:
    """Doubles.

    Args:
        n: It.
    """
    await asyncio.sleep(0)
    return 2 * n

class Database:
    def reset(self, prompt, secret, **row):
        assert row == {} and prompt == [{"role": "user", "content": "Find it."}]
        self.conn = sqlite3.connect(":memory:")
        self.conn.execute("create table t as select ? as x", [secret])
        self.queries = 0
        return " Use t."

    def sql(self, q: str) -> list:
        """Runs.

        Args:
            q: It.
        """
        self.queries += 1
        return self.conn.execute(q).fetchall()

    def get_reward(self):
        return self.queries

    def close(self):
        with Path(__file__).with_name("closed").open("a") as file:
            file.write("x")
        self.conn.close()

class Guess:
    def __init__(self):
        self.resets = 0

    async def reset(self, **row):
        assert "environment" not in row
        self.resets += 1
        return f"Say {random.randrange(10**6)}."

    async def get_reward(self):
        return self.resets

class Risky:
    def reset(self, fault=None):
        self.fault = fault

    def go(self) -> str:
        """Goes."""
        if self.fault == "crash":
            os._exit(1)
        time.sleep(60 * (self.fault == "hang"))
        return "<|end|>start" + "-" * 10**5 * (self.fault == "long") + "end"

    def get_reward(self):
        return 1

def stored(environments, **kwargs):
    return [env.conn.execute("select x from t").fetchone()[0] for env in environments]

def _count(kwargs):
    return [env.queries for env in kwargs["environments"]]

def counted(completions, **kwargs):
    return _count(kwargs)

def group_size(completions, prompts, **kwargs):
    assert all(prompt[-1]["content"] == "Find it. Use t." for prompt in prompts)
    return [len(completions)] * len(completions)

def calling_turns(completions, **kwargs):
    return [sum("tool_calls" in turn for turn in turns) for turns in completions]

def length(completions):
    return list(map(len, completions))

def has_text(completions):
    return [bool(each) for each in completions]

def undocumented(n):
    pass

class Silent:
    def reset(self):
        pass
'''


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments}, separators=(",", ":")) + "<|end|>"


@pytest.fixture
def agent(train, tmp_path, monkeypatch):
    """`run` trains with a policy that writes `turns` in order, and gives the log."""
    tokenizer, trained = tiny.make_tokenizer(tiny.WITH_TOOLS), trained_groups(monkeypatch)
    given = {
        "model_name_or_path": tiny.save_model(
            tmp_path / "model", tiny.make_model(max_position_embeddings=2048), tokenizer
        ),
        "reward_model": [],
        "reward_funcs": [],
        "cutoff_len": 900,
        "max_completion_length": 300,
        "max_steps": 1,
        "log_completions": True,
    }

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def run(rows, turns, stage="grpo", **keys):
        policy = Scripted(
            lambda request: ids(turns[tokenizer.decode(request.prompt).count("|>assistant") - 1])
        )
        keys["dataset"] = tiny.write_rows(tmp_path / "rows.jsonl", rows) if rows else []
        return tiny.read_log(train(stage, adjust=with_services(policy=policy), **given | keys))

    code = own_code(tmp_path, CODE)
    return SimpleNamespace(run=run, ids=ids, trained=trained, code=code, tokenizer=tokenizer)


def test_an_environment_written_for_trl_trains_on_exactly_the_sampled_ids(agent, tmp_path):
    code, ids = agent.code, agent.ids
    turns = [call("sql", q="select x from t"), call("sql", q="?"), call("drop"), call("twice", n=7)]
    (logged,) = agent.run(
        [{"prompt": [{"role": "user", "content": "Find it."}], "secret": 7}],
        [*turns, "14<|end|>"],
        tools=f"{code}:twice",
        environment_factory=f"{code}:Database",
        reward_funcs=[f"{code}:{n}" for n in ("stored", "counted", "group_size", "calling_turns")],
        num_generations=2,
        global_batch_size=2,
    )
    results = [
        "[(7,)]",
        """{'error': 'near "?": syntax error'}""",
        "{'error': 'Tool drop not found.'}",
        "14",
    ]
    expected, weights = [], []
    for turn, result in zip(turns, results, strict=True):
        between = ids(f"\n<|start|>tool\n{result}<|end|>\n<|start|>assistant\n")
        expected += ids(turn) + between
        weights += [1] * len(ids(turn)) + [0] * len(between)
    group = agent.trained[0]
    assert group.completions[0].ids == expected + ids("14<|end|>")
    assert group.completions[0].weights == [*weights, 1, 1, 1]

    twice, database = (UserFunction.find(f"{code}:{n}").resolve() for n in ("twice", "Database"))
    prompt = agent.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Find it. Use t."}],
        tools=[get_json_schema(twice), get_json_schema(database().sql)],
        add_generation_prompt=True,
        tokenize=False,
    )
    assert group.prompt == ids(prompt)
    rewards = {"stored": 7, "counted": 2, "group_size": 2, "calling_turns": 4, "Database": 2}
    assert {name: logged[f"rewards/{name}/mean"] for name in rewards} == rewards
    assert logged["reward"] == 17
    assert (logged["tools/call_frequency"], logged["tools/failure_frequency"]) == (4, 0.5)
    assert (tmp_path / "closed").read_text() == "xxx"  # the probe's instance, and the episodes'


def test_a_reward_that_trl_would_let_count_turns_is_told_that_it_counts_characters(agent, caplog):
    names = [f"{agent.code}:{name}" for name in ("length", "has_text", "calling_turns")]
    keys = {"tools": f"{agent.code}:twice", "num_generations": 2, "global_batch_size": 2}
    (logged,) = agent.run([{"prompt": "Go."}], ["12345<|end|>"], reward_funcs=names, **keys)
    assert logged["rewards/length/mean"] == 5
    (warning,) = [text for text in caplog.messages if "`len`" in text]
    assert warning.startswith("The reward length ")


def test_without_a_dataset_each_reset_writes_a_prompt_of_its_own(agent, tmp_path):
    """An environment without `close` is made once, and reset often."""
    keys = {"environment_factory": f"{agent.code}:Guess", "max_steps": 2, "global_batch_size": 4}
    log = agent.run(None, ["a<|end|>"], "ppo", **keys)
    assert [record["rewards/Guess/mean"] for record in log] == [1, 2]
    prompts = [
        p[0]["content"] for step in read_completions(tmp_path / "run") for p in step["prompt"]
    ]
    assert len(set(prompts)) == 8 and all(prompt.startswith("Say ") for prompt in prompts)


def test_a_fault_costs_one_episode_and_long_output_is_shortened(agent, tmp_path):
    rows = [
        {"prompt": "Go.", "environment": "risky", "fault": f} for f in ("crash", "hang", "long")
    ]
    (logged,) = agent.run(
        [*rows, {"environment": "guess"}],
        [call("go")] * 2,
        environment_factory={"risky": f"{agent.code}:Risky", "guess": f"{agent.code}:Guess"},
        max_tool_calling_iterations=1,
        tool_timeout=2,
        num_generations=2,
        global_batch_size=8,
    )
    assert (logged["episodes/crash_ratio"], logged["episodes/timeout_ratio"]) == (0.25, 0.25)
    assert logged["reward_failures"] == 4
    assert logged["tools/truncation_frequency"] == pytest.approx(1 / 3)  # `Guess` has no tool
    assert logged["rewards/Risky/mean"] == logged["rewards/Guess/mean"] == 1
    (step,) = read_completions(tmp_path / "run")
    assert any("`tool_timeout`" in (f or "") and "in go" in f for f in step["failure"])

    texts = {agent.tokenizer.decode(c.ids): c for group in agent.trained for c in group.completions}
    ((text, completion),) = [each for each in texts.items() if "[truncated]" in each[0]]
    assert "<|end|>start--" in text and "--end<|end|>" in text
    assert completion.ids.count(tiny.END) == 3  # of two turns and a result, whose own is text


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"tools": "undocumented"}, "`undocumented` has no usable schema"),
        ({"environment_factory": "dict"}, "needs a `reset` method"),
    ],
)
def test_code_that_cannot_work_is_refused_before_weights_load(stage_keys, tmp_path, keys, error):
    code = own_code(tmp_path, CODE + "dict = dict")
    keys = {key: f"{code}:{name}" for key, name in keys.items()} | {"output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=error):
        prepare_job(load_train_config(stage_keys["grpo"], keys))


NOTEBOOK = '''
from __future__ import annotations
from typing import Literal

Side = Literal["left", "right"]

class Maze:
    def reset(self) -> Undefined:
        """It is no tool."""

    def turn(self, side: Side = "left") -> str:
        """Turns.

        Args:
            side: It.
        """
'''


def test_a_notebooks_environment_may_have_postponed_annotations():
    exec(NOTEBOOK, cell := {"__name__": "__main__"})
    function = UserFunction.of(cell["Maze"], "environment_factory")
    settings = TurnSettings(environment_factory=str(function))
    (schema,) = probe_episodes(settings, {str(function): function}).toolset.schemas[None]
    assert schema["function"]["parameters"] == {
        "type": "object",
        "properties": {"side": {"type": "string", "enum": ["left", "right"], "description": "It."}},
    }


def test_an_environment_needs_a_reward(agent):
    with pytest.raises(UserError, match="has no `get_reward`"):
        agent.run([{"prompt": "Go."}], [], environment_factory=f"{agent.code}:Silent")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"tools": "a.py:b", "multi_turn_scheduler": "a.py:c"}, "Keep one of the two"),
        ({"environment_factory": "Env"}, "Give `environment_factory` as"),
        ({"environment_factory": {"a": "a.py:b"}, "dataset": []}, "need a `dataset`"),
        ({"environment_factory": "a.py:b", "dataset": [], "max_steps": -1}, "Set `max_steps`"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(stage_keys, keys, error):
    with pytest.raises(UserError, match=error):
        load_train_config(stage_keys["grpo"], keys)
