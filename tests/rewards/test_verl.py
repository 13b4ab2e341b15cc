"""verl's `compute_score`, on rows as verl's parquet files have them."""

import pyarrow
import pyarrow.parquet
import pytest

from raytune_llm.errors import UserError
from tests.support import tiny
from tests.support.online import Scripted, column, own_code, read_completions, with_services

SOURCE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, type(solution_str)) == ("sums", str)
    return len(solution_str) + 100 * int(ground_truth) + 1000 * extra_info.pop("index")

async def as_dict(solution_str, ground_truth, **kwargs):
    score = compute_score(solution_str=solution_str, ground_truth=ground_truth, **kwargs)
    return {"score": score, "acc": True, "pred": "text"}

def no_score(solution_str, ground_truth):
    return {"acc": 1}
"""


@pytest.fixture
def scored(train, tmp_path):
    def run(*names, without=None):
        rows = [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": f"q{n}"}],
                "reward_model": {"style": "rule", "ground_truth": str(n)},
                "extra_info": {"index": n + 1},
            }
            for n in range(8)
        ]
        table = pyarrow.Table.from_pylist(rows).drop_columns([without] if without else [])
        pyarrow.parquet.write_table(table, path := tmp_path / "train.parquet")
        file = own_code(tmp_path, SOURCE)
        return train(
            "grpo",
            adjust=with_services(policy=Scripted(lambda request: [70, 71, 72, tiny.END])),
            reward_funcs=[f"{file}:{name}" for name in names],
            **{"reward_model": [], "dataset": str(path), "max_steps": 1, "reward_num_workers": 1},
            log_completions=True,
        )

    return run


def test_each_completion_is_scored_with_its_own_row(scored):
    folder = scored("compute_score", "as_dict")
    (step,) = read_completions(folder)
    numbers = [int(prompt[-1]["content"][1:]) for prompt in step["prompt"]]
    expected = [3 + 100 * n + 1000 * (n + 1) for n in numbers]
    assert step["compute_score"] == step["as_dict"] == expected
    assert column(folder, "acc") == [1]


@pytest.mark.parametrize(
    ("name", "without", "message"),
    [
        ("compute_score", "data_source", "needs `data_source`"),
        ("compute_score", "reward_model", "needs `reward_model`"),
        ("no_score", None, "numbers, and gave.*acc"),
    ],
)
def test_a_mistake_shows_before_training(scored, name, without, message):
    with pytest.raises(UserError, match=message):
        scored(name, without=without)
