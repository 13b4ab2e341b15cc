"""The environment and the rows of jobs/configs/sqlite.yaml."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from raytune_llm.user_code import UserFunction
from tests.rl.test_tools import agent, call

__all__ = ["agent"]

CONFIGS = Path(__file__).parents[2] / "jobs" / "configs"
DATABASE = f"{CONFIGS / 'database.py'}:Database"
ROW = json.loads((CONFIGS / "pets" / "train.jsonl").read_text().splitlines()[0])


def test_the_right_query_earns_both_rewards_and_its_result_is_not_trained(agent):
    turns = [call("query", sql="SELECT color FROM pets WHERE name = 'Max'")]
    turns.append(f"{ROW['solution']}<|end|>")
    keys = {"environment_factory": DATABASE, "reward_funcs": "accuracy", "num_generations": 2}
    row = ROW | {"messages": ROW["messages"][-1:]}
    (logged,) = agent.run([row], turns, global_batch_size=2, **keys)
    assert logged["rewards/Database/mean"] == logged["rewards/accuracy/mean"] == 1
    played = agent.trained[0].completions[0]
    trained = [token for token, weight in zip(played.ids, played.weights, strict=True) if weight]
    assert trained == agent.ids("".join(turns))
    assert f"tool\n{ROW['solution']}<|end|>" in agent.tokenizer.decode(played.ids)


@pytest.mark.parametrize(
    "sql",
    [
        "ATTACH 'new.db' AS other",
        "VACUUM INTO 'new.db'",
        "PRAGMA temp_store = FILE",
        "SELECT load_extension('new')",
        "DELETE FROM pets",
        "SELECT zeroblob(1e9)",
        "SELECT count(*) FROM " + ", ".join(["pets"] * 30),
    ],
)
def test_a_query_can_only_read_and_not_for_long(sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(UserFunction.find(DATABASE).resolve()()) as database:
        database.reset(ROW["database"], ROW["solution"])
        with pytest.raises(sqlite3.Error, match=r"authoriz|too big|interrupted"):
            database.query(sql)
        assert database.query("SELECT count(*) FROM pets") == "3"
        assert database.get_reward() == 0
    assert not list(tmp_path.iterdir())
