"""Exact match, tool-call accuracy and pass@k on a user's own rows."""

import json
from itertools import combinations
from statistics import fmean, stdev

import pytest

from raytune_llm import UserError
from raytune_llm.evaluation.row_metrics import pass_at_k, same_calls
from raytune_llm.generation.protocol import Sample
from tests.support import tiny
from tests.support.online import own_code


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("passed", range(7))
@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_the_share_of_subsets_that_pass(passed, k):
    subsets = combinations([True] * passed + [False] * (6 - passed), k)
    assert pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, subsets)))


def test_calls_are_compared_as_json_values_in_any_order():
    expected = [call("f", {"a": 1, "b": [1, 2]}), call("g", {})]
    assert same_calls([call("g", "{}"), call("f", '{"b": [1, 2], "a": 1.0}')], expected)
    for wrong in ('{"a": true, "b": [1, 2]}', '{"a": "1", "b": [1, 2]}', '{"a":1,"b":[2,1]}', "{"):
        assert not same_calls([call("g", "{}"), call("f", wrong)], expected)
    assert not same_calls([*expected, expected[1]], expected)


def test_written_calls_and_texts_are_scored_against_the_reference(evaluate, tmp_path, monkeypatch):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    calling = {"content": "", "tool_calls": [call("f", {"a": 1})]}
    written = '<tool_call>\n{"name": "f", "arguments": {"a": %d}}\n</tool_call>'
    cases = [
        (calling, written % 1, {"tool_call_accuracy": 1}),
        (calling, written % 2, {"tool_call_accuracy": 0}),
        (calling, "No.", {"tool_call_accuracy": 0}),
        ({"content": "No."}, " No.\n", {"tool_call_accuracy": 1, "exact_match": 1}),
        ({"content": "No."}, written % 1, {"tool_call_accuracy": 0, "exact_match": 0}),
    ]
    question = {"role": "user", "content": "Well?"}
    rows = [
        {"messages": [question, {"role": "assistant"} | answer], "tools": tools}
        for answer, _, _ in cases
    ]
    samples = [Sample([9], [0.0], text=text, finish="stop") for _, text, _ in cases]
    monkeypatch.setattr("raytune_llm.serving.batch.join_deltas", lambda _: dict(enumerate(samples)))
    folder = tiny.save_model(tmp_path / "model", tiny.make_model(max_position_embeddings=2048))
    found = evaluate(
        eval_dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows), model_name_or_path=folder
    )
    for record, (_, _, expected) in zip(found.records, cases, strict=True):
        assert {k: v for k, v in record["scores"].items() if "_" in k} == expected
    assert found.scores[0]["tool_call_accuracy"]["mean"] == pytest.approx(2 / 5)


def test_each_row_is_sampled_several_times_and_counts_once(evaluate, tmp_path):
    code = "def is_even(completions, **_):\n"
    code += "    return [float(sum(str(each).encode()) % 2 == 0) for each in completions]\n"
    keys = {"max_new_tokens": 6, "reward_funcs": f"{own_code(tmp_path, code)}:is_even"}
    keys["eval_dataset"] = tiny.write_rows(tmp_path / "r.jsonl", [{"prompt": x} for x in "abcde"])
    found = evaluate(**keys, num_generations=4, pass_at_k="1,2")
    lines = (found.folder / "generated_predictions.jsonl").read_bytes().splitlines()
    passes = [json.loads(line)["scores"]["rewards/is_even"] for line in lines]
    rows = [passes[at : at + 4] for at in range(0, 20, 4)]
    assert any(0 < sum(row) < 4 for row in rows)
    for k in (1, 2):
        shares = [fmean(map(any, combinations(row, k))) for row in rows]
        expected = {"mean": fmean(shares), "stderr": stdev(shares) / 5**0.5, "count": 5}
        assert found.scores[0][f"rewards/is_even/pass@{k}"] == pytest.approx(expected)
    with pytest.raises(UserError, match="would be the same"):
        evaluate("greedy", **keys, pass_at_k=2, temperature=0)
    with pytest.raises(UserError, match="from 1 to `num_generations`"):
        evaluate("few", **keys, pass_at_k=3, num_generations=2)
